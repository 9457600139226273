"""What `--quantization unweight` cannot serve. Each stops start-up with the cause and a cure."""

from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.platforms import current_platform

from unweight.errors import UnweightError
from unweight.files.names import is_bundle

# The loaders that hand a checkpoint's tensors to the model's own `load_weights`.
_LOAD_FORMATS = (
    "auto",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
    "unweight",
)
# The parts of vLLM's config that are off by default, and that leave the weights alone.
_KNOWN_FEATURES = (
    "diffusion_config",
    "ec_transfer_config",
    "engram_config",
    "kv_events_config",
    "kv_transfer_config",
    "lora_config",
    "model_config",
    "quant_config",
    "reasoning_config",
    "speculative_config",
    "watermark_config",
    "weight_transfer_config",
)
# The optional settings of experts that do not change what an expert computes.
_KNOWN_EXPERT_SETTINGS = (
    "defer_moe_finalize_max_num_tokens",
    "elastic_ep_max_dp_size",
    "has_hash_routing",
    "hidden_dim_unpadded",
    "intermediate_size_per_partition",
    "intermediate_size_per_partition_unpadded",
    "is_lora_enabled",
    "max_capture_size",
    "max_num_tokens",
    "moe_backend",
    "router_logits_dtype",
    "shared_expert_prefix",
    "skip_final_all_reduce",
)


def _refusal(feature: str, cure: str = "leave one of them out") -> UnweightError:
    return UnweightError(f"--quantization unweight cannot serve {feature}; {cure}")


def unknown_vllm(how: str) -> UnweightError:
    """The error for a vLLM that goes round our hooks, so that nothing would be packed."""
    return _refusal(f"a vLLM that {how}", "use vLLM 0.36, or upgrade unweight")


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def check_load_format() -> None:
    if (name := get_current_vllm_config().load_config.load_format) not in _LOAD_FORMATS:
        raise _refusal(f"--load-format {name}", "load a checkpoint or a bundle")


def check_config(config: Any) -> None:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise _refusal(current_platform.device_name, "it runs on NVIDIA GPUs and on CPUs")
    features = {
        "--enable-eplb": config.parallel_config.enable_eplb,
        "--quantization-config": config.model_config.quantization_config,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,  # Our kernels depend on the batch.
    }
    for field in fields(config):
        if field.default is None and field.name not in _KNOWN_FEATURES:
            features[_flag(field.name)] = getattr(config, field.name) is not None
    offloads: list[Any] = list(filter(is_dataclass, vars(config.offload_config).values()))
    for offload in offloads:
        for name, default in vars(type(offload)()).items():
            features[_flag(name)] = getattr(offload, name) != default
    for feature, is_used in features.items():
        if is_used:
            raise _refusal(feature)
    if config.weight_transfer_config:
        _check_weight_transfer(config)
    model = config.model_config.model
    if config.load_config.load_format != "unweight" and is_bundle(Path(model)):
        raise UnweightError(f"{model}: is a bundle; pass --load-format unweight")


def _check_weight_transfer(config: Any) -> None:
    if (backend := config.weight_transfer_config.backend) != "unweight":
        raise _refusal(f"the weight-transfer backend {backend}", "use the backend unweight")
    # A layer that is packed again may outgrow its room, and so move.
    compilation = config.compilation_config
    has_graphs = (
        compilation.cudagraph_mode != CUDAGraphMode.NONE or compilation.cudagraph_mm_encoder
    )
    if has_graphs and current_platform.is_cuda():
        raise _refusal(
            "weight updates under CUDA graphs", "pass --enforce-eager, or leave out --quantization"
        )


def check_experts(layer: Any, prefix: str) -> None:
    from vllm.lora.utils import is_in_target_modules

    moe, lora = layer.moe_config, get_current_vllm_config().lora_config
    kinds = {f"the activation {moe.activation.value}": moe.activation.value != "silu"}
    for field in fields(moe):
        if field.default is not MISSING and field.name not in _KNOWN_EXPERT_SETTINGS:
            for owner in (moe, layer):  # vLLM keeps some settings in both.
                value = getattr(owner, field.name, field.default)
                kinds[f"{field.name}={value}"] = value not in (field.default, None)
    for kind, is_so in kinds.items():
        if is_so:
            raise _refusal(f"{prefix}, whose experts have {kind}", "serve this model without it")
    parallel = moe.moe_parallel_config
    if parallel.use_all2all_kernels and parallel.all2all_backend != "allgather_reducescatter":
        raise _refusal(
            f"--all2all-backend {parallel.all2all_backend}", "use allgather_reducescatter"
        )
    merged = layer.quant_config.packed_modules_mapping
    if lora and is_in_target_modules(prefix, lora.target_modules, merged):
        raise _refusal("LoRA on experts", "name the other layers with --lora-target-modules")
