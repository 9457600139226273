"""Builds Unweight outside the checkout, then checks and times it on the first GPU.

It needs no network, and ends within 9 minutes. Python must have pip, scikit-build-core, nanobind,
pytest, Hypothesis and the dependencies of Unweight and its [torch] and [cuda] extras. The build
needs CMake and a C++ compiler.

\b
selfcheck  Checks every variant of each backend that the card can run.
layers     Times a Llama 8B and a 70B layer's matmuls beside cuBLAS, at 1
           to 2,048 tokens, with every kernel, pipeline and backend.
model      Times decoding with a Llama 8B of random weights beside the dense
           one, both under CUDA graphs. A smaller card gets fewer layers.
tests      Runs the tests marked gpu, and names each that fails.
sanitizer  Runs every variant under compute-sanitizer, if it is installed.
tuner      Tunes a plan for four such layers.
vllm       Compares the plug-in with dense vLLM, if vLLM is installed.

Each phase is a process with a time limit, and never falls back to another backend. One that hangs
or crashes keeps its figures so far, and the others still run. The exit status is 0 only if there is
a GPU and no phase failed.

After every phase OUT_DIR gets report.md, with the tables; report.json, with the same unrounded and
the tuned plan; and log.txt, with the end of each phase's other output.
"""

import hashlib
import importlib.util
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click
import platformdirs

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 520  # Of the 540, the rest is for ending processes and writing.
BUILD_SECONDS = 360
LABELS = ("card", "backend", "variant")
LOG_LINES = 150
# As `pytest -v` reports a test when it ends, by itself or from a worker.
FAILED_TEST = re.compile(r"(?m)^(\S+::.*) (?:FAILED|ERROR) |%\] (?:FAILED|ERROR) (\S+::.*\S)")
PHASES = ("selfcheck", "layers", "model", "tests", "sanitizer", "tuner", "vllm")
# An editable install's import hook comes before any path, so each phase removes it as it starts.
PREFER_THE_BUILD = """import sys
sys.meta_path[:] = [f for f in sys.meta_path if type(f).__module__ != "_editable_skbc_unweight"]
"""

Row = dict[str, Any]


class Step(NamedTuple):
    name: str
    seconds: int  # What it should need. Its limit is a share of the time left, in that proportion.
    command: list[str]
    prints_rows: bool = True
    skipped_because: str = ""


class Result(NamedTuple):
    outcome: str
    seconds: float = 0
    rows: Sequence[Row] = ()
    output: Sequence[str] = ()
    failed_tests: Sequence[str] = ()


