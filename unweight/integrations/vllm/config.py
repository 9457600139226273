"""`--quantization unweight`: the config that vLLM asks for each layer's method."""

import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader import BaseModelLoader

# Whether the model that is being built is to be packed, or None outside `create_model`.
# A speculative draft is small and borrows layers from its target, so it is built dense.
_is_packing: ContextVar[bool | None] = ContextVar("is_packing", default=None)


class UnweightConfig(QuantizationConfig):
    has_built_target = False  # Some drafts are then built without `create_model`.

    def __init__(self) -> None:
        super().__init__()
        _hook_model_creation()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker gets its config by pickle."""
        self.__dict__.update(state)
        _hook_model_creation()

    def get_name(self) -> str:
        return "unweight"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "UnweightConfig":
        return cls()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from unweight.integrations.vllm import methods, refusals

        refusals.check_load_format()  # Some loaders build their model without `create_model`.
        if (is_packed := _is_packing.get()) is None and not self.has_built_target:
            raise refusals.unknown_vllm("builds a model without `create_model`")
        self.has_built_target = self.has_built_target or bool(is_packed)
        return methods.method_for(layer, prefix, bool(is_packed))


@functools.cache
def _hook_model_creation() -> None:
    """Patches `create_model`, since vLLM shows a quantization its layers but never the model.

    Only the model can tell when loading has ended, and which weights never came.
    """
    create = BaseModelLoader.create_model

    @functools.wraps(create)
    def create_model(loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        from unweight.integrations.vllm import packing, refusals

        is_packed = model_config.quantization == "unweight" and model_config.runner_type != "draft"
        if is_packed:
            refusals.check_config(vllm_config)
        token = _is_packing.set(is_packed)
        try:
            model = create(loader, vllm_config, model_config, prefix)
        finally:
            _is_packing.reset(token)
        if is_packed:
            packing.pack_as_it_loads(model, vllm_config)
        return model

    BaseModelLoader.create_model = create_model
