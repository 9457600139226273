"""The chat under a real terminal."""

import os
import re
import select
import subprocess
import sys
import time

import pytest

from chat_models import save_chat_model

pty = pytest.importorskip("pty", reason="Windows has no pseudo-terminals of this kind")


class Terminal:
    """A command with a pseudo-terminal for its controlling terminal, so Ctrl-C is a real signal."""

    # If the tests are a background job, SIGINT is ignored to begin with.
    LAUNCH = (
        "import os, signal; os.login_tty(0); "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from unweight.cli import main; main()"
    )

    def __init__(self, *args):
        self.keyboard, child_end = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-c", self.LAUNCH, *map(str, args)],
            stdin=child_end,
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
        )
        os.close(child_end)
        self.unread = ""

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + 120
        while not (match := re.search(pattern, self.unread)):
            assert select.select([self.keyboard], [], [], deadline - time.monotonic())[0]
            self.unread += os.read(self.keyboard, 4096).decode()
        self.unread = self.unread[match.end() :]
        return match[0]

    def wait_until_asleep(self):
        """Python misses a signal that comes between its echo of a key and its wait for the next."""
        state = ["ps", "-o", "state=", "-p", str(self.process.pid)]
        while not subprocess.check_output(state).strip().startswith(b"S"):
            time.sleep(0.01)

    def ask(self, keys):
        """The start of the answer, in a new conversation. Ctrl-C cuts off the rest."""
        self.expect("> ")
        self.type(keys + "\r")
        start = self.expect("[a-z]{20}")
        self.type("\x03")
        self.expect(r"Stopped\.(?s:.*)> ")
        self.type("/clear\r")
        self.expect("This is a new conversation")
        return start


@pytest.mark.slow
def test_a_chat_in_a_terminal(cli, tmp_path):
    bundle = save_chat_model(tmp_path / "model", max_position_embeddings=1 << 20)
    expected = cli("generate", bundle, "HELLO", "--max-new-tokens", 20).stdout.strip()
    pasted = cli("generate", bundle, "A\nB", "--max-new-tokens", 20).stdout.strip()
    terminal = Terminal("chat", bundle)
    try:
        terminal.expect("/exit to leave")
        assert terminal.ask("ELO\x1b[DL\x01H") == expected  # The left arrow, and Ctrl-A.
        assert terminal.ask("\x1b[A\x1b[A") == expected  # The up arrow, past /clear.
        if sys.platform == "linux":  # libedit knows no pasting.
            assert terminal.ask("\x1b[200~A\nB\x1b[201~") == pasted != expected
        terminal.expect("> ")
        terminal.type("DISCARDED")
        terminal.expect("DISCARDED")
        terminal.wait_until_asleep()
        terminal.type("\x03")
        assert terminal.ask("HELLO") == expected
        terminal.expect("> ")
        terminal.type("\x04")
        assert terminal.process.wait(120) == 0
    finally:
        terminal.process.kill()
        os.close(terminal.keyboard)
