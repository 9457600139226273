"""scripts/gpu-report: its benchmark phases at toy sizes, and phases that fail."""

import contextlib
import functools
import importlib
import io
import json
import os
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import click
import pytest
import torch
from click.testing import CliRunner

from unweight.cuda import selection
from unweight.cuda.variants import VARIANTS
from unweight.errors import UnweightError
from unweight.torch.fusion.cuda_graph import Graph
from unweight.tuning import graphs

from ptx.graphs import Graphs

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
MACHINE = {"card": "a card", "backend": "hopper"}
ROW = {"table": "Speeds", **MACHINE, "variant": "palette_t8_s6", "Tokens": 1, "Ratio": 1.2345}


@pytest.fixture
def report(monkeypatch, tmp_path):
    """The module, with its build left out."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module("gpu_report")
    monkeypatch.setattr(module, "build", lambda work, out: None)
    with mock.patch.dict(os.environ):
        yield module


def run(report, *phases):
    result = CliRunner().invoke(
        report.main, ["out", *phases, "--work", "work"], catch_exceptions=False
    )
    written = Path("out/report.json")
    return result, json.loads(written.read_text())["phases"] if written.exists() else None


@pytest.fixture
def in_the_executor(report, stand_in_graphs, monkeypatch):
    """Runs each step's own command line in this process, at toy sizes."""

    def execute(command, seconds, work):
        if command[0] == "env":
            _, setting, *command = command
            os.environ.update([setting.split("=")])  # `report` puts it back.
            monkeypatch.setattr(selection, "_launchers", {})
        _, script, *arguments = command
        has_sizes = not script.endswith(("gpu_rows.py", "gpu_selfcheck.py"))
        monkeypatch.setattr(sys, "argv", [script, *arguments, *["--toy"] * has_sizes])
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                runpy.run_path(script, run_name="__main__")
            except SystemExit as exit:
                return int(exit.code), output.getvalue()
        return 0, output.getvalue()

    runs = []

    def run_each(candidates, rounds=0, replays=0):
        """The tuner asks for single rounds, hundreds of times, so only its first is run."""
        for candidate in candidates.values() if rounds != 1 or not runs else ():
            runs.append(candidate())
        return dict.fromkeys(candidates, 1e-3)

    monkeypatch.setattr(report, "execute", execute)
    monkeypatch.setattr(graphs, "graph_seconds", run_each)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["executor"], indirect=True)
@pytest.mark.parametrize(
    ("phase", "backend", "variant"),
    [
        ("selfcheck", "hopper", "route"),
        ("layers", "hopper", "gated_t8_s6 palette_t8_s6"),
        ("layers", "triton", "triton_matmul_t16"),
        ("model", "hopper", "palette_t8_s6"),
        ("tuner", "hopper", "palette_t8_s6"),
    ],
)
def test_a_phase_at_toy_sizes(report, in_the_executor, phase, backend, variant):
    os.environ["UNWEIGHT_BACKEND"] = backend
    result, phases = run(report, phase)
    assert result.exit_code == 0 and {each["outcome"] for each in phases.values()} == {"passed"}
    if (phase, backend) == ("layers", "hopper"):
        (row,) = phases.pop("Triton layers")["rows"]
        assert (row["backend"], row["table"]) == ("triton", "A layer beside cuBLAS")
    assert list(phases) == [phase]
    rows = phases[phase]["rows"]
    assert any(variant in row["variant"] for row in rows)
    assert (rows[0]["card"], rows[0]["backend"]) == ("PTX executor", backend)
    assert f"| PTX executor | {backend} | " in Path("out/report.md").read_text()
    if phase == "selfcheck":
        assert len(rows) == len(VARIANTS["hopper"]) + len(VARIANTS["triton"])
    if phase == "model":
        assert {row["Layers"] for row in rows} == {"1 of 1"}


