"""generate and chat, on a tiny model. The chat also runs under a real terminal."""

import os
import pty
import re
import select
import subprocess
import sys
import time

import pytest
import torch
from click.testing import CliRunner

from unweight.cli import main, talking
from unweight.integrations.transformers.text.generation import TextModel

from chat_models import save_chat_model


def bundle_of(folder, **changes):
    source = save_chat_model(folder / "model", **changes)
    main(["compress", str(source), "-o", str(folder / "b")], standalone_mode=False)
    return folder / "b"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return bundle_of(tmp_path_factory.mktemp("tiny"), max_position_embeddings=160)


@pytest.fixture
def calls(monkeypatch):
    """The prompt and the result of each answer."""
    calls, generate = [], TextModel.generate

    def noting(self, prompt, *args, **kwargs):
        calls.append((self.tokenizer.decode(prompt), generate(self, prompt, *args, **kwargs)))
        return calls[-1][1]

    monkeypatch.setattr(TextModel, "generate", noting)
    return calls


def run(*args, stdin=b"", status=0):
    result = CliRunner().invoke(main, list(map(str, args)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize("stdin", [b"a\nb", b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n"])
def test_the_prompt_comes_from_stdin(tiny, calls, stdin):
    result = run("generate", tiny, "--system", "S", "--max-new-tokens", 5, stdin=stdin)
    ((prompt, done),) = calls
    assert prompt == "system: S<end>user: a\nb<end>assistant: <think>"
    assert result.stdout == f"{done.text}\n" and done.new_tokens == 5


@pytest.mark.parametrize(
    ("args", "stdin", "status", "cause"),
    [
        ([], b"\n", 2, "give a PROMPT"),
        ([], "Hi".encode("utf-16"), 1, "stdin: is not UTF-8"),
        ([], "Hi".encode("utf-16-le"), 1, "stdin: is not UTF-8"),
        (["\udcff"], b"", 1, "the prompt is not UTF-8"),
        (["x" * 135], b"", 1, "has 160 tokens, and the model's context is 160"),
        (["Hi", "--system", "forbidden"], b"", 1, "refuses the messages: not that word"),
        (["Hi", "--temperature", "nan"], b"", 2, "must be a number"),
        (["Hi", "--top-p", "1.5"], b"", 2, "not in the range"),
    ],
)
def test_bad_input_is_named(tiny, args, stdin, status, cause):
    assert cause in run("generate", tiny, *args, stdin=stdin, status=status).stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (
            "generation_config.json",
            '{"do_sample": true, "top_k": -1}',
            "generation config: `top_k`",
        ),
        ("tokenizer.json", "{}", "has no tokenizer that loads"),
        ("chat_template.jinja", "{{ 1 / 0 }}", "chat template refuses the messages: division"),
    ],
)
def test_a_bad_side_file_is_one_line(cli, tmp_path, name, text, cause):
    (save_chat_model(tmp_path / "model") / name).write_text(text)
    assert cause in cli.error("generate", "model", "Hi")


def test_a_model_with_no_chat_template_only_continues_a_text(cli, tmp_path, calls):
    bundle = bundle_of(tmp_path, template=None)
    cli("generate", bundle, "Once", "--max-new-tokens", 1)
    assert calls[0][0] == "Once"
    for args in (["generate", bundle, "Once", "--system", "S"], ["chat", bundle]):
        assert "has no chat template" in cli.error(*args)


def test_a_plain_model_and_each_kind_of_bundle_answer_alike(cli, tiny, tmp_path):
    model, base = tiny.with_name("model"), save_chat_model(tmp_path / "base", initializer_range=0.1)
    for purpose in ("inference", "archive"):
        cli("compress", model, "--for", purpose, "-o", purpose)
    cli("compress", model, "--base", base, "-o", "delta")
    answers = {
        run(command, source, "--max-new-tokens", 12, "--exact", stdin=b"Hi").stdout
        for source in (tiny, model, "inference", "archive", "delta")
        for command in ("generate", "chat")
    }
    assert [len(answer) for answer in answers] == [13]


def test_an_answer_ends_at_the_context(cli, tiny, calls):
    assert "cut at the model's context of 160" in cli("generate", tiny, "x" * 130).stderr
    assert calls[0][1].new_tokens == 5


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_sampling(tiny, command):
    def answer(*options):
        return run(command, tiny, "--max-new-tokens", 12, *options, stdin=b"Hi\n").stdout

    first, again, other = (answer("--temperature", 1.5, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert answer() == answer("--temperature", 1.5, "--top-p", 0.001) != first


def test_threads(cli, tiny, monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    cli("generate", tiny, "Hi", "--max-new-tokens", 1, "--threads", 7)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    for cores in (3, 8):
        monkeypatch.setattr(talking, "usable_cores", lambda cores=cores: cores)
        cli("chat", tiny)
    assert asked == [7, 3, 4]


def test_a_chat_keeps_its_history_and_its_cache(tiny, calls):
    lines = b"one\n\nforbidden\n\xff\ntwo\r\n/clear\nthree"
    result = run("chat", tiny, "--system", "S", "--max-new-tokens", 4, stdin=lines)
    prompts, (first, second, third) = zip(*calls, strict=True)
    assert prompts[1:] == (
        f"system: S<end>user: one<end>assistant: {first.text}<end>user: two<end>assistant: <think>",
        "system: S<end>user: three<end>assistant: <think>",
    )
    assert second.cached_tokens == first.prompt_tokens - len("<think>")
    assert result.stdout.split() == [first.text, second.text, third.text]
    assert result.stderr.count("Not sent") == 2


def test_a_full_context_is_explained(tiny, calls):
    notes = run("chat", tiny, stdin=b"x" * 200 + b"\none\ntwo\n/clear\nthree\n").stderr.splitlines()
    assert notes[0].endswith("Send a shorter message.")
    assert notes[1] == "The context of 160 tokens is full. Type /clear to start a new conversation."
    assert notes[2].startswith("Not sent, as the context is full") and "/clear" in notes[2]
    assert len(calls) == 2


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


def test_a_chat_in_a_terminal(tmp_path):
    bundle = bundle_of(tmp_path, max_position_embeddings=1 << 20)
    expected = run("generate", bundle, "HELLO", "--max-new-tokens", 20).stdout.strip()
    pasted = run("generate", bundle, "A\nB", "--max-new-tokens", 20).stdout.strip()
    terminal = Terminal("chat", bundle)
    try:
        terminal.expect("Ctrl-D leaves")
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
