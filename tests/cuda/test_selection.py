import sys

import pytest

from unweight.cuda import selection, selfcheck
from unweight.cuda.hopper import Hopper
from unweight.errors import UnweightError


def fail(message):
    return f"print({message!r}, file=sys.stderr); sys.exit({selfcheck.FAILED})"


@pytest.fixture
def child(stand_in, monkeypatch, tmp_path):
    """Replaces the self-check's process with one that does `action`, and notes each run."""
    monkeypatch.setenv("UNWEIGHT_CACHE", str(tmp_path / "cache"))
    runs = tmp_path / "runs"

    def install(action, backends=("hopper",)):
        script = (
            f"import os, sys, time; open({str(runs)!r}, 'a').write(sys.argv[2] + ' ')\n"
            f"if sys.argv[2] in {backends}: {action}"
        )
        monkeypatch.setattr(selection, "SELFCHECK_COMMAND", [sys.executable, "-c", script])
        selection.launcher_for.cache_clear()
        return lambda: runs.read_text().split()

    return install


def test_a_verdict_is_kept_for_one_card_driver_and_set_of_kernels(child, stand_in, monkeypatch):
    for _ in range(2):
        runs = child("pass")
        assert selection.launcher_for(0).name == "hopper"
    assert runs() == ["hopper"]
    monkeypatch.setattr(stand_in, "cuDriverGetVersion", lambda: 13010)
    child("pass")
    selection.launcher_for(0)
    assert runs() == ["hopper", "hopper"]


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (fail("3 outputs are wrong"), "failed: 3 outputs are wrong"),
        ("os.kill(os.getpid(), 9)", "failed: exit status -9"),
        ("time.sleep(60)", "did not end within 3 s"),
    ],
)
def test_a_failure_warns_once_and_falls_back(child, monkeypatch, caplog, action, reason):
    monkeypatch.setattr(selection, "SELFCHECK_SECONDS", 3)
    child(action)
    assert [selection.launcher_for(0).name for _ in range(2)] == ["triton"] * 2
    (warning,) = caplog.messages
    assert reason in warning

    monkeypatch.setenv("UNWEIGHT_BACKEND", "hopper")
    runs = child("pass")
    with pytest.raises(UnweightError, match=reason):
        selection.launcher_for(0)
    assert runs() == ["hopper", "triton"]


def test_a_check_that_could_not_run_is_not_remembered(child):
    child("import no_such_module")
    assert selection.launcher_for(0).name == "triton"
    child("pass")
    assert selection.launcher_for(0).name == "hopper"


def test_no_unchecked_kernel_ever_runs(child):
    child(fail("a fault"), ("hopper", "triton"))
    with pytest.raises(UnweightError, match="no backend can run"):
        selection.launcher_for(0)


def test_other_cards_get_triton(child, stand_in, monkeypatch):
    stand_in.capability = 89
    runs = child("pass")
    assert (selection.launcher_for(0).name, runs()) == ("triton", ["triton"])
    monkeypatch.setenv("UNWEIGHT_BACKEND", "hopper")
    child("pass")
    with pytest.raises(UnweightError, match="can run triton"):
        selection.launcher_for(0)


def test_the_selfcheck_notices_a_kernel_that_does_nothing(stand_in, monkeypatch, capsys):
    monkeypatch.setattr(Hopper, "multiply", lambda *_: None)
    assert selfcheck.main("0", "hopper") == selfcheck.FAILED
    assert "palette_t8_s6: 1005 of 1005 outputs are wrong" in capsys.readouterr().err


def test_the_real_child_process_reports_a_missing_device(executor):
    executor.device.ordinal = 99
    passed, reason = selection.verdict(executor.device, "hopper", afresh=True)
    assert not passed
    assert "could not run: CUDA: " in reason


def test_doctor_checks_afresh_and_says_why(child, cli):
    child(fail("a fault"))
    text = cli("doctor").stdout
    assert "sm_90a, driver 13000: the triton backend runs" in text
    assert "hopper: its self-check failed: a fault" in text
    child("pass")
    assert cli.json("doctor")["gpus"][0]["backend"] == "hopper"
    assert selection.launcher_for(0).name == "hopper"


def test_doctor_without_a_gpu(cli, stand_in, monkeypatch):
    def no_library(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr(stand_in, "cuInit", no_library)
    assert "No GPU: CUDA: no NVIDIA driver is installed" in cli("doctor").stdout


@pytest.mark.gpu
def test_the_best_backend_passes_on_this_card(gpu, cli):
    best = "hopper" if gpu.device.capability == 90 else "triton"
    assert cli.json("doctor")["gpus"][0]["backend"] == best
