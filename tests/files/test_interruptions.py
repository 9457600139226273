"""Stops a command at each thing that it asks of the file system in turn."""

import json
import shutil
import subprocess
import sys

import pytest

from samples import gaussian, read_folder, safetensors_bytes, stepped, write_folder

# It forks for each stop, so it runs in a process of its own, with no threads.
SCRIPT = """
import errno, itertools, json, os, shutil, signal, sys
from pathlib import Path
from unweight import system
from unweight.archive import compress
from unweight.archive import decompress
from unweight.files import output
from unweight.archive import reports
from unweight.cli import main
import rich.progress

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
fault, swaps, command = json.loads(sys.argv[1])
if not swaps:
    system.exchange = lambda a, b: False
for name in ("write_file", "sync", "exchange"):
    modules = (output, compress, decompress) if name == "write_file" else (system,)
    def announced(*args, real=getattr(modules[0], name)):
        sys.audit("os.step")
        result = real(*args)
        sys.audit("os.step")
        return result
    for module in modules:
        setattr(module, name, announced)

for stop in range(1, 500):
    shutil.copytree("start", str(stop))
    Path(".unweight-deltas").unlink(missing_ok=True)  # Or each run would visit all earlier ones.
    if not os.fork():
        signal.alarm(60)
        os.chdir(str(stop))
        events = itertools.count(1)
        def hook(event, args):
            is_ours = event.startswith(("os.", "shutil.", "fcntl.")) or (
                event == "open" and "unweight-partial" in str(args[0])
            )
            if is_ours and next(events) == stop:
                if fault == "full disk":
                    raise OSError(errno.ENOSPC, "No space left on device")
                signal.raise_signal(getattr(signal, fault))
        sys.addaudithook(hook)
        try:
            main(command)
        except SystemExit as exit:
            os._exit(0 if next(events) > stop else 9 if exit.code else 7)
        finally:
            os._exit(9)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    assert status != 9, "an exception escaped, or it failed unprovoked"
    assert status != -signal.SIGALRM, "the command hung"
    if status == 7:
        break
else:
    sys.exit("the command never ran to its end")
"""


def files(seed):
    return {
        "model.safetensors": safetensors_bytes({"w": stepped(gaussian(99, 99), seed / 10)}),
        "x": b"%d" % seed,
    }


@pytest.mark.parametrize(
    ("fault", "swaps", "verb", "is_delta"),
    [
        ("SIGKILL", True, "compress", False),
        ("SIGKILL", False, "decompress", False),
        ("SIGINT", False, "compress", False),
        ("SIGTERM", True, "decompress", False),
        ("full disk", True, "compress", False),
        ("full disk", False, "decompress", False),
        ("SIGKILL", False, "compress", True),
        ("SIGKILL", True, "decompress", True),
    ],
)
@pytest.mark.slow
def test_the_old_output_or_the_new_is_left_whole(cli, tmp_path, fault, swaps, verb, is_delta):
    base = write_folder(tmp_path / "base", files(0))
    against = ["--base", str(base)] * is_delta
    options = against if verb == "compress" else []
    for seed in range(2):
        cli(
            "compress",
            write_folder(tmp_path / f"compress{seed}", files(seed)),
            "-o",
            f"decompress{seed}",
            *against,
        )
    result = {"compress": "decompress", "decompress": "compress"}[verb]
    old, new = (read_folder(tmp_path / f"{result}{seed}") for seed in range(2))
    if options:  # A delta records the way to its base, so it is made as deep as the outputs are.
        cli(verb, "compress1", "-o", "expected/out", *options)
        new = read_folder(tmp_path / "expected/out")
    shutil.copytree(f"{result}0", "start/out")
    source = tmp_path / f"{verb}1"
    arguments = json.dumps([fault, swaps, [verb, str(source), "-o", "out", "--force", *options]])
    run = subprocess.run([sys.executable, "-c", SCRIPT, arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]

    outcomes = []
    for folder in tmp_path.glob("[0-9]*"):
        # Without a swap, the old output is for a moment aside, and the next run puts it back.
        if not swaps and not (folder / "out").exists():
            assert "already exists" in cli.error(verb, source, "-o", folder / "out", *options)
        outcomes.append([old, new].index(read_folder(folder / "out")))
        cli(verb, source, "-o", folder / "out", "--force", *options)
        assert [path.name for path in folder.iterdir()] == ["out"]
    assert outcomes.count(0) > 10 and outcomes.count(1) > 3
    assert read_folder(base) == files(0)
