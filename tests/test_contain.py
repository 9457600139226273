"""scripts/contain, which the test scripts run pytest in."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it contains nothing")

CONTAIN = [sys.executable, str(Path(__file__).parents[1] / "scripts/contain")]
# It leaves a file, and a process in another session, and ends when its input does.
UNTIDY = 'touch "$TMPDIR/file"; setsid sleep 60 & echo $! $TMPDIR; read -r _; '
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def assert_leaves_nothing(process, stop):
    pid, folder = process.stdout.readline().split()
    stray = psutil.Process(int(pid))
    assert Path(folder, "file").exists()
    stop()
    assert process.stdout.read() == ""  # It ends once every process that shares it has.
    assert not stray.is_running()
    assert not Path(folder).exists()


@pytest.mark.parametrize(("end", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -9 $$", 137)])
def test_nothing_outlasts_the_command(end, status):
    with subprocess.Popen([*CONTAIN, "sh", "-c", UNTIDY + end], **PIPES) as process:
        assert_leaves_nothing(process, process.stdin.close)
    assert process.returncode == status


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlasts_the_calling_script(number):
    script = ["sh", "-c", '"$@"; exit', "sh", *CONTAIN, "sh", "-c", UNTIDY]
    with subprocess.Popen(script, **PIPES) as process:
        assert_leaves_nothing(process, lambda: process.send_signal(number))


def test_files_are_bounded():
    code = "import resource; print(*resource.getrlimit(resource.RLIMIT_FSIZE))"
    limits = subprocess.check_output([*CONTAIN, sys.executable, "-c", code]).split()
    assert all(0 < int(limit) <= 8 << 30 for limit in limits) and len(limits) == 2
