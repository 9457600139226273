"""Stands in for torch's CUDA graphs and streams, on tensors that lie on the CPU.

A capture notes torch's operators and the executor's launches in order, with the addresses that they
use, and leaves no result behind. A replay runs those again, and none of the Python that made them.

As in torch, a graph uses its stream's cuBLAS workspace, which anyone may release. Only a pool of
the caller's own then keeps that memory. torch's own streams come from a pool, and repeat.
"""

import contextlib
import itertools
import weakref
from collections import defaultdict
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from unweight.cuda import selection
from unweight.torch import backends
from unweight.torch.fusion import cuda_graph
from unweight.torch.internals import PassiveMode

from ptx import Fault

DEFAULT_STREAM = 7
POOLED_STREAMS = range(DEFAULT_STREAM + 1, DEFAULT_STREAM + 33)


class Address:
    """A tensor as a kernel's parameter has it, which does not keep the memory alive."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self.storage()) is None:
            raise Fault("a graph uses memory that was freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class Recorder(TorchDispatchMode):
    """Runs each operator only for the sake of its result's shape. `undo` takes the values back."""

    def __init__(self, graph):
        super().__init__()
        self.graph, self.overwritten = graph, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # A compressed parameter turns this into plainer work.
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.nonzero.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if func._schema.is_mutable:
            storage = kwargs.get("out", args[0]).untyped_storage()
            self.overwritten.setdefault(storage, as_bytes(storage).clone())
        result = func(*args, **kwargs)
        if not any(type(tensor) is Tensor and tensor.is_cpu for tensor in tensors(result)):
            return result
        read = [tensor.untyped_storage() for tensor in tensors((args, kwargs))]
        new = [s for t in tensors(result) if (s := t.untyped_storage()) not in read]
        self.graph.pool += new
        if "empty" in func.__name__:
            result.zero_()  # No kernel fills it now, and it may be used as indices.
        elif new or func._schema.is_mutable:
            self.graph.add_operator(func, *tree_map_only(Tensor, Address, (args, kwargs, result)))
        return result

    def undo(self):
        for storage, before in self.overwritten.items():
            as_bytes(storage).copy_(before)
        for storage in self.graph.pool:
            as_bytes(storage).fill_(0xFF)  # NaN, until a replay writes to it.


class PassiveRecorder(Recorder, PassiveMode):
    pass


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket is torch.ops.aten.mm
        return func(*args, **(kwargs or {}))


class Graph:
    def __init__(self):
        self.owner, self.work, self.pool = None, [], []
        self.launches, self.operators, self.is_complete = [], [], False
        self.stream = self.workspace_pool = None

    def reset(self):
        if self.stream is not None:
            self.owner.workspace_pools.pop(self.stream, None)
        self.stream, self.is_complete = None, False

    __del__ = reset

    def add_operator(self, func, *addresses):
        def run():
            args, kwargs, outputs = tree_map_only(Address, Address.tensor, addresses)
            for output, value in zip(tensors(outputs), tensors(func(*args, **kwargs)), strict=True):
                output.copy_(value)

        self.work.append(run)
        self.operators.append((func, addresses))

    def replay(self):
        if not self.is_complete or self.owner.current != DEFAULT_STREAM:
            raise Fault("a graph is replayed with no capture, or on the capture's stream")
        if not (self.workspace_pool and self.workspace_pool()):
            raise Fault("a graph uses a cuBLAS workspace that anyone can free")
        self.owner.replays += 1
        self.owner.replayed_launches += self.launches
        with torch.no_grad():
            for work in self.work:
                work()


class MemPool:
    pass


class Stream(SimpleNamespace):
    _pool = itertools.cycle(POOLED_STREAMS)

    def __init__(self, device="cpu", handle=None):
        super().__init__(device="cpu", handle=handle or next(self._pool))


class ExternalStream(Stream):
    def __init__(self, handle, device="cpu"):
        super().__init__(device, handle)


class Card:
    """What a capture needs of a launcher and its device, when no kernel of ours runs."""

    def __init__(self):
        self.device = self.workspaces = self
        self.capture_id = self.release = int
        self._streams = itertools.count(POOLED_STREAMS.stop)

    def call(self, name, *args):
        return next(self._streams) if name == "cuStreamCreate" else None


