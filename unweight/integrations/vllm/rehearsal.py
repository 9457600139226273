"""Tries an update on twins of the model's tensors that have no memory, before anything is written.

The model's own `load_weights` runs, so names and shapes are checked as they are at start-up. What
it would write is recorded, to be done for real once all of it has passed.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS, to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

from unweight.errors import UnweightError
from unweight.integrations.vllm.ledger import Account, Call, Ledger, Weights
from unweight.torch.internals import TorchDispatchMode


class Slot(Account):
    """One parameter or buffer of a layer, and the calls that would load it.

    Its `parameter` is a twin in the checkpoint's form, which vLLM may since have repacked.
    """

    def __init__(self, layer: nn.Module, name: str, twin: Tensor) -> None:
        super().__init__(twin)
        self.layer, self.name = layer, name
        self.live: Any = getattr(layer, name, None)
        self.calls: list[Call] = []
        self.tied = [self]  # All that hold the same tensor.
        self.is_loading = False

    def enter(self, call: Call) -> Any:
        before, self.is_loading = self.written, True
        result = super().enter(call)
        self.is_loading = False
        # vLLM takes each rank's share from the start of a tensor, and ignores any excess.
        if 0 < (self.written - before) * self._shards(call) < call.values.numel():
            raise ValueError("it is too large")
        if result is not False:  # That is the answer for another rank's expert.
            self.calls.append(call)
        return result

    def _shards(self, call: Call) -> int:
        """How many ranks' shares make up the tensor of a call, or 0 if that is not known."""
        layer: Any = self.layer
        if isinstance(layer, RoutedExperts):
            return int(layer.moe_config.tp_size)
        is_key_or_value = bool(call.args) and call.args[0] in ("k", "v")
        copies = getattr(layer, "num_kv_head_replicas", 1) if is_key_or_value else 1
        return int(layer.tp_size // copies) if isinstance(layer, LinearBase) else 0

    def is_missing(self, layer: nn.Module, is_claimed: bool) -> bool:
        is_filled_elsewhere = not self.calls and any(slot.calls for slot in self.tied)
        return not is_filled_elsewhere and super().is_missing(layer, is_claimed)


def rehearse(model: nn.Module, weights: Weights, source: str) -> list[Slot]:
    """The slots that `weights` fill. Raises, with the model as it was, unless they fit it."""
    slots = list(slots_of(model))
    holders: defaultdict[int, list[Slot]] = defaultdict(list)
    for slot in slots:
        if slot.live is not None:
            slot.tied = holders[id(slot.live)]
            slot.tied.append(slot)
    by_twin = {id(slot.parameter): slot for slot in slots}
    with _twins_in_place(model, slots, source):
        ledger = Ledger(model, source, lambda twin: by_twin[id(twin)], "send it as {wanted}")
        try:
            with _DirectWrites(slots):
                # A packed model's own attribute refuses any load.
                ledger.load(type(model).load_weights.__get__(model), weights)  # type: ignore[attr-defined]
        except UnweightError:
            raise
        except Exception as error:  # Loaders refuse with any type, down to bare asserts.
            cause = str(error).partition(". ")[0].partition("\n")[0] or "its shape is wrong"
            raise UnweightError(
                f"{source}: {ledger.current} does not fit this model: {cause}"
            ) from error
    for tied in holders.values():
        _share_calls(tied, source)
    return [slot for slot in slots if slot.calls]


def slots_of(model: nn.Module) -> Iterator[Slot]:
    """A slot for each tensor. vLLM notes their forms as it builds a model, but for a few."""
    for layer in model.modules():
        parameters, buffers = get_layerwise_info(layer).restore_metadata
        kept = layer._parameters | layer._buffers
        forms = {name: kept[name] for name in SKIP_TENSORS if kept.get(name) is not None}
        for name, form in (forms | parameters | buffers).items():
            yield Slot(layer, name, restore_layer_refs(to_meta_tensor(form), layer))


@contextmanager
def _twins_in_place(model: nn.Module, slots: list[Slot], source: str) -> Iterator[None]:
    """Afterwards each layer has its own tensors and attributes back, whatever was done to it."""
    before = {layer: vars(layer).copy() for layer in model.modules()}
    try:
        for layer in before:
            layer._parameters = {name: None for name, p in layer._parameters.items() if p is None}
            layer._buffers = {}
        for slot in slots:
            is_parameter = isinstance(slot.parameter, nn.Parameter)
            table: Any = slot.layer._parameters if is_parameter else slot.layer._buffers
            table[slot.name] = slot.parameter
        during = {layer: _tensor_ids(layer) for layer in before}
        yield
        for path, layer in model.named_modules():
            if _tensor_ids(layer) != during.get(layer):
                raise UnweightError(
                    f"{source}: cannot be applied, as {path or 'the model'} makes tensors of its "
                    "own while it loads; restart vLLM on these weights"
                )
    finally:
        for layer, attributes in before.items():
            vars(layer).clear()
            vars(layer).update(attributes)


def _tensor_ids(layer: nn.Module) -> dict[str, int]:
    held = vars(layer) | layer._parameters | layer._buffers
    return {name: id(value) for name, value in held.items() if isinstance(value, Tensor)}


class _DirectWrites(TorchDispatchMode):
    """Records the copies that a model makes to its tensors without their weight loaders."""

    def __init__(self, slots: list[Slot]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._slots = {slot.parameter.untyped_storage(): slot for slot in slots}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_in_place = func.overloadpacket.__name__.endswith("_") and isinstance(args[0], Tensor)
        slot = self._slots.get(args[0].untyped_storage()) if is_in_place else None
        if slot and not slot.is_loading:
            if func is not torch.ops.aten.copy_.default or args[1].is_meta:
                raise ValueError("the model changes its weights in a way that cannot be replayed")
            part = args[0].shape, args[0].stride(), args[0].storage_offset()
            slot.enter(Call(_copy_to_part, args[1], (part,), {}))
        return func(*args, **(kwargs or {}))


def _copy_to_part(destination: Tensor, values: Tensor, part: tuple[Any, Any, int]) -> None:
    shape, strides, offset = part
    destination.data.as_strided(shape, strides, destination.storage_offset() + offset).copy_(values)


def _share_calls(tied: list[Slot], source: str) -> None:
    """Give each holder of one tensor the same calls. Tensors that are equal share their memory."""
    loaded = [slot for slot in tied if slot.calls]
    if len({tuple(call.values.data_ptr() for call in slot.calls) for slot in loaded}) > 1:
        raise UnweightError(
            f"{source}: holds two tensors that differ, such as a head and an embedding, and that "
            "are tied in this engine; restart vLLM on these weights"
        )
    for slot in tied if loaded else ():
        slot.calls = loaded[0].calls
