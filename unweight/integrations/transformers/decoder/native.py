"""Runs the layers of a transformers decoder on the native engine, when it knows all that they do.

The decoder's own `forward` still makes the embeddings, the masks, the rotary embedding and the
output. It is given stand-ins for its layers, which note their arguments, and one for its final
norm, which runs them all.
"""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from unweight.integrations.transformers.decoder import engine_probe, graphs
from unweight.integrations.transformers.decoder.attachments import CAPTURED_OUTPUTS, attachment
from unweight.integrations.transformers.decoder.engine_step import (
    Arguments,
    check_arguments,
    run_layers,
)
from unweight.integrations.transformers.families import (
    is_known_decoder,
    read_final_norm,
    read_layers,
)
from unweight.torch.engine.model import NativeModel
from unweight.torch.engine.spec import LayerSpec, RmsNorm, Unsupported
from unweight.torch.engine.tensors import check_tensor
from unweight.torch.explain import clear_record, record
from unweight.torch.guard.calls import call_obstacle
from unweight.torch.guard.patches import is_stock_method, patch_obstacle
from unweight.torch.guard.plain import plain_class, stand_in
from unweight.torch.guard.probe import warn_once
from unweight.torch.guard.snapshot import Recognised, Snapshot, forget
from unweight.torch.internals import is_recorded
from unweight.torch.layers.class_swap import Swapped
from unweight.torch.layers.experts import Experts
from unweight.torch.layers.linear import Linear


def _is_compressed(module: nn.Module) -> bool:
    return isinstance(module, Experts) or (isinstance(module, Linear) and module.packed is not None)


# For a list of layers, the path of a module under it that was last seen with an attachment.
_suspects: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def _final_norm(module: nn.Module | None = None) -> RmsNorm | None:
    """The final norm as the engine runs it, or None if torch must run it."""
    if module is None or attachment("norm", module) or patch_obstacle([type(module)]):
        return None
    try:
        norm = read_final_norm(module)
    except Unsupported:
        return None
    return norm if engine_probe.norm_agrees(module, norm) else None


class _Engine:
    """The native model of some unchanged layers. It is probed before its first run."""

    def __init__(self, specs: list[LayerSpec], final_norm: RmsNorm | None) -> None:
        self.model = NativeModel(specs, final_norm)
        self.fault: str | None = None
        self._specs = specs
        self._is_probed = False

    def probe_once(self, decoder: Any, arguments: list[Arguments]) -> None:
        """Raise `Unsupported` unless it agrees with the decoder's own layers."""
        if not self._is_probed:
            self.fault = engine_probe.disagreement(
                decoder.layers, self._specs, decoder.config, arguments
            )
            self._is_probed = True
            if self.fault:
                warn_once(f"{type(decoder).__name__}: runs its own layers, as {self.fault}")
        if self.fault:
            raise Unsupported(self.fault)


def _recognise(layers: nn.ModuleList, snapshot: Snapshot) -> _Engine | str:
    """An engine for `layers`, or the reason that there can be none."""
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
        return _Engine(read_layers(layers), _final_norm(*snapshot.others))
    except Unsupported as unsupported:
        return str(unsupported)


_recognised = Recognised(_recognise)


def _engine_of(layers: nn.ModuleList, norm: nn.Module) -> _Engine | str:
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
        if not (reason := self._obstacle(kwargs)):
            call = _Call(self)
            decoder = stand_in(self, layers=call.layers(), norm=call.norm)
            try:
                output = type(decoder).forward(decoder, *args, **kwargs)
                if call.has_begun:
                    return output
            except (TypeError, AttributeError, Unsupported):
                # A misused stand-in raises these. With another cause, they are raised again below.
                if call.has_begun:
                    raise
            reason = f"{type(self).__name__}.forward does more than call each layer in turn"
        output = super().forward(*args, **kwargs)
        record(self, "layers", reason)
        return output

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
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        forget(self)  # The engine would keep the weights that were replaced.
        return self


