"""vLLM's "quantization methods" for packed layers: they make the weights, and run the layers.

The weights start on the meta device, and `packing` turns each into a compressed parameter.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    LinearMethodBase,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter
from vllm.model_executor.utils import set_weight_attrs

from unweight.integrations.vllm import refusals

MIN_FEATURES = 64  # Of a linear's input and output. Padding would make a thinner one larger.
# These leave the product to the layer's method. Any other `forward`, such as a router's, may hand
# the weight to a kernel of its own, which would have to decode it in each step.
_KNOWN_FORWARDS = (
    ColumnParallelLinear.forward,
    ReplicatedLinear.forward,
    RowParallelLinear.forward,
)


def method_for(layer: Any, prefix: str, is_packed: bool) -> Any:
    """The method of a layer that is being built. None leaves the choice to vLLM."""
    if isinstance(layer, LinearBase):
        is_known = (
            type(layer).forward in _KNOWN_FORWARDS
            and layer.params_dtype is torch.bfloat16
            and min(layer.input_size, layer.output_size) >= MIN_FEATURES
        )
        return MatrixMethod() if is_packed and is_known else UnquantizedLinearMethod()
    if isinstance(layer, RoutedExperts) and is_packed:
        refusals.check_experts(layer, prefix)
        return ExpertsMethod(layer.moe_config)
    return None


def _meta(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def _check_packed(layer: nn.Module) -> None:
    if not hasattr(layer, "unweight_handle"):
        raise refusals.unknown_vllm("loads a model without its `load_weights`")


@register_weight_loader_v2_supported_method
class MatrixMethod(LinearMethodBase):
    """For a linear, an embedding or a head."""

    PARTS: ClassVar = {"weight": 1}

    def __init__(self, shape: Sequence[int] = ()) -> None:
        self.shape = tuple(shape)  # To read it from the weight would put that in the graph.

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.shape = sum(output_partition_sizes), input_size_per_partition
        layer.weight = ModelWeightParameter(
            data=_meta(*self.shape),
            input_dim=1,
            output_dim=0,
            weight_loader=attributes.pop("weight_loader"),
        )
        set_weight_attrs(layer.weight, attributes)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        _check_packed(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = torch.ops.vllm.unweight_linear(x, layer.unweight_handle, bias, self.shape[0])
        return out

    def embedding(self, layer: Any, indices: Tensor) -> Tensor:
        handle, columns = layer.unweight_handle, self.shape[1]
        out: Tensor = torch.ops.vllm.unweight_embedding(indices, handle, columns)
        return out


class ExpertsMethod(FusedMoEMethodBase):
    """For SwiGLU experts. vLLM routes, moves tokens between ranks and runs the shared experts."""

    PARTS: ClassVar = {"w13_weight": 2, "w2_weight": 1}

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        layer.w13_weight = nn.Parameter(_meta(num_experts, 2 * inner, hidden_size), False)
        layer.w2_weight = nn.Parameter(_meta(num_experts, hidden_size, inner), False)
        set_weight_attrs(layer.w13_weight, attributes)
        set_weight_attrs(layer.w2_weight, attributes)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        _check_packed(layer)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> Any:
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        if layer.expert_map is not None:  # A padding token's routes are -1 already.
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        handle = layer.unweight_handle
        out: Tensor = torch.ops.vllm.unweight_experts(x, handle, topk_ids, topk_weights)
        return out
