"""Runs the engine on the arguments that a transformers decoder gives to its layers."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unweight import _native
from unweight.integrations.transformers.decoder import kv_cache
from unweight.integrations.transformers.decoder.attachments import CAPTURED_OUTPUTS
from unweight.integrations.transformers.decoder.lending import CACHE_NAMES
from unweight.torch.engine.model import LayerState, NativeModel, Positions
from unweight.torch.engine.spec import Attention, Unsupported
from unweight.torch.engine.tensors import check_tensor

Arguments = dict[str, Any]

# The arguments of a layer that the engine uses, or that make no difference under sdpa.
_KNOWN_ARGUMENTS = frozenset(
    ("attention_mask", "position_embeddings", *CACHE_NAMES, *CAPTURED_OUTPUTS)
) | {"position_ids", "cache_position", "use_cache", "token_type_ids", "num_items_in_batch"}
_MASK_TYPES = (torch.bool, torch.int64, torch.int32)


class EngineCall(NamedTuple):
    """One run of the engine in a decoder's forward pass."""

    decoder: nn.Module
    model: NativeModel
    hidden: Tensor
    positions: list[Positions]
    which: list[int]
    states: list[LayerState]
    output: Tensor


_observed: ContextVar[list[EngineCall] | None] = ContextVar("observed", default=None)


@contextlib.contextmanager
def observing() -> Iterator[list[EngineCall]]:
    """Collects the runs of the engine that this thread's decoders make, but not a probe's."""
    calls: list[EngineCall] = []
    token = _observed.set(calls)
    try:
        yield calls
    finally:
        _observed.reset(token)


def check_arguments(arguments: Sequence[Arguments]) -> None:
    """Raise `Unsupported` if any layer is given what the engine does not know."""
    if all(map(_KNOWN_ARGUMENTS.issuperset, arguments)):
        return
    for given in arguments:
        for name in given.keys() - _KNOWN_ARGUMENTS:
            if given[name] is not None and (name != "is_causal" or given[name] is not True):
                raise Unsupported(f"the layers are given {name}")


def run_layers(
    model: NativeModel,
    hidden: Tensor,
    arguments: Sequence[Arguments],
    decoder: nn.Module | None = None,
) -> Tensor:
    """The output of `model`, whose layers were given these arguments, with their cache updated.

    If it raises `Unsupported`, the cache holds what it held. Only a `decoder`'s run is observed.
    """
    positions, which = _positions(model, arguments)
    batch, tokens, _ = hidden.shape
    caches = [cache for name in CACHE_NAMES if (cache := arguments[0].get(name)) is not None]
    if len(caches) > 1:
        raise Unsupported("the layers are given two caches")
    states = kv_cache.states_of(caches[0] if caches else None, model.mixers, batch)
    for state, index in zip(states, which, strict=True) if tokens > 1 else ():
        if isinstance(state, _native.KvCache) and state.end and positions[index].mask is None:
            # sdpa would put the new tokens at the start of the cached ones.
            raise Unsupported("tokens follow cached ones with no mask")
    output = model.run(hidden, positions, which, states)
    if caches:
        kv_cache.count_tokens(caches[0], states, tokens)
    if decoder is not None and (calls := _observed.get()) is not None:
        calls.append(EngineCall(decoder, model, hidden, positions, which, states, output))
    return output


def _positions(
    model: NativeModel, arguments: Sequence[Arguments]
) -> tuple[list[Positions], list[int]]:
    """The distinct positions that the layers were given, and each layer's index among them."""
    indices: dict[tuple[int, int, type], int] = {}
    positions: list[Positions] = []
    which = []
    for mixer, given in zip(model.mixers, arguments, strict=True):
        mask, rotation = given.get("attention_mask"), given.get("position_embeddings")
        index = indices.setdefault((id(mask), id(rotation), type(mixer)), len(indices))
        if index == len(positions):
            is_attention = isinstance(mixer, Attention)
            positions.append(_for_attention(mask, rotation) if is_attention else _padding(mask))
        which.append(index)
    return positions, which


def _for_attention(mask: Any, rotation: Any) -> Positions:
    if type(rotation) not in (tuple, list) or len(rotation) != 2:
        raise Unsupported("the rotary embedding is not a pair of cosines and sines")
    cosines, sines = (check_tensor(part, "the rotary embedding") for part in rotation)
    if mask is not None:
        check_tensor(mask, "the attention mask", (torch.bool,))
    return Positions(mask, cosines, sines)


def _padding(mask: Any) -> Positions:
    if mask is None:
        return Positions(None, None, None)
    is_token = check_tensor(mask, "the attention mask", _MASK_TYPES).bool()
    if not torch.equal(is_token.to(mask.dtype), mask):  # The layers would multiply by it.
        raise Unsupported("the attention mask is not made of zeros and ones")
    return Positions(is_token, None, None)
