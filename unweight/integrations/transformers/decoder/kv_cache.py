"""Lets the native engine use a transformers `DynamicCache`.

An attention layer of the cache lends its keys and values to the engine, which appends to them in
its own layout. As soon as anything asks for the tensors, or copies or saves the layer, it gets them
back and is a stock layer again. A Gated DeltaNet's states stay tensors, and are updated in place.
"""

import threading
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from unweight import _native
from unweight.torch.engine import kv_cache
from unweight.torch.engine.model import LayerState
from unweight.torch.engine.spec import Attention, DeltaNet, Unsupported
from unweight.torch.engine.tensors import check_shareable
from unweight.torch.guard.patches import is_stock_method

# What the engine does in place of transformers.
_UPDATES = (
    (DynamicCache, "update"),
    (DynamicCache, "update_conv_state"),
    (DynamicCache, "update_recurrent_state"),
    (DynamicLayer, "update"),
    (DynamicSlidingWindowLayer, "update"),
    (LinearAttentionLayer, "update_conv_state"),
    (LinearAttentionLayer, "update_recurrent_state"),
)
_UPDATE_NAMES = frozenset(name for _, name in _UPDATES)
_giving_back = threading.Lock()  # Threads often copy one cached prefix at once.


def _give_back(layer: Any) -> Any:
    """Make `layer` a stock layer again, with tensors of its own, and return it."""
    with _giving_back:
        if isinstance(layer, _Lent):
            state, cache = vars(layer), layer._native_cache
            state["keys"], state["values"] = kv_cache.to_tensors(cache)
            if cache.window:
                state["cumulative_length"] = cache.end
            del layer._native_cache
            layer.__class__ = layer._stock_class
    return layer


def _lent(name: str) -> Any:
    return property(
        lambda layer: getattr(_give_back(layer), name),
        lambda layer, value: setattr(_give_back(layer), name, value),
    )


class _Lent(DynamicLayer):
    """The methods of a cache layer whose keys and values the engine holds."""

    _layer_type = None  # Or transformers would make its new caches of these classes.
    _stock_class: ClassVar[type]
    _native_cache: _native.KvCache

    keys = _lent("keys")
    values = _lent("values")

    def get_seq_length(self) -> int:
        return self._native_cache.end

    def reorder_cache(self, beam_idx: Tensor) -> None:
        cache, order = self._native_cache, beam_idx.tolist()
        if beam_idx.shape == (cache.batch,) and all(i in range(cache.batch) for i in order):
            cache.reorder(order)
        else:
            _give_back(self).reorder_cache(beam_idx)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _give_back(self).__reduce_ex__(protocol)


class LentLayer(_Lent):
    _stock_class = DynamicLayer

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove <= 0:
            self._native_cache.crop(-int(tokens_to_remove))
        else:
            _give_back(self).crop(tokens_to_remove)


class LentSlidingWindowLayer(_Lent, DynamicSlidingWindowLayer):
    _stock_class = DynamicSlidingWindowLayer

    cumulative_length = property(_Lent.get_seq_length, _lent("cumulative_length").fset)


_LENT_CLASSES = {kind._stock_class: kind for kind in (LentLayer, LentSlidingWindowLayer)}


def states_of(cache: Any, mixers: Sequence[Attention | DeltaNet], batch: int) -> list[LayerState]:
    """The state in `cache` of each layer. Call `count_tokens` once the engine has updated them."""
    if cache is None:
        return [None] * len(mixers)
    if type(cache) is not DynamicCache:
        raise Unsupported(f"the cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Unsupported("the cache is offloaded")
    for kind, name in _UPDATES:
        if not is_stock_method(kind, name) or name in vars(cache):
            raise Unsupported(f"{kind.__name__}.{name} is patched")
    layers = cache.layers
    if cache.layer_class_to_replicate is DynamicLayer:
        layers.extend(DynamicLayer() for _ in mixers[len(layers) :])
    if len(layers) < len(mixers):
        raise Unsupported("the cache has too few layers")

    states: list[LayerState] = []
    for layer, mixer in zip(layers, mixers, strict=False):
        state = vars(layer)
        if state.get("record_past"):
            raise Unsupported("the cache records its past, so as to roll back")
        if not _UPDATE_NAMES.isdisjoint(state):
            raise Unsupported("a layer of the cache has its own update")
        if isinstance(mixer, DeltaNet):
            states.append(_recurrent_state(layer, mixer, batch))
            continue
        held = state.get("_native_cache")
        is_current = held is not None and held.window == state.get("sliding_window", 0)
        states.append(held if is_current else _lend(_give_back(layer), mixer, batch))
    return states


def _lend(layer: Any, attention: Attention, batch: int) -> _native.KvCache:
    lent_class = _LENT_CLASSES.get(type(layer))
    if lent_class is None:
        raise Unsupported(f"the cache has a {type(layer).__name__} for an attention layer")
    window = layer.sliding_window if lent_class is LentSlidingWindowLayer else 0
    if lent_class is LentSlidingWindowLayer and not (type(window) is int and window > 1):
        raise Unsupported(f"the cache has a sliding window of {window!r}")
    length = layer.get_seq_length()
    if layer.is_initialized and layer.keys.numel():
        cache = kv_cache.from_tensors(layer.keys, layer.values, window, length)
    else:
        cache = _native.KvCache(batch, attention.kv_heads, attention.head_size, window, length)
        layer.lazy_initialization(*[torch.empty(0, dtype=torch.bfloat16, device="cpu")] * 2)
    layer._native_cache = cache
    layer.__class__ = lent_class
    vars(layer).update(keys=None, values=None)
    return cache


def _recurrent_state(layer: Any, net: DeltaNet, batch: int) -> tuple[Tensor, Tensor]:
    if type(layer) is not LinearAttentionLayer or layer.number_of_states != 1:
        raise Unsupported(f"the cache has a {type(layer).__name__} for a Gated DeltaNet layer")
    if not layer.has_previous_state[0]:
        channels, _, taps = net.conv_weight.shape
        recurrent_shape = batch, net.value_heads, net.key_size, net.value_size
        layer.lazy_initialization(  # It makes zeros like these.
            torch.empty((batch, channels, taps), dtype=torch.bfloat16, device="cpu"),
            torch.empty(recurrent_shape, dtype=torch.float32, device="cpu"),
        )
    return (
        check_shareable(layer.conv_states[0], "the convolution's state"),
        check_shareable(layer.recurrent_states[0], "the recurrent state"),
    )


def count_tokens(cache: Any, states: Sequence[LayerState], tokens: int) -> None:
    """Tell the cache's recurrent layers that their states have taken in `tokens` more."""
    for layer, state in zip(cache.layers, states, strict=False):
        if isinstance(state, tuple):
            layer.has_previous_state[0] = True
            if hasattr(layer, "cumulative_length_linear"):  # transformers 5.17 keeps no count.
                layer.cumulative_length_linear.add_(tokens)
