import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_everything_on_a_third_device(tmp_path):
    """In a process of its own, since torch cannot forget a device."""
    tests = Path(__file__).with_name("on_third_device.py")
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options, tests], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
    if skipped := [line for line in run.stdout.splitlines() if line.startswith("SKIPPED")]:
        pytest.skip(f"the others passed, but: {skipped[0]}")