@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_both_sides_of_the_model_run_the_same_matmuls(report, stand_in_graphs, torch_device):
    phase = importlib.import_module("gpu_model")
    dense = phase.random_model("phi3", phase.TOY, torch_device)
    counts = []
    for model in (dense, phase.compressed(dense)):
        with torch.no_grad():
            phase.Decoding(model, 1).step()
        graph = max(stand_in_graphs.live, key=lambda graph: len(graph.launches))
        ours = [name for name, _, _ in graph.launches].count("matmul")
        counts.append(
            ([func for func, _ in graph.operators].count(torch.ops.aten.mm.default), ours)
        )
    assert counts == [(5, 0), (0, 5)]  # The layer's four, and the head.


@pytest.mark.parametrize(("gigabytes", "is_whole"), [(7, False), (23, False), (79, True)])
def test_the_models_fit_the_free_memory(report, gigabytes, is_whole):
    model, vllm = map(importlib.import_module, ("gpu_model", "gpu_vllm"))
    free = gigabytes * 10**9
    sizes = model.fitted(model.LLAMA_8B, free)
    weights = model.random_model("phi3", sizes, torch.device("meta")).get_memory_footprint()
    assert (sizes == model.LLAMA_8B) is is_whole and free / 4 < 2 * weights < free * 0.6
    size = vllm.fitted(vllm.FULL, free, 80 * 10**9)
    assert size.share_of_card * 80 == pytest.approx(0.8 * gigabytes)
    assert (size.layers == vllm.FULL.layers) is (gigabytes > 7)
    assert size.layers * weights / sizes["num_hidden_layers"] < 0.8 * free


def test_a_card_too_full_for_one_layer(report):
    model = importlib.import_module("gpu_model")
    with pytest.raises(click.ClickException, match="too little free memory"):
        model.fitted(model.LLAMA_8B, 3 * 10**9)


@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_a_wrong_answer_is_not_timed(report, in_the_executor, target, monkeypatch):
    monkeypatch.setattr(target.stand_in, "cuLaunchKernelEx", lambda *_: None)
    result, phases = run(report, "layers")
    assert (result.exit_code, phases["layers"]["rows"]) == (1, [])


