"""The KV cache of a CUDA graph, whose addresses and shapes never change.

A caller's `DynamicCache` moves its keys and values in, and later steps append to them in place. It
gets copies back, and is a stock cache again, as soon as anything asks for its tensors or another
cache moves in. So no one outside ever holds a view of the graph's memory.
"""

import threading
import weakref
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
)

from unweight.torch.fusion.cuda_graph import Uncapturable
from unweight.torch.guard.patches import is_stock_method

lock = threading.RLock()  # Held over all that reads or writes any static cache.

_UPDATED = (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer)


class LayerShape(NamedTuple):
    """All about one layer's keys and values but their number."""

    batch: int
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device
    window: int  # Zero for full attention.

    @property
    def token_bytes(self) -> int:
        return self.batch * self.heads * (self.key_size + self.value_size) * self.dtype.itemsize


def describe(cache: Any) -> tuple[tuple[LayerShape, ...], int]:
    """The shapes of a cache that could move into a static one, and its number of tokens."""
    if type(cache) is not DynamicCache:
        raise Uncapturable(f"the cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Uncapturable("the cache is offloaded")
    if not all(is_stock_method(kind, "update") for kind in _UPDATED) or any(
        "update" in vars(part) for part in (cache, *cache.layers)
    ):
        raise Uncapturable("the cache's update is patched")
    static = vars(cache.layers[0]).get("_static_cache")
    if static and static.holds(cache):
        return static.shapes, static.length
    length = cache.get_seq_length()
    return tuple(_shape_of(_move_out(layer), length) for layer in cache.layers), length


def _shape_of(layer: Any, length: int) -> LayerShape:
    if type(layer) not in _RESIDENT_CLASSES:
        raise Uncapturable(f"the cache has a {type(layer).__name__}")
    if layer.get_seq_length() != length:
        raise Uncapturable("the cache's layers differ in length")
    keys, values, window = layer.keys, layer.values, getattr(layer, "sliding_window", 0)
    is_whole = window != 1 and min(length, (window or length + 1) - 1) <= keys.shape[-2] <= length
    if not is_whole or (keys.shape[:-1], keys.dtype) != (values.shape[:-1], values.dtype):
        raise Uncapturable("the cache's keys and values are not as transformers leaves them")
    batch, heads, _, key_size = keys.shape
    return LayerShape(batch, heads, key_size, values.shape[-1], keys.dtype, keys.device, window)


class _Layer(StaticLayer):
    """What the captured step sees. A sliding layer keeps every token, and the mask hides the old.

    The step leaves the length alone, so running it twice does no harm.
    """

    _layer_type = None  # Or transformers would make its new caches of this class.
    keys: Tensor
    values: Tensor

    def __init__(self, shape: LayerShape, capacity: int, length: Tensor) -> None:
        super().__init__(capacity)
        self.keys, self.values = (
            length.new_zeros((shape.batch, shape.heads, capacity, size), dtype=shape.dtype)
            for size in (shape.key_size, shape.value_size)
        )
        self.cumulative_length = length
        self.is_sliding = bool(shape.window)
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        slot = self.cumulative_length[None]
        return self.keys.index_copy_(2, slot, keys), self.values.index_copy_(2, slot, values)


class StaticKvCache:
    """Space for `capacity` tokens, which holds one `DynamicCache` at a time."""

    def __init__(self, shapes: tuple[LayerShape, ...], capacity: int) -> None:
        self.shapes = shapes
        self.nbytes = capacity * sum(shape.token_bytes for shape in shapes)
        self.length = 0  # Of the cache that it holds.
        self.device_length = torch.zeros((), dtype=torch.int64, device=shapes[0].device)
        self._layers = [_Layer(shape, capacity, self.device_length) for shape in shapes]
        self.cache = Cache(layers=list(self._layers))
        self._residents: list[weakref.ref[Any]] = []
        self._starts: list[int] = []  # For each layer, the first token that it brought along.

    def holds(self, cache: Any) -> bool:
        return bool([resident() for resident in self._residents] == cache.layers)

    def move_in(self, cache: Any) -> None:
        """Take over the keys and values of a cache that `describe` gave these shapes for."""
        if self.holds(cache):
            return
        self.move_out()
        length = cache.get_seq_length()
        self._starts = [length - layer.keys.shape[-2] for layer in cache.layers]
        for layer, own, start in zip(cache.layers, self._layers, self._starts, strict=True):
            for source, target in ((layer.keys, own.keys), (layer.values, own.values)):
                # A mask does not hide an earlier cache's NaN.
                target.zero_()[:, :, start:length] = source
        self.length = length
        self._residents = [weakref.ref(layer) for layer in cache.layers]
        for layer in cache.layers:
            layer._static_cache = self
            layer.__class__ = _RESIDENT_CLASSES[type(layer)]
            vars(layer).update(keys=None, values=None)

    def move_out(self) -> None:
        """Give the cache that it holds, if that is still alive, tensors of its own."""
        for resident, own, start in zip(self._residents, self._layers, self._starts, strict=False):
            layer = resident()
            if layer is None or vars(layer).get("_static_cache") is not self:
                continue
            state = vars(layer)
            if own.is_sliding:
                state["cumulative_length"] = self.length
                if not state.get("record_past"):
                    start = max(start, self.length - layer.sliding_window + 1)
            with torch.inference_mode(False):
                state["keys"] = own.keys[:, :, start : self.length].clone()
                state["values"] = own.values[:, :, start : self.length].clone()
            layer.__class__ = layer.stock_class
            del layer._static_cache
        self._residents = []


def _move_out(layer: Any) -> Any:
    """Make `layer` and the rest of its cache stock layers again, and return it."""
    with lock:
        if isinstance(layer, _Resident):
            layer._static_cache.move_out()
    return layer


def _on_demand(name: str) -> Any:
    return property(
        lambda layer: getattr(_move_out(layer), name),
        lambda layer, value: setattr(_move_out(layer), name, value),
    )


class _Resident(DynamicLayer):
    """A layer of a caller's cache, while its keys and values lie in a static one."""

    _layer_type = None
    _static_cache: StaticKvCache
    stock_class: ClassVar[type] = DynamicLayer

    keys = _on_demand("keys")
    values = _on_demand("values")

    def get_seq_length(self) -> int:
        with lock:  # Another thread's cache may have just taken its place.
            static = vars(self).get("_static_cache")
            return int(static.length if static else self.get_seq_length())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _move_out(self).__reduce_ex__(protocol)


class _ResidentSliding(_Resident, DynamicSlidingWindowLayer):
    stock_class = DynamicSlidingWindowLayer

    cumulative_length = _on_demand("cumulative_length")


_RESIDENT_CLASSES = {kind.stock_class: kind for kind in (_Resident, _ResidentSliding)}