class Graphs:
    """With the driver's stand-in, our kernels run in the executor.

    Without it, the weights stay in the CPU's format. Our layers then see a mode that is not theirs
    during a capture, and hand their work to torch's operators. That is far quicker.
    """

    def __init__(self, monkeypatch, stand_in=None):
        self.stand_in, self.current = stand_in, DEFAULT_STREAM
        self.captures = self.replays = 0
        self.replayed_launches, self.live = [], weakref.WeakSet()
        self.spare_bytes = 1 << 40
        self.failure = None  # What the end of the next capture raises.
        self.workspace_pools = {}  # By stream, where its cuBLAS workspace lies in a `MemPool`.
        self._card = Card()
        for name, value in {
            "CUDAGraph": Graph,
            "graph": self._capture,
            "MemPool": MemPool,
            "use_mem_pool": self._use_pool,
            "Stream": Stream,
            "ExternalStream": ExternalStream,
            "stream": self._use,
            "current_stream": lambda device=None: Stream(handle=self.current),
            "default_stream": lambda device=None: Stream(handle=DEFAULT_STREAM),
            "device": contextlib.nullcontext,
            "current_device": lambda: 0,
            "synchronize": lambda device=None: None,
            "get_device_properties": lambda _: SimpleNamespace(total_memory=self.spare_bytes),
            "memory_allocated": lambda _: 0,
            "mem_get_info": lambda device=None: (self.spare_bytes, self.spare_bytes),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(cuda_graph, "_idle_streams", defaultdict(list))
        monkeypatch.setattr(backends.cuda, "launcher_and_stream", self._launcher_and_stream)
        if stand_in is None:
            monkeypatch.setattr(cuda_graph, "is_gpu", lambda device: True)

    def _launcher_and_stream(self, device):
        return selection.launcher_for(0) if self.stand_in else self._card, self.current

    @contextlib.contextmanager
    def _use(self, stream):
        before, self.current = self.current, stream.handle
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def _use_pool(self, pool, device=None):
        with Products() as products:
            yield
        if products.count:
            self.workspace_pools[self.current] = weakref.ref(pool)

    @contextlib.contextmanager
    def _capture(self, graph, stream, capture_error_mode="global"):
        if stream.handle == DEFAULT_STREAM:
            raise Fault("the default stream cannot be captured")
        self.captures += 1
        self.live.add(graph)
        graph.owner, graph.stream = self, stream.handle
        graph.workspace_pool = self.workspace_pools.get(stream.handle)
        recorder = (PassiveRecorder if self.stand_in else Recorder)(graph)
        launches = self._record_launches(graph) if self.stand_in else contextlib.nullcontext()
        try:
            with self._use(stream), launches, recorder:
                yield
        finally:
            recorder.undo()
        failure, self.failure = self.failure, None
        if failure:
            raise failure
        graph.is_complete = True

    @contextlib.contextmanager
    def _record_launches(self, graph):
        """A stream joins the capture by waiting for an event of it, and must be waited for."""
        stand_in, origin = self.stand_in, self.current
        streams, first = stand_in.streams, len(stand_in.launches)
        seen, events = {origin: set()}, {}  # The work that comes before each stream and event.

        def submit(stream, work):
            if stream not in seen:
                return streams.submit(stream, work)
            seen[stream].add(work)
            return graph.work.append(work)

        def record(event, stream):
            if stream not in seen:
                raise Fault("an event is recorded outside the capture")
            events[event] = set(seen[stream])

        def wait(event, stream):
            if event not in events:
                raise Fault("a capture waits for work outside it")
            seen.setdefault(stream, set()).update(events[event])

        stand_in.capture = self.captures
        stand_in.streams = SimpleNamespace(
            submit=submit, record=record, wait=wait, finish=streams.finish
        )
        try:
            yield
        finally:
            stand_in.capture, stand_in.streams = 0, streams
        graph.launches = stand_in.launches[first:]
        if any(work - seen[origin] for work in seen.values()):
            raise Fault("a capture ends with work on a side stream that has not joined it")
