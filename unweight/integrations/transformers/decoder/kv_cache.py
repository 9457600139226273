"""Lets the native engine use a transformers `DynamicCache`.

An attention layer of the cache lends its keys and values to the engine, which appends to them in
its own layout. A Gated DeltaNet's states stay tensors, and are updated in place.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from unweight import _native
from unweight.integrations.transformers.decoder import lending
from unweight.torch.engine import kv_cache
from unweight.torch.engine.model import LayerState
from unweight.torch.engine.spec import Attention, DeltaNet, Unsupported
from unweight.torch.engine.tensors import check_shareable


class _EngineLoan(lending.Loan):
    def __init__(self, cache: _native.KvCache) -> None:
        self.cache = cache

    def length(self) -> int:
        return self.cache.end

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def tensors(self, layer: Any) -> tuple[Tensor, Tensor]:
        return kv_cache.to_tensors(self.cache)

    def crop(self, tokens: int) -> bool:
        self.cache.crop(tokens)
        return True

    def reorder(self, order: Tensor) -> bool:
        batch, rows = self.cache.batch, order.tolist()
        if order.shape != (batch,) or not all(row in range(batch) for row in rows):
            return False
        self.cache.reorder(rows)
        return True


def states_of(cache: Any, mixers: Sequence[Attention | DeltaNet], batch: int) -> list[LayerState]:
    """The state in `cache` of each layer. Call `count_tokens` once the engine has updated them."""
    if cache is None:
        return [None] * len(mixers)
    if reason := lending.cache_obstacle(cache):
        raise Unsupported(reason)
    layers = cache.layers
    if cache.layer_class_to_replicate is DynamicLayer:
        layers.extend(DynamicLayer() for _ in mixers[len(layers) :])
    if len(layers) < len(mixers):
        raise Unsupported("the cache has too few layers")

    states: list[LayerState] = []
    for layer, mixer in zip(layers, mixers, strict=False):
        loan, window = lending.loan_of(layer), vars(layer).get("sliding_window", 0)
        if isinstance(mixer, DeltaNet):
            states.append(_recurrent_state(layer, mixer, batch))
        elif type(loan) is _EngineLoan and loan.cache.window == window:
            states.append(loan.cache)
        else:
            states.append(_borrow(lending.give_back(layer), mixer, batch))
    return states


def _borrow(layer: Any, attention: Attention, batch: int) -> _native.KvCache:
    if not lending.can_lend(layer):
        raise Unsupported(f"the cache has a {type(layer).__name__} for an attention layer")
    window = layer.sliding_window if layer.is_sliding else 0
    if layer.is_sliding and not (type(window) is int and window > 1):
        raise Unsupported(f"the cache has a sliding window of {window!r}")
    length = layer.get_seq_length()
    if layer.is_initialized and layer.keys.numel():
        cache = kv_cache.from_tensors(layer.keys, layer.values, window, length)
    else:
        cache = _native.KvCache(batch, attention.kv_heads, attention.head_size, window, length)
        layer.lazy_initialization(*[torch.empty(0, dtype=torch.bfloat16, device="cpu")] * 2)
    lending.lend(layer, _EngineLoan(cache))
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
