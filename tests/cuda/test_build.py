"""Which compiler builds a kernel, and when a cached one is used."""

import ctypes
import dataclasses
import functools
from types import SimpleNamespace

import pytest

from unweight.cuda.build import binaries, compiler, nvrtc, toolkit, triton
from unweight.cuda.selfcheck import verdicts
from unweight.cuda.variants import HOPPER_MATMULS, ROUTER, VARIANTS, CudaHelper
from unweight.errors import UnweightError


@pytest.fixture
def router_under(monkeypatch, tmp_path):
    """Gets the router as a new process would, with this NVRTC. Its cubin tells of its making."""
    real, builds = compiler.binary(ROUTER, "sm_90a"), []
    monkeypatch.setenv("UNWEIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "binary", functools.cache(compiler.binary.__wrapped__))

    def build(variant, arch):
        builds.append(f"build {len(builds)} by {nvrtc.version()}".encode())
        return dataclasses.replace(real, cubin=builds[-1])

    def cubin(installed):
        def version():
            if not installed:
                raise binaries.missing_extra("NVRTC")
            return installed

        monkeypatch.setattr(nvrtc, "version", version)
        compiler.binary.cache_clear()
        return compiler.binary(ROUTER, "sm_90a").cubin

    monkeypatch.setattr(compiler, "build", build)
    return cubin


def test_a_cached_kernel_is_tied_to_its_compiler(router_under):
    assert router_under("NVRTC 13.0") == router_under("NVRTC 13.0") == b"build 0 by NVRTC 13.0"
    assert router_under("NVRTC 12.8") == router_under(None) == b"build 1 by NVRTC 12.8"


@pytest.mark.parametrize(("installed", "build"), [("NVRTC 13.0", 1), (None, 0)])
def test_checking_afresh_compiles_again_if_it_can(router_under, executor, installed, build):
    router_under("NVRTC 13.0")
    router_under(installed)
    executor.device.ordinal = 99  # So that the child gives up at once.
    next(verdicts.of_backend(executor.device, "hopper", afresh=True))
    assert compiler.binary(ROUTER, "sm_90a").cubin == f"build {build} by NVRTC 13.0".encode()


def test_cuda_12_bindings_get_nvrtc_12_or_an_error(monkeypatch, tmp_path):
    """The NVRTC that is really installed here is 13."""
    names = ["nvidia/lib/libnvrtc-builtins.so.12.8", "nvidia/lib/libnvrtc.so.12"]
    (tmp_path / "nvidia/lib").mkdir(parents=True)
    for name in (*names, "nvidia/lib/libnvrtc.alt.so.12"):
        (tmp_path / name).touch()
    record = "".join(f"{path.relative_to(tmp_path)},,\n" for path in tmp_path.rglob("*.so*"))
    (tmp_path / "nvidia_cuda_nvrtc_cu12-12.8.93.dist-info").mkdir()
    (tmp_path / "nvidia_cuda_nvrtc_cu12-12.8.93.dist-info/RECORD").write_text(record)
    monkeypatch.syspath_prepend(tmp_path)
    if nvrtc.version().startswith("NVRTC 12"):
        pytest.skip("needs NVRTC 13")
    loaded = []
    monkeypatch.setattr(ctypes, "CDLL", loaded.append)
    monkeypatch.setattr(toolkit, "major_version", lambda: 12)
    with pytest.raises(UnweightError, match="install nvidia-cuda-nvrtc-cu12"):
        nvrtc._api.__wrapped__()
    assert sorted(loaded) == [str(tmp_path / name) for name in names]


@pytest.mark.parametrize(("major", "expected"), [(12, "12.9"), (13, "13.1")])
def test_tritons_assembler_suits_the_driver(monkeypatch, major, expected):
    def get_ptxas(capability):
        return SimpleNamespace(version="13.1" if capability >= 90 else "12.9")

    monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas", get_ptxas)
    monkeypatch.setattr(toolkit, "major_version", lambda: major)
    assert triton.ptxas_for("sm_90a").version == expected


@pytest.mark.slow
def test_compile_fills_a_cache_that_needs_no_compiler(cli, tmp_path, monkeypatch):
    kernels = cli.json("compile", "--arch", "sm_90a", "-o", "out")["kernels"]
    variants = dict.fromkeys([*VARIANTS["hopper"], *VARIANTS["triton"]])
    assert [kernel["name"] for kernel in kernels] == [variant.name for variant in variants]
    assert all(kernel["registers"] > 0 for kernel in kernels)
    assert len(list(tmp_path.glob("out/*.ptx"))) == len(variants)
    monkeypatch.setenv("UNWEIGHT_CACHE", "out")
    monkeypatch.delattr(compiler, "build")
    for variant in variants:
        assert compiler.binary.__wrapped__(variant, "sm_90a").cubin.startswith(b"\x7fELF")
    next(tmp_path.glob("out/decode.*.cubin")).write_bytes(b"damaged")
    assert binaries.load("decode", "sm_90a", None, tmp_path / "out") is None


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_other_cards_get_the_very_ptx_that_is_tested(cli, arch, tmp_path):
    assert "Registers" in cli("compile", "--arch", arch, "-o", "out").stdout
    for variant in VARIANTS["triton"]:
        binary = binaries.load(variant.name, arch, None, tmp_path / "out")
        # CUDA C++ is compiled for each card, and there the self-check answers for it.
        if not isinstance(variant, CudaHelper):
            assert binary.ptx == compiler.binary(variant, "sm_90a").ptx
        assert binary.shared_bytes <= 99 << 10


def test_an_old_card_is_refused(cli):
    assert "need sm_80" in cli.error("compile", "--arch", "sm_75", "-o", "out")


def test_a_cache_that_cannot_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").write_bytes(b"")
    monkeypatch.setenv("UNWEIGHT_CACHE", str(tmp_path / "file" / "cache"))
    assert compiler.binary.__wrapped__(HOPPER_MATMULS[0], "sm_90a").registers > 0
