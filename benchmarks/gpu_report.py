"""Everything that needs a GPU, in one command: tests, compute-sanitizer, benchmarks and tuner.

Usage: python benchmarks/gpu_report.py [-o REPORT.json]
It needs no network. Each step is a process with a time limit, and together they stay under ten
minutes. The report is written again after every step, so a fault loses nothing before it.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click

ROOT = Path(__file__).parents[1]
PYTHON = [sys.executable, "-P"]  # The installed package, and not the checkout's bare source.


def steps(backend: str) -> dict[str, tuple[int, list[str]]]:
    """Each step's limit in seconds, and its command."""
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    selfcheck = [*PYTHON, "-m", "unweight.cuda.selfcheck", "0", backend]
    return {
        "tests": (110, [*PYTHON, "-m", "pytest", "-q", "-m", "gpu", "tests/cuda"]),
        **{
            tool: (25, [sanitizer, "--tool", tool, "--error-exitcode", "1", *selfcheck])
            for tool in ("memcheck", "racecheck", "synccheck")
        },
        "layers": (120, [*PYTHON, "benchmarks/gpu_layers.py"]),
        "model": (120, [*PYTHON, "benchmarks/gpu_model.py"]),
        "tuner": (90, [*PYTHON, "benchmarks/gpu_model.py", "tune"]),
    }


def run(seconds: int, command: list[str]) -> dict[str, Any]:
    """Lines of output that are JSON objects become results, and the end of the rest is kept."""
    start = time.perf_counter()
    try:
        child = subprocess.Popen(
            command,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
    except OSError as error:
        return {"outcome": f"not run: {command[0]}: {error.strerror}", "results": []}
    try:
        output, _ = child.communicate(timeout=seconds)
        outcome = "failed" if child.returncode else "passed"
    except subprocess.TimeoutExpired:
        outcome = "timed out"
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            output, _ = child.communicate()
    results, text = [], []
    for line in output.splitlines():
        if line.startswith('{"') and line.endswith("}"):
            results.append(json.loads(line))
        else:
            text.append(line)
    taken = round(time.perf_counter() - start, 1)
    return {"outcome": outcome, "seconds": taken, "results": results, "output": text[-40:]}


@click.command(help=__doc__)
@click.option("-o", "--output", type=click.Path(path_type=Path), default="gpu-report.json")
def main(output: Path) -> None:
    doctor = run(75, [*PYTHON, "-m", "unweight", "doctor", "--json"])
    found = doctor["results"][0] if doctor["results"] else {}
    if found.get("no_gpu"):
        raise click.ClickException(found["no_gpu"])
    report = {"doctor": doctor}
    # The sanitizer gets the card's own kernels even if they failed: it may say why.
    is_hopper = all(gpu["arch"] == "sm_90a" for gpu in found.get("gpus", [])[:1])
    for name, step in steps("hopper" if is_hopper else "triton").items():
        report[name] = run(*step)
        click.echo(f"{name}: {report[name]['outcome']}", err=True)
        output.write_text(json.dumps(report, indent=1))
    click.echo(f"Wrote {output}")
    sys.exit(any(step["outcome"] != "passed" for step in report.values()))


if __name__ == "__main__":
    main()
