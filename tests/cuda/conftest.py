"""Each kernel test runs in the PTX executor and, where there is one, on a real GPU."""

import os
import sys
from typing import NamedTuple

import pytest

from unweight.cuda import driver, selection
from unweight.cuda.build import compiler
from unweight.cuda.launchers import LAUNCHERS
from unweight.cuda.selfcheck import verdicts
from unweight.cuda.selfcheck.checks import Verdict
from unweight.cuda.variants import VARIANTS
from unweight.errors import UnweightError


class Target(NamedTuple):
    """Where kernels run."""

    device: driver.Device
    stand_in: object  # None on a real GPU.

    def launcher(self, backend, variants=None):
        if backend not in compiler.backends_for(compiler.arch_name(self.device.capability)):
            pytest.skip(f"{self.device.name} cannot run the {backend} backend")
        return LAUNCHERS[backend](self.device, VARIANTS[backend] if variants is None else variants)


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    """A cache that the caller names saves compiling, and on a GPU the self-check."""
    return os.environ.get("UNWEIGHT_CACHE") or tmp_path_factory.mktemp("kernels")


@pytest.fixture(autouse=True)
def fresh_selection(monkeypatch, kernel_cache):
    if sys.platform != "linux":
        pytest.skip("NVRTC and Triton are for Linux")
    monkeypatch.setenv("UNWEIGHT_CACHE", str(kernel_cache))
    monkeypatch.delenv("UNWEIGHT_BACKEND", raising=False)
    monkeypatch.setattr(selection, "_launchers", {})
    monkeypatch.setattr("unweight.torch.backends.selection._chosen", {})


@pytest.fixture(autouse=True)
def no_probes(request, monkeypatch):
    """Tests count launches, and a fused module's first call would add those of its probe."""
    if "probes" not in request.fixturenames:
        monkeypatch.setattr("unweight.torch.guard.probe.passes", lambda *_: True)


@pytest.fixture
def probes(monkeypatch):
    """Fused modules are probed, as in a new process."""
    monkeypatch.setattr("unweight.torch.guard.probe._by_kind", {})


@pytest.fixture
def stand_in(monkeypatch):
    from ptx.driver import StandIn

    return StandIn(monkeypatch)


@pytest.fixture
def trusted_kernels(monkeypatch):
    """Skips the self-check, whose child process would not see the executor."""

    def all_pass(device, backend, afresh=False):
        return [(variant, Verdict(True, "taken on trust")) for variant in VARIANTS[backend]]

    monkeypatch.setattr(verdicts, "of_backend", all_pass)


@pytest.fixture
def executor(stand_in):
    return Target(driver.Device(0), stand_in)


@pytest.fixture
def gpu():
    try:
        return Target(driver.Device(0), None)
    except UnweightError as error:
        pytest.skip(f"needs a GPU ({error})")


@pytest.fixture(params=["executor", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["hopper", "triton"])
def backend(request, target, monkeypatch):
    target.launcher(request.param, ())
    monkeypatch.setenv("UNWEIGHT_BACKEND", request.param)
    return request.param


def assert_no_fallback():
    """A broken kernel must not pass a test on stock operators."""
    from unweight.torch import backends

    fell_back = backends.stock in backends.selection._chosen.values()
    assert not fell_back or os.environ.get("UNWEIGHT_BACKEND") == "stock"


@pytest.fixture
def torch_device(target, monkeypatch, request):
    """The GPU, or else the CPU made to stand for one: a move to it repacks for the GPU backend."""
    import torch

    from unweight.torch import backends

    if target.stand_in is None:
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA build of torch")
        request.addfinalizer(assert_no_fallback)
        return torch.device("cuda", 0)

    memory, address_of = target.stand_in.memory, torch.Tensor.data_ptr

    def register(tensor, is_written):
        # A compiler's tensors have no memory.
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
            storage = tensor.untyped_storage()
            memory.add(storage.data_ptr(), storage.nbytes(), storage, is_written)
        return tensor

    def unwritten(allocate):
        return lambda *args, **options: register(allocate(*args, **options), False)

    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda t: address_of(register(t, True)))
    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, unwritten(getattr(torch.Tensor, name)))
    monkeypatch.setitem(backends.BACKENDS, "cpu", backends.cuda)
    monkeypatch.setattr(backends.cuda, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(backends.prefetch, "_thread", backends.prefetch._ThreadState())
    request.getfixturevalue("trusted_kernels")
    monkeypatch.setattr(
        backends.cuda, "launcher_and_stream", lambda _: (selection.launcher_for(0), 7)
    )
    return torch.device("cpu")


@pytest.fixture
def stand_in_graphs(target, torch_device, monkeypatch):
    """The stand-in for torch's CUDA graphs, or None on a real GPU."""
    from ptx.graphs import Graphs

    return target.stand_in and Graphs(monkeypatch, target.stand_in)
