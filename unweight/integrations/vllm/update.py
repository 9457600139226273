"""Writes a rehearsed update to a running model. Every dense tensor keeps its address."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.reload.meta import materialize_meta_tensor

from unweight.integrations.vllm.methods import ExpertsMethod, MatrixMethod
from unweight.integrations.vllm.packing import pack_again
from unweight.integrations.vllm.rehearsal import Slot, slots_of
from unweight.torch.weight.parameter import packed_of

_HOOK = "process_weights_after_loading"
# Runs every module's hook. vLLM 0.32 lacks it, and runs only attention's and the whole model's.
_finalize = getattr(weight_utils, "finalize_model_weights", None)


def obstacle(model: nn.Module, dtype: torch.dtype) -> str | None:
    """What would make any update of a model that has just loaded fail, or leave it wrong."""
    for module in model.modules() if _finalize else [model]:
        is_known = type(module).__module__.startswith("vllm.model_executor.layers.")
        if hasattr(module, _HOOK) and not (is_known or is_deferred_attention_layer(module)):
            return f"{type(module).__name__}, which reworks its weights at start"
    if not _finalize and any(getattr(layer, "_fse_fuse_gate", False) for layer in model.modules()):
        return "fused shared experts, whose gates this vLLM joins only once"
    try:
        for slot in slots_of(model):
            is_copied = isinstance(slot.parameter, nn.Parameter) and not _is_processed(slot)
            if is_copied and (slot.live is None or slot.live.shape != slot.parameter.shape):
                return f"{type(slot.layer).__name__}, which reworks its {slot.name} at start"
        _derive(model, dtype)  # It follows each update, when it is too late to refuse.
    except Exception as error:
        return f"a model in this vLLM ({error!r}); use vLLM 0.36, or upgrade unweight"
    return None


def apply(
    model: nn.Module, slots: list[Slot], unchanged: Collection[int], dtype: torch.dtype
) -> None:
    """Load the slots, but for packed ones that hold tensors from `unchanged` addresses.

    Dense tensors are all written, since vLLM may have discarded them to sleep.
    """
    to_process = defaultdict(list)
    for slot in slots:
        method = getattr(slot.layer, "quant_method", None)
        if isinstance(method, MatrixMethod | ExpertsMethod) and slot.name in method.PARTS:
            if slot is slot.tied[0] and not _is_current(slot, unchanged):
                pack_again(slot.live, slot.parameter, slot.calls)
        elif _is_processed(slot):
            to_process[slot.layer].append(slot)
        else:
            for call in slot.calls:
                call(slot.live)
    for layer, own in to_process.items():
        _load_and_process(layer, own)
    _derive(model, dtype)


def _is_current(slot: Slot, unchanged: Collection[int]) -> bool:
    sources = (call.values.untyped_storage().data_ptr() for call in slot.calls)
    is_same = packed_of(slot.live) is not None and all(source in unchanged for source in sources)
    return is_same and slot.live.store.is_as_refilled()


def _is_processed(slot: Slot) -> bool:
    """Whether a method of vLLM's puts the tensor in its kernel's form."""
    method = getattr(slot.layer, "quant_method", None)
    is_vllms = method is not None and not isinstance(method, MatrixMethod | ExpertsMethod)
    return is_vllms and isinstance(slot.parameter, nn.Parameter)


def _derive(model: nn.Module, dtype: torch.dtype) -> None:
    """Have the layers that keep products of other weights compute them again."""
    if _finalize:
        _finalize(model)
        return
    for attention in filter(is_deferred_attention_layer, model.modules()):
        attention.process_weights_after_loading(dtype)


def _load_and_process(layer: Any, slots: list[Slot]) -> None:
    """Load a dense layer as at start-up, let vLLM put it in its kernel's form, and copy that in."""
    live = layer._parameters.copy()
    try:
        for slot in slots:
            with slot.live.device:
                loaded = layer._parameters[slot.name] = materialize_meta_tensor(slot.parameter)
            loaded.data.zero_()  # No checkpoint fills a layer's padding.
            for call in slot.calls:
                call(loaded)
        if isinstance(layer.quant_method, UnquantizedFusedMoEMethod) and loaded.is_cpu:
            layer.quant_method.moe_kernel = None  # Only a new one repacks a CPU's experts.
        layer.quant_method.process_weights_after_loading(layer)
        for slot in slots:
            slot.live.data.copy_(getattr(layer, slot.name))
    finally:
        layer._parameters.update(live)
