import sys
import threading
from pathlib import Path

import pytest

from unweight.cuda import selection
from unweight.cuda.build import binaries, compiler, nvrtc, toolkit
from unweight.cuda.selfcheck import checks, verdicts
from unweight.cuda.selfcheck.trial import Trial, WrongAnswer
from unweight.cuda.variants import HOPPER_MATMULS, VARIANTS
from unweight.errors import UnweightError

from ptx import Trap
from samples import gaussian

FIRST = HOPPER_MATMULS[0]
HOPPER = [variant.name for variant in VARIANTS["hopper"]]
# It speaks as the real child does, and runs ACTION in place of the check of each of NAMES.
CHILD = """
import json, os, signal, sys, time
def say(**fields): print(json.dumps({"variant": name, **fields}), flush=True)
def fail(reason): say(passed=False, reason=reason); sys.exit(1)
for name in sys.argv[3:]:
    print(name, file=open("checked", "a"), flush=True)
    say()
    if name in NAMES: ACTION
    say(passed=True, reason="passed")
"""


@pytest.fixture
def child(stand_in, monkeypatch, tmp_path):
    """Installs a scripted child, and starts anew as another process would, with the same cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(verdicts, "_cache_path", in_folder(tmp_path, verdicts._cache_path))
    monkeypatch.setattr(compiler, "discard", lambda variants, arch: None)

    def install(action="pass", names=(FIRST.name,)):
        script = CHILD.replace("NAMES", repr(names)).replace("ACTION", action)
        monkeypatch.setattr(verdicts, "COMMAND", [sys.executable, "-S", "-c", script])
        selection._launchers.clear()
        Path("checked").write_text("")

    return install


def in_folder(folder, cache_path):
    """Each test has its own verdicts, while the compiled kernels stay shared."""
    return lambda *key: folder / cache_path(*key).name


def checked():
    return Path("checked").read_text().split()


def dropped():
    launcher = selection.launcher_for(0)
    return [v.name for v in VARIANTS[launcher.name] if v not in launcher.variants]


def test_verdicts_are_kept_for_one_card_driver_and_set_of_kernels(child, stand_in, monkeypatch):
    for driver, expected in [(13000, HOPPER), (13000, []), (13010, HOPPER)]:
        monkeypatch.setattr(stand_in, "cuDriverGetVersion", lambda driver=driver: driver)
        child()
        assert (selection.launcher_for(0).name, dropped(), checked()) == ("hopper", [], expected)


def test_verdicts_are_kept_for_one_compiler(child, executor, monkeypatch):
    for version, expected in [("NVRTC 13.0", HOPPER), ("NVRTC 13.0", []), ("NVRTC 12.8", HOPPER)]:
        monkeypatch.setattr(nvrtc, "version", lambda version=version: version)
        child()
        assert len([*verdicts.of_backend(executor.device, "hopper")]) == len(HOPPER)
        assert checked() == expected


def test_a_driver_too_old_for_the_compilers_is_named(child, stand_in, monkeypatch):
    monkeypatch.setattr(toolkit, "major_version", lambda: 13)
    monkeypatch.setattr(stand_in, "cuDriverGetVersion", lambda: 12080)
    child()
    with pytest.raises(UnweightError, match="driver is for CUDA 12 and cuda-bindings is for 13"):
        selection.launcher_for(0)
    assert checked() == []


def test_code_in_any_subfolder_changes_the_hash(monkeypatch, tmp_path):
    sources = binaries.source_folder()
    monkeypatch.setattr(binaries, "source_folder", lambda: sources)
    monkeypatch.setattr(binaries, "PACKAGE", tmp_path)
    (tmp_path / "selfcheck").mkdir()
    before = binaries.kernel_hash.__wrapped__()
    (tmp_path / "selfcheck" / "checks.py").write_text("changed")
    assert binaries.kernel_hash.__wrapped__() != before


@pytest.mark.parametrize(
    ("action", "reason", "is_remembered"),
    [
        ("fail('3 outputs are wrong')", "3 outputs are wrong", True),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crashed with SIGSEGV", True),
        ("os.kill(os.getpid(), signal.SIGALRM)", "did not end within 30 s", False),
        ("os.kill(os.getpid(), signal.SIGKILL)", "could not be checked: exit status -9", False),
        ("import no_such_module", "could not be checked: ModuleNotFoundError", False),
    ],
)
def test_a_bad_variant_is_dropped_and_the_rest_run(child, caplog, action, reason, is_remembered):
    child(action)
    assert (selection.launcher_for(0).name, dropped(), checked()) == (
        "hopper",
        [FIRST.name],
        HOPPER,
    )
    (warning,) = caplog.messages
    assert f"runs without {FIRST.name} ({reason}" in warning
    Trial(selection.launcher_for(0), gaussian(9, 64)).check_product(gaussian(1, 64), None)

    child()
    assert dropped() == [FIRST.name] * is_remembered
    assert checked() == [FIRST.name] * (not is_remembered)


def test_a_slow_compiler_is_not_remembered(child, monkeypatch):
    child()
    with monkeypatch.context() as slow:
        slow.setattr(verdicts, "COMMAND", [sys.executable, "-c", "import time; time.sleep(60)"])
        slow.setattr(verdicts, "MAX_SECONDS", 0.1)
        with pytest.raises(UnweightError, match=r"hopper: every variant \(.* within 0.1 s"):
            selection.launcher_for(0)
    assert (selection.launcher_for(0).name, dropped()) == ("hopper", [])


def test_what_relies_on_a_bad_kernel_goes_with_it(child):
    child("fail('a fault')", ("huffman", "route"))
    launcher = selection.launcher_for(0)
    assert (launcher.name, launcher.tiles, launcher.group_sizes) == ("hopper", ("palette",), ())
    assert not [name for name in checked() if name.startswith(("exponent", "grouped"))]
    with pytest.raises(UnweightError, match="Huffman decoder did not pass its self-check"):
        Trial(launcher, gaussian(9, 64), "palette").decode()


@pytest.mark.parametrize(
    ("bad", "sizes"), [("route", ()), ("triton_grouped_t16", (64,)), ("huffman", (16, 64))]
)
def test_triton_groups_only_with_the_router_and_both_matmuls(child, stand_in, bad, sizes):
    stand_in.capability = 89
    child("fail('a fault')", (bad,))
    assert selection.launcher_for(0).group_sizes == sizes


def test_without_any_matmul_the_next_backend_runs(child, monkeypatch, caplog):
    child("fail('a fault')", [name for name in HOPPER if name.startswith("palette")])
    assert [selection.launcher_for(0).name for _ in range(2)] == ["triton"] * 2
    (warning,) = caplog.messages
    assert f"using the triton backend, not hopper: {FIRST.name}, " in warning

    monkeypatch.setenv("UNWEIGHT_BACKEND", "hopper")
    child()
    with pytest.raises(UnweightError, match=r"no backend can run.*a fault"):
        selection.launcher_for(0)


def test_threads_share_one_check_and_one_launcher(child):
    child()
    found = []
    threads = [
        threading.Thread(target=lambda: found.append(selection.launcher_for(0))) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [found[0]] * 4
    assert checked() == HOPPER


def test_other_cards_get_triton(child, stand_in, monkeypatch):
    stand_in.capability = 89
    child()
    assert selection.launcher_for(0).name == "triton"
    monkeypatch.setenv("UNWEIGHT_BACKEND", "hopper")
    child()
    with pytest.raises(UnweightError, match="can run triton"):
        selection.launcher_for(0)


@pytest.mark.parametrize("error", [WrongAnswer, Trap])
def test_exclusive_process_mode_is_checked_with_no_child(child, stand_in, monkeypatch, error):
    def check(launcher, variant):
        if variant == FIRST:
            stand_in.has_trapped = error is Trap
            launcher.device.synchronize()
            raise WrongAnswer("a fault")

    child()
    stand_in.is_exclusive = True
    monkeypatch.setattr(checks, "check", check)
    if error is Trap:
        with pytest.raises(UnweightError, match=f"{FIRST.name} failed .*trapped.*start again"):
            selection.launcher_for(0)
        stand_in.has_trapped = False
    assert (dropped(), checked()) == ([FIRST.name], [])


@pytest.mark.parametrize(
    ("old", "new"),
    [("filled(), side_bytes);", "filled(), side_bytes + 16);"), ("  ring.finish();\n", "")],
    ids=["for a stage", "at the end"],
)
def test_a_wait_that_never_ends_traps_and_names_its_variant(
    stand_in, monkeypatch, capsys, old, new
):
    """The child's own code, on a kernel with a planted fault."""
    from unweight.cuda.selfcheck.__main__ import main

    sources = nvrtc.read_sources()
    sources["matmul.cu"] = sources["matmul.cu"].replace(old, new)
    stuck, binary = nvrtc.build(FIRST, sources), compiler.binary
    monkeypatch.setattr(
        compiler, "binary", lambda v, arch: stuck if v == FIRST else binary(v, arch)
    )
    monkeypatch.setattr(checks, "MAX_SECONDS", 0)  # The alarm would end the test run.
    stand_in.reports_traps = True
    with pytest.raises(SystemExit, match="1"):
        main(["0", "hopper", "route", FIRST.name, "decode"])
    _, passed, _, failed = capsys.readouterr().out.splitlines()
    assert passed.startswith('{"variant": "route", "passed": true')
    assert failed.startswith(f'{{"variant": "{FIRST.name}", "passed": false, "reason": "trapped')


