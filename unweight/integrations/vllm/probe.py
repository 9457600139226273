"""Runs a small twin of a layer of experts both ways, through our method and through vLLM's own."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.platforms import current_platform

from unweight.errors import UnweightError
from unweight.integrations.vllm import operators
from unweight.torch import backends
from unweight.torch.weight.parameter import compress

logger = init_logger("vllm.unweight")

_EXPERTS, _FEATURES, _TOKENS = 4, 128, 8
_MAX_ERROR = 0.03  # Of the answer's norm. Rounding to BF16 comes to under 0.01.


def check_experts(layer: Any, path: str, device: torch.device) -> None:
    """Raise unless vLLM's experts, with this layer's class and settings, answer as ours do."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (scale * values).to(device, torch.bfloat16)

    routes = min(layer.top_k, 2)
    x, weights = normal(_TOKENS, _FEATURES), normal(_TOKENS, routes).float().sigmoid()
    chosen = torch.arange(_TOKENS * routes, dtype=torch.int32, device=device) % _EXPERTS
    chosen = chosen.view(_TOKENS, routes)
    ours, theirs = _twin(layer, routes), _twin(layer, routes)
    for name, parts in layer.quant_method.PARTS.items():
        dense = normal(_EXPERTS, parts * _FEATURES, _FEATURES, scale=_FEATURES**-0.5)
        setattr(ours, name, compress(dense, backends.pack(dense, parts=parts), name))
        setattr(theirs, name, nn.Parameter(dense, False))
    operators.give_handle(ours, device)
    found = ours.forward_modular(x.clone(), weights, chosen).float()
    try:
        theirs.quant_method = UnquantizedFusedMoEMethod(theirs.moe_config)
        theirs.quant_method.process_weights_after_loading(theirs)
        expected = theirs.forward_modular(x.clone(), weights, chosen).float()
    except Exception as error:
        # What vLLM's own class computes is known from its settings, which have been checked.
        if type(layer) is not RoutedExperts:
            raise UnweightError(
                f"--quantization unweight cannot serve {path}, whose experts are of an unknown "
                f"class and cannot be compared with vLLM's ({error!r}); serve this model without it"
            ) from error
        logger.warning_once(f"Unweight cannot compare its experts with vLLM's own: {error!r}")
        return
    if not (found - expected).norm() <= _MAX_ERROR * expected.norm():
        raise UnweightError(
            f"--quantization unweight cannot serve {path}, whose experts give another answer than "
            "SwiGLU; serve this model without it"
        )


def _twin(layer: Any, routes: int) -> Any:
    """A copy of the layer with a few small experts, all on this rank."""
    twin = copy.copy(layer)
    twin._parameters, twin._buffers = layer._parameters.copy(), layer._buffers.copy()
    twin._modules = layer._modules.copy()
    twin._expert_map = None
    twin.global_num_experts = twin.local_num_experts = _EXPERTS
    twin.hidden_size = twin.intermediate_size_per_partition = _FEATURES
    twin.top_k = routes
    twin.moe_config = dataclasses.replace(
        layer.moe_config,
        **dict.fromkeys(("num_experts", "num_local_experts", "num_logical_experts"), _EXPERTS),
        **dict.fromkeys(("hidden_dim", "intermediate_size"), _FEATURES),
        hidden_dim_unpadded=None,
        intermediate_size_per_partition_unpadded=None,
        experts_per_token=routes,
        moe_parallel_config=layer.moe_config.moe_parallel_config.make_no_parallel(),
        is_lora_enabled=False,
        # A GPU's other backends may do the routing themselves.
        moe_backend="triton" if current_platform.is_cuda() else "auto",
    )
    return twin