def test_each_candidate_is_timed_in_a_graph_of_its_own(monkeypatch):
    gpu, counts = Graphs(monkeypatch), {name: torch.zeros(1) for name in "ab"}
    monkeypatch.setattr(graphs, "Graph", lambda run, _: Graph(run, torch.device("cpu")))
    candidates = {name: functools.partial(count.add_, 1) for name, count in counts.items()}
    assert graphs.graph_seconds(candidates, rounds=2, replays=3).keys() == counts.keys()
    assert gpu.captures == 2 and gpu.replays >= 2 * 2 * 3
    assert [*map(int, counts.values())] == 2 * [1 + gpu.replays // 2]  # And the rehearsal.


def test_a_figure_needs_a_kernel_that_ran(report, executor, trusted_kernels):
    with pytest.raises(UnweightError, match="none of our kernels ran"):
        importlib.import_module("gpu_rows").emit(selection.launcher_for(0), "Speeds", {})


def test_a_phase_that_hangs_or_crashes_costs_only_itself(report, monkeypatch):
    def step(name, code, seconds=20):
        return report.Step(name, seconds, ["sh", "-c", code])

    def say(row):
        return f"echo '{json.dumps(row)}'"

    scripted = {
        "selfcheck": step("selfcheck", f"{say(ROW)}; sleep 60 & echo $! > pid; wait", seconds=1),
        "layers": step("layers", "echo last words; kill -SEGV $$"),
        "model": step("model", say(ROW | {"variant": ""})),
        "tests": step("tests", "true"),
        "tuner": step("tuner", f'test "$UNWEIGHT_BACKEND" = hopper && {say(ROW | {"Tokens": 0})}'),
        "vllm": step("vllm", "false")._replace(skipped_because="it is missing"),
    }
    monkeypatch.setattr(report, "steps", lambda phase, backend: [scripted[phase]])
    monkeypatch.setattr(report, "describe_machine", lambda work: MACHINE)
    result, phases = run(report, *scripted)
    assert result.exit_code == 1
    assert [phase["outcome"] for phase in phases.values()] == [
        "timed out",
        "failed with status -11",
        "failed: a figure does not name its card, backend and variant",
        "failed: no figures",
        "passed",
        "skipped: it is missing",
    ]
    assert sorted(os.listdir("out")) == ["log.txt", "report.json", "report.md"]
    assert "last words" in Path("out/log.txt").read_text()
    assert Path("out/report.md").read_text().splitlines()[-4:] == [
        "| Tokens | Ratio | Card | Backend | Variant |",
        "| --- | --- | --- | --- | --- |",
        "| 0 | 1.23 | a card | hopper | palette_t8_s6 |",
        "| 1 | 1.23 | a card | hopper | palette_t8_s6 |",
    ]
    with contextlib.suppress(FileNotFoundError):  # The hung phase's own child is gone, or a zombie.
        status = Path("/proc", Path("work/pid").read_text().strip(), "status").read_text()
        assert "zombie" in status


def test_phases_that_all_hang_share_nine_minutes(report, monkeypatch):
    now, limits = [0.0], []

    def hang(command, seconds, work):
        limits.append(seconds)
        now[0] += seconds + 5
        return None, ""

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(report, "build", lambda *_: now.__setitem__(0, 60.0))
    monkeypatch.setattr(report, "describe_machine", lambda work: MACHINE)
    monkeypatch.setattr(report, "execute", hang)
    monkeypatch.setattr(report.shutil, "which", lambda name, path: name)
    monkeypatch.setattr(report.importlib.util, "find_spec", lambda name: True)
    run(report)
    assert (len(limits), now[0] < 540) == (10, True)
    assert min(limits) > 10


@pytest.mark.slow
@pytest.mark.parametrize("has_workers", [False, True])
def test_failed_tests_are_named_when_time_runs_out(report, monkeypatch, tmp_path, has_workers):
    (tmp_path / "tests" / "cuda").mkdir(parents=True)
    (tmp_path / "tests" / "cuda" / "test_some.py").write_text(
        "import os, signal, time, pytest\n"
        "@pytest.mark.gpu\n"
        "@pytest.mark.parametrize('case', ['a b', *range(200), 'last'])\n"
        "def test_it(case):\n"
        "    assert case != 'a b'\n"
        "    if case == 'last': time.sleep(2), os.killpg(0, signal.SIGKILL)\n"
    )
    execute, limits = report.execute, []

    def cut_short(command, seconds, work):
        limits.append(seconds)
        return None, execute(command, seconds, work)[1]

    os.environ |= {"PYTEST_XDIST_AUTO_NUM_WORKERS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    os.environ["PYTEST_PLUGINS"] = "xdist.plugin"
    monkeypatch.setattr(report, "ROOT", tmp_path)
    monkeypatch.setattr(report, "execute", cut_short)
    monkeypatch.setattr(report, "describe_machine", lambda work: MACHINE)
    monkeypatch.setattr(report.importlib.util, "find_spec", lambda name: has_workers)
    _, phases = run(report, "tests")
    (name,) = phases["tests"]["failed_tests"]
    assert phases["tests"]["outcome"] == "timed out" and name.endswith("::test_it[a b]")
    assert f"- `{name}`" in Path("out/report.md").read_text()
    assert limits[0] > 500  # It has the run to itself.


def test_without_a_gpu_it_builds_and_then_says_so_in_one_line(report):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    result, phases = run(report)
    assert (result.exit_code, phases) == (1, None)
    assert result.stdout.startswith("Built in")
    (line,) = result.stderr.splitlines()
    assert "the report needs an NVIDIA GPU (CUDA: " in line