# It stands for a layer's output until the engine runs, so a decoder that uses that output raises.
_DEFERRED = object()


class _Call:
    """One forward pass of a decoder.

    The first layer decides whether the engine can run. If it cannot, each stand-in calls its layer.
    """

    def __init__(self, decoder: Any) -> None:
        self.has_begun = False  # Until then no layer has run, and the pass can be made afresh.
        self._decoder = decoder
        self._layers: nn.ModuleList = decoder._modules["layers"]
        self._norm: nn.Module = decoder._modules["norm"]
        self._deferred: tuple[_Engine, Tensor] | None = None  # With the first layer's input.
        self._arguments: list[Arguments] = []

    def layers(self) -> list[Callable[..., Any]]:
        return [partial(self._layer, index) for index in range(len(self._layers))]

    def _layer(self, index: int, hidden: Any, /, *args: Any, **arguments: Any) -> Any:
        if self._deferred is None:
            if self.has_begun or not self._defer(hidden, args):
                return self._layers[index](hidden, *args, **arguments)
        elif hidden is not _DEFERRED or args:
            raise Unsupported("a layer is not given the output of the one before")
        if index != len(self._arguments):
            raise Unsupported("the layers are not called in turn")
        self._arguments.append(arguments)
        return _DEFERRED

    def _defer(self, hidden: Tensor, args: tuple[Any, ...]) -> bool:
        """Whether the layers are left to the engine."""
        self.has_begun = True  # An error in here is not the stand-ins' doing.
        try:
            if args:
                raise Unsupported("the layers are given arguments by position")
            self._deferred = self._engine(hidden), hidden
        except Unsupported as unsupported:
            record(self._decoder, "layers", str(unsupported))
            return False
        self.has_begun = False
        return True

    def _engine(self, hidden: Tensor) -> _Engine:
        if reason := call_obstacle(hidden):
            raise Unsupported(reason)
        if torch.is_grad_enabled() and any(
            p.requires_grad for p in chain(self._norm.parameters(), self._layers.parameters())
        ):
            raise Unsupported("autograd is recording")
        check_tensor(hidden, "the hidden state", (torch.bfloat16,))
        engine = _engine_of(self._layers, self._norm)
        if isinstance(engine, str):
            raise Unsupported(engine)
        engine.model.check(hidden)
        return engine

    def norm(self, hidden: Any) -> Any:
        """Stands in for the final norm."""
        if self._deferred is None:
            return self._norm(hidden)
        if hidden is not _DEFERRED or len(self._arguments) != len(self._layers):
            raise Unsupported("the final norm is not given the output of the last layer")
        (engine, hidden), self._deferred, self.has_begun = self._deferred, None, True
        try:
            output = self._run_natively(engine, hidden)
        except Unsupported as unsupported:
            record(self._decoder, "layers", str(unsupported))
        else:
            record(self._decoder, "native")
            return output if engine.model.has_final_norm else self._norm(output)
        for layer, arguments in zip(self._layers, self._arguments, strict=True):
            hidden = layer(hidden, **arguments)
        return self._norm(hidden)

    def _run_natively(self, engine: _Engine, hidden: Tensor) -> Tensor:
        check_arguments(self._arguments)
        engine.probe_once(self._decoder, self._arguments)
        return run_layers(engine.model, hidden, self._arguments, self._decoder)


def attach(model: nn.Module) -> None:
    """Give the engine to just those decoders of a known family that have a compressed layer."""
    clear_record(model)
    for module in model.modules():
        if isinstance(module, NativeDecoder):
            forget(module)
            module.swap_out()
        layers = module._modules.get("layers")
        if is_known_decoder(module) and layers:
            if any(map(_is_compressed, layers.modules())):
                clear_record(NativeDecoder.swap_in(module))
            else:
                record(module, "layers", "no layer is compressed")
