"""Decodes a block of tokens with no code of transformers: the embedding, the engine and the head.

A model's `forward` makes over a thousand Python calls around the engine's one. To skip them is
right only if they do nothing else, so that is shown for each block:

1. `forward` is rehearsed on all the block's positions, with stand-ins for the layers, the final
   norm and the head. That gives its masks and rotary tables, and leaves the cache as it was.
2. The block's first token goes through `forward` itself, and so through the guard.
3. The direct step must have the inputs and the logits of both, bit for bit.

Nothing is checked again within a block, so the caller must not change the model meanwhile.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unweight import _native
from unweight.integrations.transformers.decoder import kv_cache
from unweight.integrations.transformers.decoder.attachments import attachment
from unweight.integrations.transformers.decoder.engine_step import Arguments, EngineCall
from unweight.torch.engine.model import LayerState, Positions
from unweight.torch.engine.spec import Unsupported
from unweight.torch.guard.calls import call_obstacle
from unweight.torch.guard.plain import stand_in
from unweight.torch.layers.embedding import Embedding
from unweight.torch.weight import ops

BLOCK_TOKENS = 256

Function = Callable[[Tensor], Tensor]


class Rehearsal:
    """What a model's `forward` gives its layers for the positions from `start`.

    Raises `Unsupported` if it has a hook, or changes what the final norm or the head returns.
    """

    def __init__(self, model: Any, decoder: Any, start: int, inputs: dict[str, Any]) -> None:
        self.start, self.ids = start, inputs["input_ids"]
        self.embedding, self.head = model.get_input_embeddings(), model.get_output_embeddings()
        self.arguments: list[Arguments] = []
        paths = {}
        for path, module in _outside(model, type(model).__name__, decoder.layers):
            if reason := attachment(path, module):
                raise Unsupported(reason)
            paths[module] = path.split(".")[1:]
        if reason := call_obstacle(self.ids):
            raise Unsupported(reason)
        try:
            twin = model
            for module, replacement in (
                (decoder.layers, [self._layer] * len(decoder.layers)),
                (decoder.norm, self._norm),
                (self.head, self._head),
            ):
                twin = _replacing(twin, paths[module], replacement)
            logits = twin.forward(**inputs).logits
            is_plain = torch.equal(logits[:, -1], self._logits[:, -1])
        except Exception as error:  # If the stand-ins are not its cause, the real step raises it.
            raise Unsupported(f"forward does not run on stand-ins ({error})") from None
        if not is_plain:
            raise Unsupported("forward changes the logits")

    def _layer(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.hidden = hidden
        self.arguments.append(arguments)
        return hidden

    def _norm(self, hidden: Tensor) -> Tensor:
        self._output = _wide_range(hidden, hidden.shape[-1])
        return self._output.clone()

    def _head(self, output: Tensor) -> Tensor:
        if not torch.equal(output[:, -1], self._output[:, -1]):
            raise Unsupported("the head is not given the final norm's output")
        self._logits = _wide_range(output, self.head.out_features)
        return self._logits.clone()


class DirectSteps:
    """The rest of a rehearsed block, after its first step made `call` and gave `logits`.

    Raises `Unsupported` unless a direct step does just what `forward` would.
    """

    def __init__(self, rehearsal: Rehearsal, call: EngineCall, logits: Tensor, cache: Any) -> None:
        self._start, self._call, self._cache = rehearsal.start, call, cache
        self._is_recurrent = any(isinstance(state, tuple) for state in call.states)
        self._embed = _embedding_that_gives(rehearsal)
        self._head: Function = rehearsal.head.forward
        self._rotations = _rotations(rehearsal, call)
        if not torch.equal(call.hidden, rehearsal.hidden[:, :1]):
            raise Unsupported("a token's embedding depends on those beside it")
        for pair, real in zip(self._rotations, call.positions, strict=True):
            if real.mask is not None and not real.mask.all():
                raise Unsupported("the attention mask hides a cached token")
            for table, row in zip(pair, (real.cosines, real.sines), strict=True) if pair else ():
                if row is None or not torch.equal(table[:, :1], row):
                    raise Unsupported("the rotary embedding depends on the length")
        if not torch.equal(self._head(call.output)[:, -1].float(), logits):
            raise Unsupported("forward changes the logits")

    def step(self, token: int, position: int) -> Tensor:
        """The FP32 logits after `token`, which the cache takes in."""
        call, hidden = self._call, self._embed(torch.full((1, 1), token, device="cpu"))
        output = call.model.run(hidden, self._positions(position), call.which, call.states)
        if self._is_recurrent:
            kv_cache.count_tokens(self._cache, call.states, 1)
        return self._head(output)[0].float()

    def _positions(self, position: int) -> list[Positions]:
        row = position - self._start
        return [
            Positions(None, pair[0].narrow(1, row, 1), pair[1].narrow(1, row, 1))
            if pair
            else Positions(None, None, None)
            for pair in self._rotations
        ]


def _embedding_that_gives(rehearsal: Rehearsal) -> Function:
    """The cheapest function that turns the rehearsal's tokens into its first layer's input."""
    functions: list[Function] = [rehearsal.embedding.forward]
    if isinstance(rehearsal.embedding, Embedding) and (
        rows := rehearsal.embedding.runnable("weight")
    ):
        functions.insert(0, partial(ops.gather, rows))
    for embed in functions:
        if torch.equal(embed(rehearsal.ids), rehearsal.hidden):
            return embed
    raise Unsupported("forward changes the embeddings")


def _rotations(rehearsal: Rehearsal, call: EngineCall) -> list[tuple[Tensor, Tensor] | None]:
    """The block's cosines and sines for each of the call's positions. None for recurrent layers."""
    rotations: dict[int, Any] = {}
    masks = {}
    for given, index, state in zip(rehearsal.arguments, call.which, call.states, strict=True):
        mask = given.get("attention_mask")
        masks[id(mask), getattr(state, "window", None)] = mask, state
        pair = given.get("position_embeddings") if isinstance(state, _native.KvCache) else None
        if rotations.setdefault(index, pair) is not pair:
            raise Unsupported("layers that shared a rotary embedding no longer do")
        if pair and any(part.shape[:2] != rehearsal.ids.shape for part in pair):
            raise Unsupported("the rotary embedding does not have a row for each token")
    if not all(_is_causal(mask, state, rehearsal) for mask, state in masks.values()):
        raise Unsupported("the attention mask hides a cached token")
    return [rotations[index] for index in range(len(rotations))]


def _is_causal(mask: Any, state: LayerState, rehearsal: Rehearsal) -> bool:
    """Whether each token sees itself and all that its layer's cache will then hold."""
    if not isinstance(state, _native.KvCache):
        return mask is None
    tokens = rehearsal.ids.shape[1]
    window = state.window or rehearsal.start + tokens
    past = min(rehearsal.start, window - 1)
    causal = torch.ones((1, 1, tokens, past + tokens), dtype=torch.bool, device="cpu")
    return isinstance(mask, Tensor) and torch.equal(mask, causal.tril(past).triu(past - window + 1))


def _wide_range(like: Tensor, width: int) -> Tensor:
    """Rows of `width` values of both signs and many sizes, which any scale or cap would change."""
    values = torch.linspace(-12, 12, width, device="cpu").sinh().to(like.dtype)
    return values.expand(*like.shape[:-1], width)


def _outside(module: nn.Module, path: str, layers: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules under `module`, with their paths, but for those within `layers`."""
    yield path, module
    for name, child in module.named_children() if module is not layers else ():
        yield from _outside(child, f"{path}.{name}", layers)


def _replacing(module: nn.Module, path: list[str], replacement: Any) -> Any:
    """A stand-in for `module` that has `replacement` at `path`."""
    name, *rest = path
    child = _replacing(getattr(module, name), rest, replacement) if rest else replacement
    return stand_in(module, **{name: child})
