"""Captures a function's GPU work as a CUDA graph, after a rehearsal has shown that it can be."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from unweight.cuda.driver import Stream
from unweight.cuda.launchers import Launcher
from unweight.torch import backends
from unweight.torch.internals import PassiveMode, tree_leaves

Result = TypeVar("Result")

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Uncapturable(Exception):
    """Its text is the reason to run eagerly."""


def is_gpu(device: torch.device) -> bool:
    return backends.runs_on(device, backends.cuda)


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


class _CaptureStream:
    """A stream that belongs to one graph for as long as that lives.

    Graphs that were captured on one stream share its cuBLAS workspace. The stream is the driver's,
    since torch hands out the same 32 to everyone. It is used again and never destroyed, since some
    versions of torch keep its workspace for good.
    """

    def __init__(self, launcher: Launcher) -> None:
        self.stream = Stream(launcher.device)
        self.capture = 0  # The number of its latest capture.
        self._pool = torch.cuda.MemPool()

    def make_workspaces(self, device: torch.device) -> None:
        """Have cuBLAS and cuBLASLt take this stream's workspaces from a pool that is never freed.

        Anyone may make torch let go of them, as Inductor does. From the common pool or that of an
        earlier graph, their memory would then be reused under the graph that is about to use them.
        """
        x = torch.zeros((16, 16), dtype=torch.bfloat16, device=device)
        out = torch.empty_like(x)
        with torch.cuda.use_mem_pool(self._pool, device):
            torch.mm(x, x, out=out)
            torch.addmm(x[0], x, x, out=out)


# Those whose graphs are gone. A finaliser adds them, so it must take no lock.
_idle_streams: defaultdict[Launcher, list[_CaptureStream]] = defaultdict(list)


def _drop(graph: torch.cuda.CUDAGraph, own: _CaptureStream, idle: list[_CaptureStream]) -> None:
    graph.reset()  # A traceback could keep it until the stream has another graph.
    idle.append(own)


class Graph(Generic[Result]):
    """The work that `run` queues. Each replay overwrites the tensors of `result`.

    `run` is called twice: once for real, and once to be recorded. The caller keeps alive all that
    it reads, and makes one graph at a time.
    """

    def __init__(self, run: Callable[[], Result], device: torch.device) -> None:
        with torch.cuda.device(device):
            with _Rehearsal(device):  # It also lets each library set itself up.
                run()
            launcher, _ = backends.cuda.launcher_and_stream(device)
            idle = _idle_streams[launcher]
            own = idle.pop() if idle else _CaptureStream(launcher)
            self._graph = torch.cuda.CUDAGraph()
            weakref.finalize(self, _drop, self._graph, own, idle).atexit = False
            side = torch.cuda.ExternalStream(own.stream.handle, device)
            # Unlike `torch.cuda.graph`, this gives the stream back even if a capture cannot end.
            with torch.cuda.stream(side):
                own.make_workspaces(device)
                self.result = self._capture(run, launcher, own, side)

    def _capture(
        self, run: Callable[[], Result], launcher: Launcher, own: _CaptureStream, side: Any
    ) -> Result:
        torch.cuda.synchronize()  # The stream's last graph may still be running.
        launcher.workspaces.release(own.capture)
        was_collecting = gc.isenabled()
        gc.disable()  # To free another graph in the middle of a capture would break it.
        try:
            # In the default mode, another thread's allocation would break it too.
            with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                own.capture = launcher.device.capture_id(own.stream.handle)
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
