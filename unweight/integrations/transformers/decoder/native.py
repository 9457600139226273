"""Runs the layers of a transformers decoder on the native engine, when it knows all that they do.

The decoder's own `forward` still makes the embeddings, the masks, the rotary embedding and the
output. It is given stand-ins for its layers, which note their arguments. The last runs them all,
and the final norm.
"""

import contextlib
import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from unweight import _native
from unweight.integrations.transformers.decoder import graphs, kv_cache
from unweight.integrations.transformers.decoder.attachments import CAPTURED_OUTPUTS, attachment
from unweight.integrations.transformers.families import (
    is_known_decoder,
    read_final_norm,
    read_layers,
)
from unweight.torch.engine.model import NativeModel, Positions
from unweight.torch.engine.spec import Attention, RmsNorm, Unsupported
from unweight.torch.engine.tensors import check_tensor
from unweight.torch.explain import clear_record, record
from unweight.torch.guard.calls import call_obstacle
from unweight.torch.guard.patches import is_stock_method, patch_obstacle
from unweight.torch.guard.plain import plain_class, stand_in
from unweight.torch.guard.snapshot import Recognised, Snapshot, forget
from unweight.torch.internals import is_recorded
from unweight.torch.layers.class_swap import Swapped
from unweight.torch.layers.experts import Experts
from unweight.torch.layers.linear import Linear

# The arguments of a layer that the engine uses, or that make no difference under sdpa.
_KNOWN_ARGUMENTS = frozenset(
    ("attention_mask", "position_embeddings", "cache", "past_key_values", *CAPTURED_OUTPUTS)
) | {"position_ids", "cache_position", "use_cache", "token_type_ids", "num_items_in_batch"}
_MASK_TYPES = (torch.bool, torch.int64, torch.int32)


def _is_compressed(module: nn.Module) -> bool:
    return isinstance(module, Experts) or (isinstance(module, Linear) and module.packed is not None)


# For a list of layers, the path of a module under it that was last seen with an attachment.
_suspects: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def _final_norm(norm: nn.Module | None = None) -> RmsNorm | None:
    """None leaves it to torch, which costs only its own time."""
    if norm is None or attachment("norm", norm) or patch_obstacle([type(norm)]):
        return None
    try:
        return read_final_norm(norm)
    except Unsupported:
        return None


def _recognise(layers: nn.ModuleList, snapshot: Snapshot) -> NativeModel | str:
    """A native model of `layers`, or the reason that there can be none."""
    for path, module in layers.named_modules():
        if module is not layers and (reason := attachment(f"layers.{path}", module)):
            _suspects[layers] = path
            return reason
    if not any(map(_is_compressed, layers.modules())):
        return "no layer is compressed"
    if reason := patch_obstacle(
        dict.fromkeys(map(plain_class, layers.modules())), snapshot.settings
    ):
        return reason
    try:
        return NativeModel(read_layers(layers), _final_norm(*snapshot.others))
    except Unsupported as unsupported:
        return str(unsupported)


_recognised = Recognised(_recognise)


def _model_of(layers: nn.ModuleList, norm: nn.Module) -> NativeModel | str:
    # Hooks often change their modules on each call, and each change would cost a new snapshot.
    if (path := _suspects.pop(layers, None)) is not None:
        with contextlib.suppress(AttributeError):  # The module has gone.
            if reason := attachment(f"layers.{path}", layers.get_submodule(path)):
                _suspects[layers] = path
                return reason
    # Code that wants the last hidden state often hooks the norm.
    is_hooked = norm._forward_hooks or norm._forward_pre_hooks
    return _recognised(layers) if is_hooked else _recognised(layers, norm)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _record_tracing(decoder: nn.Module) -> None:
    """A compiler calls this as it traces, and leaves it out of the graph."""
    record(decoder, "layers", "the call is being compiled or traced")