def steps(phase: str, backend: str) -> list[Step]:
    def script(name: str, *arguments: str) -> list[str]:
        return [sys.executable, str(ROOT / "benchmarks" / f"gpu_{name}.py"), *arguments]

    module = [sys.executable, "-P", "-m"]  # -P keeps the checkout from hiding the build.
    if phase == "sanitizer":
        tool = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
        # The bindings probe for driver functions, and each miss would count as an error.
        flags = [str(tool), "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
        check = [*module, "unweight.cuda.selfcheck", "0", backend, "--no-limits"]
        reason = "" if tool else "compute-sanitizer is not installed"
        tools = ("memcheck", "synccheck", "racecheck")
        return [Step(name, 20, [*flags, name, *check], False, reason) for name in tools]
    if phase == "layers":
        # Most other cards use Triton, so a Hopper card times that too.
        triton = ["env", "UNWEIGHT_BACKEND=triton", *script("layers", "--brief")]
        others = [Step("Triton layers", 30, triton)] if backend == "hopper" else []
        return [Step("layers", 80, script("layers")), *others]
    tests = [*module, "pytest", "-v", "-p", "no:cacheprovider", "--tb=short", "-m", "gpu"]
    if importlib.util.find_spec("xdist"):
        tests += ["--numprocesses", "auto", "--maxprocesses", "8"]
    no_vllm = "" if importlib.util.find_spec("vllm") else "vLLM is not installed"
    table = (
        Step("selfcheck", 70, script("selfcheck")),
        Step("model", 120, script("model")),
        Step("tests", 80, [*tests, str(ROOT / "tests" / "cuda")], prints_rows=False),
        Step("tuner", 40, script("model", "tune")),
        Step("vllm", 100, script("vllm"), skipped_because=no_vllm),
    )
    return [step for step in table if step.name == phase]


def execute(command: list[str], seconds: float, work: Path) -> tuple[int | None, str]:
    """The exit status, or None if time ran out, and the output. Its children end with it."""
    # A pipe would stay open for as long as any grandchild did.
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            command,
            cwd=work,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may stay.
                child.wait(5)
        output.seek(0)
        return status, output.read().decode(errors="replace")


def run_step(step: Step, seconds: float, work: Path) -> Result:
    start = time.monotonic()
    status, output = execute(step.command, seconds, work)
    rows, text = [], []
    for line in output.splitlines():
        try:
            row = json.loads(line) if line.startswith('{"table"') else None
        except ValueError:  # It was cut short.
            row = None
        if row:
            rows.append(row)
        else:
            text.append(line[:400])
    labelled = [row for row in rows if all(row.get(label) for label in LABELS)]
    if status is None:
        outcome = "timed out"
    elif status:
        outcome = f"failed with status {status}"
    elif len(labelled) < len(rows):
        outcome = "failed: a figure does not name its card, backend and variant"
    else:
        outcome = "failed: no figures" if step.prints_rows and not rows else "passed"
    failed = [alone or in_worker for alone, in_worker in FAILED_TEST.findall(output)]
    return Result(outcome, round(time.monotonic() - start, 1), labelled, text[-LOG_LINES:], failed)


def build(work: Path, out: Path) -> None:
    """Into `work`, which keeps the objects and kernels, so that a second run starts sooner."""
    pip = [sys.executable, "-P", "-m", "pip", "install", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    folders = ["--upgrade", "--target", str(work / "site"), f"-Cbuild-dir={work / 'build'}"]
    status, output = execute([*pip, *offline, *folders, str(ROOT)], BUILD_SECONDS, work)
    if status != 0:
        (out / "log.txt").write_text(output[-100_000:])
        ending = "timed out" if status is None else "failed"
        raise click.ClickException(f"the build {ending}: see {out / 'log.txt'}")
    (work / "site" / "sitecustomize.py").write_text(PREFER_THE_BUILD)


def describe_machine(work: Path) -> Row:
    status, output = execute([sys.executable, str(ROOT / "benchmarks" / "gpu_rows.py")], 30, work)
    last_line = output.strip().rpartition("\n")[2]
    if status != 0:
        raise click.ClickException(f"cannot start: {last_line or 'the driver does not answer'}")
    machine: Row = json.loads(last_line)
    if "no_gpu" in machine:
        raise click.ClickException(f"the report needs an NVIDIA GPU ({machine['no_gpu']})")
    return machine


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return str(value).replace("|", "/")


def markdown_table(rows: Sequence[Row]) -> list[str]:
    """Values that would not fit a cell are left to the JSON."""
    keys = dict.fromkeys(key for row in rows for key in row if key not in ("table", *LABELS))
    columns = [
        key
        for key in (*keys, *LABELS)
        if any(isinstance(row.get(key), int | float | str) for row in rows)
        and not any("\n" in str(row.get(key)) for row in rows)
    ]
    lines = [[key.title() if key in LABELS else key for key in columns], ["---"] * len(columns)]
    in_order = list(rows)
    if all(isinstance(row.get("Tokens"), int) for row in rows):  # They ran the most telling first.
        in_order.sort(key=lambda row: (row.get("Model") != rows[0].get("Model"), row["Tokens"]))
    lines += [[cell(row.get(key, "")) for key in columns] for row in in_order]
    return [f"| {' | '.join(line)} |" for line in lines]


def write(out: Path, machine: Row, results: dict[str, Result]) -> None:
    tables = defaultdict(list)
    for result in results.values():
        for row in result.rows:
            tables[row["table"]].append(row)
    outcomes = [
        {"Phase": n, "Outcome": r.outcome, "Seconds": r.seconds} for n, r in results.items()
    ]
    facts = ", ".join(f"{name} {value}" for name, value in machine.items())
    lines = [f"Measured by `scripts/gpu-report`: {facts}.", "", *markdown_table(outcomes)]
    if failed := [name for result in results.values() for name in result.failed_tests]:
        lines += ["", "### Failed tests", "", *(f"- `{name}`" for name in failed)]
    for title, rows in tables.items():
        lines += ["", f"### {title}", "", *markdown_table(rows)]
    (out / "report.md").write_text("\n".join(lines) + "\n")
    fields = ("outcome", "seconds", "rows", "failed_tests")
    phases = {n: {field: getattr(r, field) for field in fields} for n, r in results.items()}
    (out / "report.json").write_text(json.dumps({"machine": machine, "phases": phases}, indent=1))
    logs = ("\n".join([f"== {name}: {r.outcome}", *r.output, ""]) for name, r in results.items())
    (out / "log.txt").write_text("\n".join(logs))


def run_steps(chosen: list[Step], deadline: float, machine: Row, work: Path, out: Path) -> bool:
    """Whether all passed. Time that a step leaves goes to later ones, and it never takes theirs.

    One that hangs is ended at three times what it should need, unless it has the run to itself.
    """
    results, max_share = {}, 3 if len(chosen) > 1 else math.inf
    for number, step in enumerate(chosen):
        if step.skipped_because:
            results[step.name] = Result(f"skipped: {step.skipped_because}")
        else:
            needed = sum(later.seconds for later in chosen[number:] if not later.skipped_because)
            share = max(0, deadline - time.monotonic()) / needed
            results[step.name] = run_step(step, step.seconds * min(share, max_share), work)
        click.echo(f"{step.name}: {results[step.name].outcome}")
        write(out, machine, results)
    return all(result.outcome.startswith(("passed", "skipped")) for result in results.values())


def default_work() -> Path:
    key = hashlib.sha256(f"{ROOT} {sys.executable}".encode()).hexdigest()[:12]
    return platformdirs.user_cache_path("unweight") / f"gpu-report-{key}"


FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@click.command(help=f"{__doc__}\nName phases to run only those.")
@click.argument("out", metavar="OUT_DIR", type=FOLDER)
@click.argument("phases", metavar="[PHASE]...", nargs=-1, type=click.Choice(PHASES))
@click.option("--work", type=FOLDER, help="Where to build. By default, in ~/.cache/unweight.")
def main(out: Path, phases: tuple[str, ...], work: Path | None) -> None:
    start, work = time.monotonic(), work or default_work()
    for folder in (out, work):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise click.ClickException(f"{folder}: {error.strerror}") from None
    build(work, out)
    click.echo(f"Built in {time.monotonic() - start:.0f} s, into {work}")

    paths = [str(work / "site"), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1", PYTHONDONTWRITEBYTECODE="1")
    os.environ.setdefault("UNWEIGHT_CACHE", str(work / "kernels"))
    machine = describe_machine(work)
    os.environ["UNWEIGHT_BACKEND"] = machine["backend"]  # So that no phase falls back to another.
    chosen = [s for p in PHASES if p in (phases or PHASES) for s in steps(p, machine["backend"])]
    all_passed = run_steps(chosen, start + TOTAL_SECONDS, machine, work, out)
    click.echo(f"Wrote {out / 'report.md'}")
    sys.exit(not all_passed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the running phase is ended too.
    main(prog_name="scripts/gpu-report")
