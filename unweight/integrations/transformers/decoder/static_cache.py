"""The KV cache of a CUDA graph, whose addresses and shapes never change.

A caller's `DynamicCache` lends it its keys and values, and later steps append to them in place. The
loan also ends when another cache takes its turn. Hold `lending.lock` over all that is done here.
"""

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
)

from unweight.integrations.transformers.decoder import lending
from unweight.torch.fusion.cuda_graph import Uncapturable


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
    """The shapes of a cache that a static one could borrow, and its number of tokens."""
    if reason := lending.cache_obstacle(cache, ["record_past"]):
        raise Uncapturable(reason)
    loan = lending.loan_of(cache.layers[0])
    if type(loan) is _GraphLoan and loan.static.holds(cache):
        return loan.static.shapes, loan.length()
    length = cache.get_seq_length()
    return tuple(_shape_of(lending.give_back(layer), length) for layer in cache.layers), length


def _shape_of(layer: Any, length: int) -> LayerShape:
    if not lending.can_lend(layer):
        raise Uncapturable(f"the cache has a {type(layer).__name__}")
    if layer.get_seq_length() != length:
        raise Uncapturable("the cache's layers differ in length")
    keys, values, window = layer.keys, layer.values, getattr(layer, "sliding_window", 0)
    is_whole = window != 1 and min(length, (window or length + 1) - 1) <= keys.shape[-2] <= length
    if not is_whole or (keys.shape[:-1], keys.dtype) != (values.shape[:-1], values.dtype):
        raise Uncapturable("the cache's keys and values are not as transformers leaves them")
    batch, heads, _, key_size = keys.shape
    return LayerShape(batch, heads, key_size, values.shape[-1], keys.dtype, keys.device, window)


def noise_cache(shapes: tuple[LayerShape, ...], length: int) -> DynamicCache:
    """A stock cache of `length` random tokens, the same on each call. It uses no global state."""
    generator = torch.Generator(shapes[0].device).manual_seed(0)
    noise = functools.partial(torch.randn, generator=generator, device=generator.device)
    cache = DynamicCache()
    for shape in shapes:
        layer = DynamicSlidingWindowLayer(shape.window) if shape.window else DynamicLayer()
        keys, values = (
            noise(shape.batch, shape.heads, length, size, dtype=shape.dtype)
            for size in (shape.key_size, shape.value_size)
        )
        layer.update(keys, values)
        cache.layers.append(layer)
    return cache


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
        self.capacity = capacity
        self.nbytes = capacity * sum(shape.token_bytes for shape in shapes)
        self.length = 0  # Of the cache that it holds.
        self.device_length = torch.zeros((), dtype=torch.int64, device=shapes[0].device)
        self._layers = [_Layer(shape, capacity, self.device_length) for shape in shapes]
        self.cache = Cache(layers=list(self._layers))
        self._lenders: list[weakref.ref[Any]] = []  # The layers of that cache.

    def holds(self, cache: Any) -> bool:
        layers = cache.layers
        return [lender() for lender in self._lenders] == layers and all(map(self._has, layers))

    def _has(self, layer: Any) -> bool:
        loan = lending.loan_of(layer)
        return type(loan) is _GraphLoan and loan.static is self

    def borrow(self, cache: Any) -> None:
        """Take over the keys and values of a cache that `describe` gave these shapes for."""
        if self.holds(cache):
            return
        for lender in self._lenders:
            if (layer := lender()) is not None and self._has(layer):
                lending.give_back(layer)
        self.length = length = cache.get_seq_length()
        self._lenders = [weakref.ref(layer) for layer in cache.layers]
        for layer, own in zip(cache.layers, self._layers, strict=True):
            start = length - layer.keys.shape[-2]
            for source, target in ((layer.keys, own.keys), (layer.values, own.values)):
                # A mask does not hide an earlier cache's NaN.
                target.zero_()[:, :, start:length] = source
            lending.lend(layer, _GraphLoan(self, own, start))


class _GraphLoan(lending.Loan):
    def __init__(self, static: StaticKvCache, own: _Layer, start: int) -> None:
        self.static = static
        self._own = own
        self._start = start  # The first token that the layer brought along.

    def length(self) -> int:
        return self.static.length

    def tensors(self, layer: Any) -> tuple[Tensor, Tensor]:
        own, start, end = self._own, self._start, self.length()
        if layer.is_sliding and not vars(layer).get("record_past"):
            start = max(start, end - layer.sliding_window + 1)
        with torch.inference_mode(False):
            return own.keys[:, :, start:end].clone(), own.values[:, :, start:end].clone()