class NativeDecoder(Swapped):
    """The module of a known family that holds the layers, such as a `LlamaModel`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_recorded():
            _record_tracing(self)
            return super().forward(*args, **kwargs)
        if graphs.is_on_gpu(self):
            return graphs.run_decoder(self, super().forward, args, kwargs)
        if reason := self._obstacle(kwargs):
            record(self, "layers", reason)
            return super().forward(*args, **kwargs)
        call = _Call(self)
        decoder = stand_in(self, layers=[call.layer] * call.count, norm=call.norm)
        return type(decoder).forward(decoder, *args, **kwargs)

    def _obstacle(self, kwargs: dict[str, Any]) -> str | None:
        """Why `forward` cannot even be given stand-ins."""
        config: Any = self.config
        for name in CAPTURED_OUTPUTS:
            if kwargs.get(name, getattr(config, name, None)):
                return f"{name} is set"
        if not is_stock_method(plain_class(self), "forward"):
            return f"{type(self).__name__}.forward is patched"
        layers = self._modules.get("layers")
        if type(layers) is not nn.ModuleList or not 0 < len(layers) <= config.num_hidden_layers:
            return "the list of layers is not the config's"
        if self._modules.get("norm") is None or "norm" in vars(self):
            return "the final norm is not a module"
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        forget(self)  # The engine would keep the weights that are being replaced.
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]


class _Call:
    """One forward pass of a decoder."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder
        self._layers: nn.ModuleList = decoder._modules["layers"]
        self._norm: nn.Module = decoder._modules["norm"]
        self._is_normed = False
        self.count = len(self._layers)
        self._arguments: list[dict[str, Any]] = []

    def layer(self, hidden: Tensor, **arguments: Any) -> Tensor:
        """Stands in for each layer in turn."""
        self._arguments.append(arguments)
        if len(self._arguments) < self.count:
            return hidden
        try:
            output = self._run_natively(hidden)
        except Unsupported as unsupported:
            record(self._decoder, "layers", str(unsupported))
        else:
            record(self._decoder, "native")
            return output
        for layer, arguments in zip(self._layers, self._arguments, strict=True):
            hidden = layer(hidden, **arguments)
        return hidden

    def norm(self, hidden: Tensor) -> Any:
        """Stands in for the final norm."""
        return hidden if self._is_normed else self._norm(hidden)

    def _model(self, hidden: Tensor) -> NativeModel:
        if reason := call_obstacle(hidden):
            raise Unsupported(reason)
        if torch.is_grad_enabled() and any(
            p.requires_grad for p in chain(self._norm.parameters(), self._layers.parameters())
        ):
            raise Unsupported("autograd is recording")
        check_tensor(hidden, "the hidden state", (torch.bfloat16,))
        model = _model_of(self._layers, self._norm)
        if isinstance(model, str):
            raise Unsupported(model)
        model.check(hidden)
        return model

    def _run_natively(self, hidden: Tensor) -> Tensor:
        model = self._model(hidden)
        first = self._arguments[0]  # Only the mask and the rotary embedding differ by layer.
        for name in first.keys() - _KNOWN_ARGUMENTS:
            if first[name] is not None and (name != "is_causal" or first[name] is not True):
                raise Unsupported(f"the layers are given {name}")
        positions, which = self._positions(model)
        batch, tokens, _ = hidden.shape
        cache = first.get("cache", first.get("past_key_values"))
        states = kv_cache.states_of(cache, model.mixers, batch)
        for state, index in zip(states, which, strict=True) if tokens > 1 else ():
            if isinstance(state, _native.KvCache) and state.end and positions[index].mask is None:
                # sdpa would put the new tokens at the start of the cached ones.
                raise Unsupported("tokens follow cached ones with no mask")
        output = model.run(hidden, positions, which, states)
        self._is_normed = model.has_final_norm
        if cache is not None:
            kv_cache.count_tokens(cache, states, tokens)
        return output

    def _positions(self, model: NativeModel) -> tuple[list[Positions], list[int]]:
        """The distinct positions that the layers were given, and each layer's index among them."""
        indices: dict[tuple[int, int, type], int] = {}
        positions: list[Positions] = []
        which = []
        for mixer, arguments in zip(model.mixers, self._arguments, strict=True):
            mask, rotation = arguments["attention_mask"], arguments["position_embeddings"]
            index = indices.setdefault((id(mask), id(rotation), type(mixer)), len(indices))
            if index == len(positions):
                is_attention = isinstance(mixer, Attention)
                positions.append(_for_attention(mask, rotation) if is_attention else _padding(mask))
            which.append(index)
        return positions, which


def _for_attention(mask: Any, rotation: Any) -> Positions:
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


def attach(model: nn.Module) -> None:
    """Give the engine to just those decoders of a known family that have a compressed layer."""
    clear_record(model)
    for module in model.modules():
        if isinstance(module, NativeDecoder):
            forget(module)
            module.swap_out()
        layers = module._modules.get("layers")
        if is_known_decoder(module) and layers and any(map(_is_compressed, layers.modules())):
            NativeDecoder.swap_in(module)
