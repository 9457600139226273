"""Stands in for torch's CUDA graphs and streams, on tensors that lie on the CPU.

A capture notes torch's operators and the executor's launches in order, with the addresses that they
use, and leaves no result behind. A replay runs those again, and none of the Python that made them.
"""

import contextlib
import itertools
import weakref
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


class Graph:
    def __init__(self):
        self.owner, self.work, self.pool = None, [], []
        self.launches, self.is_complete = [], False

    def add_operator(self, func, *addresses):
        def run():
            args, kwargs, outputs = tree_map_only(Address, Address.tensor, addresses)
            for output, value in zip(tensors(outputs), tensors(func(*args, **kwargs)), strict=True):
                output.copy_(value)

        self.work.append(run)

    def replay(self):
        if not self.is_complete or self.owner.current != DEFAULT_STREAM:
            raise Fault("a graph is replayed with no capture, or on the capture's stream")
        self.owner.replays += 1
        self.owner.replayed_launches += self.launches
        with torch.no_grad():
            for work in self.work:
                work()


class Stream(SimpleNamespace):
    _handles = itertools.count(DEFAULT_STREAM + 1)

    def __init__(self, device="cpu", handle=None):
        super().__init__(device="cpu", handle=handle or next(self._handles))

    def wait_stream(self, other):
        """torch's work is done at once, so nothing is left to wait for."""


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
        for name, value in {
            "CUDAGraph": Graph,
            "graph": self._capture,
            "Stream": Stream,
            "stream": self._use,
            "current_stream": lambda device=None: Stream(handle=self.current),
            "default_stream": lambda device=None: Stream(handle=DEFAULT_STREAM),
            "device": contextlib.nullcontext,
            "synchronize": lambda device=None: None,
            "get_device_properties": lambda _: SimpleNamespace(total_memory=self.spare_bytes),
            "memory_allocated": lambda _: 0,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(cuda_graph, "_dropped", [])
        monkeypatch.setattr(cuda_graph, "_capture_stream", torch.cuda.Stream)
        monkeypatch.setattr(backends.cuda, "launcher_and_stream", self._launcher_and_stream)
        if stand_in is None:
            monkeypatch.setattr(cuda_graph, "is_gpu", lambda device: True)

    def _launcher_and_stream(self, device):
        if self.stand_in:
            return selection.launcher_for(0), self.current
        card = SimpleNamespace(ordinal=0, capture_id=int)
        return SimpleNamespace(device=card, workspaces=SimpleNamespace(release=int)), self.current

    @contextlib.contextmanager
    def _use(self, stream):
        before, self.current = self.current, stream.handle
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def _capture(self, graph, stream, capture_error_mode="global"):
        if stream.handle == DEFAULT_STREAM:
            raise Fault("the default stream cannot be captured")
        self.captures += 1
        self.live.add(graph)
        graph.owner = self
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
