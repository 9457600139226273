import subprocess
import sys

import numpy as np
import pytest

from unweight.tuning import linear_bench

from samples import model_tensors

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from unweight.cli import main; main()"


def test_inspect_forecasts_each_bundle(cli, model, bundle, purpose):
    report = cli.json("inspect", model)
    expected = report["expected"][purpose]["reduction_percent"]
    assert expected == pytest.approx(cli.json("inspect", bundle)["reduction_percent"], abs=0.1)
    bits = np.concatenate([tensor.ravel() for tensor in model_tensors().values()])
    exponents, counts = np.unique(bits >> 7 & 255, return_counts=True)
    assert report["exponents"] == dict(zip(map(str, exponents), counts, strict=True))
    assert "#" * 40 in cli("inspect", model).stdout


def test_json_is_one_object_on_failure_too(cli):
    report = cli.json("verify", "missing", status=1)
    assert report == {"ok": False, "error": "missing: no such file or folder", "code": "bad_input"}


@pytest.mark.parametrize(
    "args", [["compress"], ["compress", "m", "--for", "fun"], ["bench", "--shape", "64"]]
)
def test_wrong_usage_exits_2(cli, args):
    assert "Usage:" in cli(*args, status=2).stderr


def test_the_file_commands_need_no_torch(model, tmp_path):
    def run(*args):
        command = [sys.executable, "-c", WITHOUT_TORCH, *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run("compress", "model", "-o", "b").returncode == 0
    for command in ("verify", "inspect", "decompress"):
        assert run(command, "b").returncode == 0
    for args in (["generate", "b", "hello"], ["bench"]):
        assert run(*args).stderr == (
            "Error: torch is not installed; install unweight with its [torch] extra\n"
        )


def test_bench_reports_every_batch_size(cli, monkeypatch):
    monkeypatch.setattr(linear_bench, "COLD_BYTES", 1 << 20)
    args = ("bench", "--shape", "256x512", "--batch-sizes", "1,20")
    batches = cli.json(*args)["batches"]
    assert [batch["tokens"] for batch in batches] == [1, 20]
    assert all(0 < batch["relative_error"] < 3e-3 for batch in batches)
    assert "Linear 256 x 512" in cli(*args).stdout
