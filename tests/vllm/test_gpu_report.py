"""The report's vLLM phase, at a toy size and on a CPU."""

import json
from functools import partial
from pathlib import Path

import click
import pytest
import vllm
from click.testing import CliRunner
from vllm.distributed import cleanup_dist_env_and_memory

from engines import KV_CACHE_BYTES


@pytest.fixture
def phase(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu_vllm

    def in_this_process(function, *arguments):
        try:
            return function(*arguments)
        finally:
            cleanup_dist_env_and_memory()

    monkeypatch.setattr(gpu_vllm, "in_own_process", in_this_process)
    monkeypatch.setattr(gpu_vllm, "SETTINGS", {})  # These tests have their own.
    monkeypatch.setattr(vllm, "LLM", partial(vllm.LLM, kv_cache_memory_bytes=KV_CACHE_BYTES))
    return gpu_vllm


def test_its_rows(phase):
    result = CliRunner().invoke(phase.main, ["--toy"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    rows = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    tables = ["vLLM", "vLLM", "vLLM, compiled", "vLLM, compiled"]
    assert [row["table"] for row in rows] == tables
    assert all(row["card"] and row["backend"] and row["variant"] for row in rows)
    assert rows[0]["Batch"] == 1 and rows[0]["Dense KV cache tokens"] > 0


@pytest.mark.parametrize("wrong", [-3.0, float("nan")])
def test_a_wrong_result_fails_it(phase, wrong):
    with pytest.raises(click.ClickException, match="differ in log-probabilities"):
        phase.compare([wrong], [-1.0], "two engines")
