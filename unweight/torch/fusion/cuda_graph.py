"""Captures a function's GPU work as a CUDA graph, after a rehearsal has shown that it can be."""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from unweight.cuda.launchers import Launcher
from unweight.torch import backends
from unweight.torch.internals import PassiveMode, tree_leaves

Result = TypeVar("Result")

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

# The captures whose graphs are gone. A finaliser adds them, so it must take no lock.
_dropped: list[tuple[Launcher, int]] = []


class Uncapturable(Exception):
    """Its text is the reason to run eagerly."""


def is_gpu(device: torch.device) -> bool:
    return backends.BACKENDS.get(device.type) is backends.cuda


def spare_bytes(device: torch.device) -> int:
    """The GPU's memory, less that of this process's tensors."""
    total: int = torch.cuda.get_device_properties(device).total_memory
    return total - torch.cuda.memory_allocated(device)


def is_on_default_stream(device: torch.device) -> bool:
    """Whether work would be queued there. That stream is never in anyone's capture."""
    return bool(torch.cuda.current_stream(device) == torch.cuda.default_stream(device))


class _Rehearsal(PassiveMode):
    """Refuses each operator that needs the host.

    The driver would refuse it too, but only by breaking the capture, and torch's allocator and
    random generator do not fully recover from that.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = _tensors(args, kwargs)
        if func.overloadpacket in _INDEXING:
            waits = any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
        else:
            waits = not _DATA_DEPENDENT.isdisjoint(func.tags)
        if waits and any(tensor.device == self._device for tensor in inputs):
            raise Uncapturable(f"{func.overloadpacket} makes the host wait for the GPU")
        result = func(*args, **(kwargs or {}))
        # Other operators take a scalar on the host by its value.
        is_copy = func.overloadpacket in (aten._to_copy, aten.copy_)
        devices = {t.device for t in (*inputs, *_tensors(result)) if is_copy or t.ndim}
        # That is `torch.tensor`, whose upload no mode sees.
        if len(devices) > 1 or (func is aten.lift_fresh.default and result.is_cuda):
            raise Uncapturable(f"{func.overloadpacket} copies between the host and the GPU")
        return result


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS and our kernels each keep a workspace for every stream."""
    return torch.cuda.Stream(device)


class Graph(Generic[Result]):
    """The work that `run` queues. Each replay overwrites the tensors of `result`.

    `run` is called twice: once for real, and once to be recorded. The caller keeps alive all that
    it reads, and makes one graph at a time.
    """

    def __init__(self, run: Callable[[], Result], device: torch.device) -> None:
        main, side = torch.cuda.current_stream(device), _capture_stream(device)
        self._graph = torch.cuda.CUDAGraph()
        side.wait_stream(main)
        try:
            # Unlike `torch.cuda.graph`, this gives the stream back even if a capture cannot end.
            with torch.cuda.device(device), torch.cuda.stream(side):
                with _Rehearsal(device):  # It also lets each library set itself up on this stream.
                    run()
                self.result = self._capture(run, device, side)
        finally:
            main.wait_stream(side)

    def _capture(self, run: Callable[[], Result], device: torch.device, side: Any) -> Result:
        launcher, stream = backends.cuda.launcher_and_stream(device)
        dropped = [_dropped.pop() for _ in range(len(_dropped))]
        for owner, capture in dropped:
            torch.cuda.synchronize(owner.device.ordinal)
            owner.workspaces.release(capture)
        was_collecting = gc.isenabled()
        gc.disable()  # To free another graph in the middle of a capture would break it.
        try:
            # In the default mode, another thread's allocation would break it too.
            with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                capture = launcher.device.capture_id(stream)
                weakref.finalize(self, _dropped.append, (launcher, capture)).atexit = False
                return run()
        except RuntimeError:
            _reset_generator(side)
            raise
        finally:
            if was_collecting:
                gc.enable()

    def replay(self) -> None:
        self._graph.replay()


def _reset_generator(side: Any) -> None:
    """After a broken capture, torch 2.11 refuses to sample until a later capture has ended."""
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side, capture_error_mode="thread_local"):
        torch.zeros(1, device=side.device)
