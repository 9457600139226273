"""The families of transformers' models that the native engine runs.

A family is one adapter, which reads a decoder layer as a `LayerSpec`, and one row of `FAMILIES`.
`blocks.py` reads the usual modules. Read every attribute through `Part`, which refuses what it does
not know, and add a tiny config to `SETTINGS` in tests/engine_models.py.

A new kind of block needs a class in unweight/torch/engine/spec.py, its reader in
csrc/python/model_spec.cpp, and in csrc/cpu/engine/ its shape check in layers.cpp and its arithmetic
in forward.cpp.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from unweight.integrations.transformers.families import blocks
from unweight.integrations.transformers.families.part import Part
from unweight.torch.engine.spec import (
    Attention,
    DeltaNet,
    LayerSpec,
    MixtureOfExperts,
    Mlp,
    RmsNorm,
    SharedExpert,
)
from unweight.torch.guard.plain import plain_class


def _pre_norm(
    layer: Part, mixer: Attention | DeltaNet, mlp: Mlp | MixtureOfExperts, offset: float = 0.0
) -> LayerSpec:
    return LayerSpec(
        mixer,
        mlp,
        before_mixer=blocks.norm(layer["input_layernorm"], offset),
        before_mlp=blocks.norm(layer["post_attention_layernorm"], offset),
    )


def _llama(layer: Part) -> LayerSpec:
    return _pre_norm(layer, blocks.attention(layer["self_attn"]), blocks.mlp(layer["mlp"]))


def _qwen3(layer: Part) -> LayerSpec:
    return _pre_norm(layer, blocks.normed_attention(layer["self_attn"]), blocks.mlp(layer["mlp"]))


def _qwen3_moe(layer: Part) -> LayerSpec:
    block = layer["mlp"]
    if block.is_a("MLP"):
        return _qwen3(layer)
    experts = blocks.mixture(block, normalizes=block["gate"].flag("norm_topk_prob"))
    return _pre_norm(layer, blocks.normed_attention(layer["self_attn"]), experts)


def _mixtral(layer: Part) -> LayerSpec:
    return _pre_norm(layer, blocks.attention(layer["self_attn"]), blocks.mixture(layer["mlp"]))


def _granite(layer: Part) -> LayerSpec:
    return replace(_llama(layer), residual_scale=layer.number("residual_multiplier"))


def _granite_moe(layer: Part) -> LayerSpec:
    experts = blocks.mixture(layer["block_sparse_moe"], kind="MoE", router="router")
    spec = _pre_norm(layer, blocks.attention(layer["self_attn"]), experts)
    return replace(spec, residual_scale=layer.number("residual_multiplier"))


def _smollm3(layer: Part) -> LayerSpec:
    attention = layer["self_attn"]
    mixer = replace(blocks.attention(attention), is_rotary=attention.flag("use_rope"))
    return _pre_norm(layer, mixer, blocks.mlp(layer["mlp"]))


def _phi3(layer: Part) -> LayerSpec:
    for name in ("resid_attn_dropout", "resid_mlp_dropout"):
        blocks.expect_no_dropout(layer[name])
    mlp = blocks.mlp(layer["mlp"], gate_up=("gate_up_proj",), act="activation_fn")
    return _pre_norm(layer, blocks.fused_attention(layer["self_attn"]), mlp)


def _olmo2(layer: Part) -> LayerSpec:
    return LayerSpec(
        blocks.normed_attention(layer["self_attn"], is_per_head=False),
        blocks.mlp(layer["mlp"]),
        after_mixer=blocks.norm(layer["post_attention_layernorm"]),
        after_mlp=blocks.norm(layer["post_feedforward_layernorm"]),
    )


def _gemma3(layer: Part) -> LayerSpec:
    return LayerSpec(
        blocks.normed_attention(layer["self_attn"], offset=1.0),
        blocks.mlp(layer["mlp"]),
        before_mixer=blocks.norm(layer["input_layernorm"], 1.0),
        after_mixer=blocks.norm(layer["post_attention_layernorm"], 1.0),
        before_mlp=blocks.norm(layer["pre_feedforward_layernorm"], 1.0),
        after_mlp=blocks.norm(layer["post_feedforward_layernorm"], 1.0),
    )


def _qwen3_5_mixer(layer: Part) -> Attention | DeltaNet:
    if layer.setting("block_type") == "linear_attention":
        return blocks.delta_net(layer["linear_attn"])
    layer.expect_setting("block_type", "full_attention")
    return blocks.normed_attention(layer["self_attn"], offset=1.0, is_gated=True)


def _qwen3_5(layer: Part) -> LayerSpec:
    return _pre_norm(layer, _qwen3_5_mixer(layer), blocks.mlp(layer["mlp"]), 1.0)


def _qwen3_5_moe(layer: Part) -> LayerSpec:
    block = layer["mlp"]
    shared = SharedExpert(
        blocks.mlp(block["shared_expert"]), blocks.linear(block["shared_expert_gate"])
    )
    experts = replace(blocks.mixture(block), shared=shared)
    return _pre_norm(layer, _qwen3_5_mixer(layer), experts, 1.0)


class Family(NamedTuple):
    prefix: str  # Of its classes' names.
    adapter: Callable[[Part], LayerSpec]
    decoder: str = "Model"  # The class that holds the layers, after the prefix.
    norm_offset: float = 0.0  # What its final norm adds to its weight.
    is_hybrid: bool = False  # It has recurrent state, and takes several tokens after cached ones.
    # It overrides parts of `generate`, but only for images or for LongRoPE as our loop follows it.
    overrides_generate: bool = False


# By their folders in transformers.models.
FAMILIES = {
    "gemma3": Family("Gemma3", _gemma3, "TextModel", 1.0, overrides_generate=True),
    "granite": Family("Granite", _granite),
    "granitemoe": Family("GraniteMoe", _granite_moe),
    "llama": Family("Llama", _llama),
    "mistral": Family("Mistral", _llama),
    "mixtral": Family("Mixtral", _mixtral),
    "olmo2": Family("Olmo2", _olmo2),
    "phi3": Family("Phi3", _phi3, overrides_generate=True),
    "qwen2": Family("Qwen2", _llama),
    "qwen3": Family("Qwen3", _qwen3),
    "qwen3_5": Family(
        "Qwen3_5", _qwen3_5, "TextModel", 1.0, is_hybrid=True, overrides_generate=True
    ),
    "qwen3_5_moe": Family(
        "Qwen3_5Moe", _qwen3_5_moe, "TextModel", 1.0, is_hybrid=True, overrides_generate=True
    ),
    "qwen3_moe": Family("Qwen3Moe", _qwen3_moe),
    "smollm3": Family("SmolLM3", _smollm3),
}
_BY_HOME = {f"transformers.models.{name}.modeling_{name}": row for name, row in FAMILIES.items()}


def family_of(config: Any) -> Family | None:
    """The family of a model's config, or of its text config."""
    return FAMILIES.get(config.model_type.removesuffix("_text"))


def is_known_decoder(module: nn.Module) -> bool:
    """Whether this is a family's own class that holds the layers. A subclass is not."""
    kind = plain_class(module)
    family = _BY_HOME.get(kind.__module__)
    return family is not None and kind.__qualname__ == family.prefix + family.decoder


def _read(module: nn.Module, path: str, layer_index: int = 0) -> tuple[Part, Family]:
    home = plain_class(module).__module__
    family = _BY_HOME.get(home)
    part = Part(module, path, home, family.prefix if family else "", layer_index)
    if family is None:
        raise part.unknown_class()
    return part, family


def read_layers(layers: nn.ModuleList) -> list[LayerSpec]:
    """The specs of a decoder's layers. It raises `Unsupported` at the first unknown part."""
    specs = []
    for index, module in enumerate(layers):
        layer, family = _read(module, f"layers.{index}", index)
        layer.expect("DecoderLayer")
        specs.append(family.adapter(layer))
        layer.expect_all_read()
    return specs


def read_final_norm(module: nn.Module) -> RmsNorm:
    """The spec of the norm after a decoder's layers. It raises `Unsupported` for an unknown one."""
    norm, family = _read(module, "norm")
    return blocks.norm(norm, family.norm_offset)
