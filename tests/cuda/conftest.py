"""Each kernel test runs in the PTX executor and, where there is one, on a real GPU."""

import sys
from typing import NamedTuple

import pytest

from unweight.cuda import compiler, driver, selection
from unweight.cuda.launchers import LAUNCHERS
from unweight.errors import UnweightError


class Place(NamedTuple):
    """Where kernels run."""

    device: driver.Device
    stand_in: object  # None on a real GPU.

    def launcher(self, backend):
        if backend not in compiler.backends_for(compiler.arch_name(self.device.capability)):
            pytest.skip(f"{self.device.name} cannot run the {backend} backend")
        return LAUNCHERS[backend](self.device)


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(autouse=True)
def fresh_selection(monkeypatch, kernel_cache):
    if sys.platform != "linux":
        pytest.skip("NVRTC and Triton are for Linux")
    monkeypatch.setenv("UNWEIGHT_CACHE", str(kernel_cache))
    monkeypatch.delenv("UNWEIGHT_BACKEND", raising=False)
    selection.launcher_for.cache_clear()


@pytest.fixture
def stand_in(monkeypatch):
    from ptx.driver import StandIn

    yield StandIn(monkeypatch)
    selection.launcher_for.cache_clear()


@pytest.fixture
def executor(stand_in):
    return Place(driver.Device(0), stand_in)


@pytest.fixture
def gpu():
    try:
        return Place(driver.Device(0), None)
    except UnweightError as error:
        pytest.skip(f"needs a GPU ({error})")


@pytest.fixture(params=["executor", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def torch_device(place, monkeypatch):
    """The GPU, or else the CPU made to stand for one: a move to it repacks for the GPU backend."""
    import torch

    from unweight.torch import backends

    if place.stand_in is None:
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA build of torch")
        return torch.device("cuda", 0)

    memory, address_of, new_empty = (
        place.stand_in.memory,
        torch.Tensor.data_ptr,
        torch.Tensor.new_empty,
    )

    def register(tensor, is_written):
        storage = tensor.untyped_storage()
        memory.add(storage.data_ptr(), storage.nbytes(), storage, is_written)
        return tensor

    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda t: address_of(register(t, True)))
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *a, **k: register(new_empty(*a, **k), False)
    )
    monkeypatch.setitem(backends.BACKENDS, "cpu", backends.cuda)
    monkeypatch.setattr(backends.cuda, "_arrivals", {})
    monkeypatch.setattr(backends.lookahead, "_thread", backends.lookahead._ThreadState())
    monkeypatch.setattr(selection, "verdict", lambda *_: selection.Verdict(True, "taken on trust"))
    monkeypatch.setattr(
        backends.cuda, "launcher_and_stream", lambda _: (selection.launcher_for(0), 7)
    )
    return torch.device("cpu")