@pytest.mark.parametrize(
    ("name", "variant"),
    [pytest.param(b, v, id=f"{b}-{v.name}") for b in VARIANTS for v in VARIANTS[b]],
)
@pytest.mark.slow
def test_every_check_notices_a_kernel_that_does_nothing(executor, monkeypatch, name, variant):
    launch, idle = executor.stand_in.cuLaunchKernelEx, compiler.binary(variant, "sm_90a").ptx

    def launch_others(config, function, *rest):
        if executor.stand_in.ptx_of(function) != idle:
            launch(config, function, *rest)

    monkeypatch.setattr(executor.stand_in, "cuLaunchKernelEx", launch_others)
    passed, reason, is_conclusive = checks.judge(executor.device, name, variant)
    assert (passed, is_conclusive) == (False, True)
    assert "wrong" in reason


def test_the_real_child_process_reports_a_missing_device(executor, monkeypatch, tmp_path):
    monkeypatch.setenv("UNWEIGHT_CACHE", str(tmp_path))
    executor.device.ordinal = 99
    (verdict,) = set(dict(verdicts.of_backend(executor.device, "hopper")).values())
    assert (verdict.passed, verdict.is_conclusive) == (False, False)
    assert verdict.reason.startswith("could not be checked: CUDA: ")


def test_doctor_checks_afresh_and_says_why(child, cli):
    child("fail('a fault')", ("decode",))
    text = cli("doctor").stdout
    assert "sm_90a, driver 13000: the triton backend runs" in text
    assert "hopper: without decode (a fault)" in text
    child()
    assert cli.json("doctor")["gpus"][0]["backend"] == "hopper"
    assert selection.launcher_for(0).name == "hopper"


def test_doctor_without_a_gpu(cli, stand_in, monkeypatch):
    def no_library(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr(stand_in, "cuInit", no_library)
    assert "No GPU: CUDA: no NVIDIA driver is installed" in cli("doctor").stdout


@pytest.mark.gpu
def test_the_best_backend_runs_with_every_variant_on_this_card(gpu):
    best = "hopper" if gpu.device.capability == 90 else "triton"
    assert (selection.launcher_for(0).name, dropped()) == (best, [])
