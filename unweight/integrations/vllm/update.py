"""Writes a rehearsed update to a running model. Every dense tensor keeps its address."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader.reload.meta import materialize_meta_tensor

from unweight.integrations.vllm.methods import ExpertsMethod, MatrixMethod
from unweight.integrations.vllm.packing import pack_again
from unweight.integrations.vllm.rehearsal import Slot


def apply(
    model: nn.Module, slots: list[Slot], unchanged: Collection[int], dtype: torch.dtype
) -> None:
    """Load the slots, but for packed ones whose tensors all lie at `unchanged` addresses.

    Dense tensors are all written, since vLLM may have discarded them to sleep.
    """
    to_process = defaultdict(list)
    for slot in slots:
        method = getattr(slot.layer, "quant_method", None)
        is_ours = isinstance(method, MatrixMethod | ExpertsMethod)
        if is_ours and slot.name in method.PARTS:  # type: ignore[union-attr]
            sources = (call.values.untyped_storage().data_ptr() for call in slot.calls)
            if slot is slot.tied[0] and not all(source in unchanged for source in sources):
                pack_again(slot.live, slot.parameter, slot.calls)
        elif method and not is_ours and isinstance(slot.parameter, nn.Parameter):
            to_process[slot.layer].append(slot)
        else:
            for call in slot.calls:
                call(slot.live)
    for layer, own in to_process.items():
        _load_and_process(layer, own)
    for attention in filter(is_deferred_attention_layer, model.modules()):
        attention.process_weights_after_loading(dtype)  # Some keep products of other weights.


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
