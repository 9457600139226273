"""Reads the modules that transformers' families share, as the engine's blocks."""

import functools
from dataclasses import replace
from typing import Literal

import torch
from torch import nn

from unweight.integrations.transformers.families.part import Part
from unweight.torch.backends import cpu
from unweight.torch.engine import spec
from unweight.torch.internals import builtin_gelu
from unweight.torch.layers.experts import STACK_NAMES, Experts
from unweight.torch.layers.linear import Linear
from unweight.torch.packed import PackedWeight

_PEFT_LORA = "peft.tuners.lora.layer.Linear"


def norm(part: Part, offset: float = 0.0) -> spec.RmsNorm:
    """transformers' norms that add one to their weight are also those that say `eps`."""
    part.expect("RMSNorm")
    epsilon = part.number("eps" if offset else "variance_epsilon")
    return spec.RmsNorm(part.tensor("weight", 1), epsilon, offset)


def expect_no_dropout(part: Part) -> None:
    part.expect_class(nn.Identity, nn.Dropout)
    if isinstance(part.module, nn.Dropout):
        part.expect_eval_mode()


def _expect_on_cpu(part: Part, weight: PackedWeight) -> None:
    if weight.device.type != "cpu" or weight.format.layout != cpu.LAYOUT:
        raise part.unsupported(f"is on {weight.device}, in the {weight.format.layout} layout")


def linear(part: Part) -> spec.Linear:
    """A Linear that is compressed or dense, under any LoRA adapters."""
    if part.class_name == _PEFT_LORA:
        base = linear(part["base_layer"])
        return replace(base, adapters=base.adapters + _lora_adapters(part))
    part.expect_class(nn.Linear)
    module = part.module
    bias = None if part.setting("bias") is None else part.tensor("bias", 1)
    if isinstance(module, Linear) and module.exact:
        raise part.unsupported("is exact")
    if not isinstance(module, Linear) or (packed := module.packed) is None:
        return spec.Linear(part.tensor("weight", 2), bias)
    _expect_on_cpu(part, packed)
    if module.weight.dtype is not torch.bfloat16:
        raise part.unsupported(f"is {module.weight.dtype}")
    return spec.Linear(cpu.native_matrix(packed), bias, choices=module.choices)


def _lora_adapters(part: Part) -> tuple[spec.Lora, ...]:
    module = part.module
    if module.merged and module.disable_adapters:
        raise part.unsupported("has an adapter to unmerge")
    if module.merged or module.disable_adapters:
        return ()
    adapters = []
    for name in (name for name in module.active_adapters if name in module.lora_A):
        if name in module.lora_variant:
            raise part.unsupported(f"has a {type(module.lora_variant[name]).__name__} adapter")
        expect_no_dropout(part["lora_dropout"][name])
        a, b = part["lora_A"][name], part["lora_B"][name]
        for factor in (a, b):
            factor.expect_class(nn.Linear)
            factor.expect_setting("bias", None)
        if type(scale := module.scaling[name]) not in (float, int):
            raise part.unsupported(f"has the scaling {scale!r}")
        adapters.append(spec.Lora(a.tensor("weight", 2), b.tensor("weight", 2), float(scale)))
    return tuple(adapters)


def _activation(part: Part) -> Literal["silu", "gelu_tanh"]:
    if part.class_name == "transformers.activations.GELUTanh":
        act = part.setting("act")
        if isinstance(act, functools.partial) and (act.func, act.args, act.keywords) == (
            builtin_gelu,
            (),
            {"approximate": "tanh"},
        ):
            return "gelu_tanh"
    if part.class_name != "transformers.activations.SiLUActivation":
        part.expect_class(nn.SiLU)
    return "silu"


def mlp(
    part: Part, gate_up: tuple[str, ...] = ("gate_proj", "up_proj"), act: str = "act_fn"
) -> spec.Mlp:
    part.expect("MLP")
    inputs = tuple(linear(part[name]) for name in gate_up)
    return spec.Mlp(inputs, linear(part["down_proj"]), _activation(part[act]))


def _attention(
    part: Part, qkv: tuple[spec.Linear, ...], kv_heads: int, is_gated: bool = False
) -> spec.Attention:
    part.expect_setting("is_causal", True)
    part.expect_setting("layer_idx", part.layer_index)
    if (implementation := part.setting("config")._attn_implementation) != "sdpa":
        raise part.unsupported(f"uses {implementation} attention, and not sdpa")
    heads = kv_heads * part.count("num_key_value_groups")
    size, scale = part.count("head_dim"), part.number("scaling")
    output = linear(part["o_proj"])
    return spec.Attention(qkv, output, heads, kv_heads, size, scale, is_gated=is_gated)


def attention(part: Part, is_gated: bool = False) -> spec.Attention:
    part.expect("Attention")
    qkv = tuple(linear(part[name]) for name in ("q_proj", "k_proj", "v_proj"))
    return _attention(part, qkv, qkv[1].rows // part.count("head_dim"), is_gated)


def fused_attention(part: Part) -> spec.Attention:
    """Attention with one matrix for q, k and v."""
    part.expect("Attention")
    block = _attention(part, (linear(part["qkv_proj"]),), part.count("num_key_value_heads"))
    if block.heads != part.setting("config").num_attention_heads:
        raise part.unsupported("has another number of heads than its config")
    return block


def normed_attention(
    part: Part, offset: float = 0.0, is_per_head: bool = True, is_gated: bool = False
) -> spec.Attention:
    """Attention that normalizes its queries and keys."""
    block = attention(part, is_gated)
    query_norm, key_norm = norm(part["q_norm"], offset), norm(part["k_norm"], offset)
    for each, heads in ((query_norm, block.heads), (key_norm, block.kv_heads)):
        if len(each.weight) != block.head_size * (1 if is_per_head else heads):
            raise part.unsupported("has a norm of the wrong size")
    return replace(block, query_norm=query_norm, key_norm=key_norm)


def delta_net(part: Part) -> spec.DeltaNet:
    part.expect("GatedDeltaNet")
    part.expect_setting("activation", "silu")
    part.expect_setting("layer_idx", part.layer_index)
    key_heads, key_size = part.count("num_k_heads"), part.count("head_k_dim")
    value_heads, value_size = part.count("num_v_heads"), part.count("head_v_dim")
    part.expect_setting("key_dim", key_heads * key_size)
    part.expect_setting("value_dim", value_heads * value_size)
    conv, gated_norm = part["conv1d"], part["norm"]
    conv.expect_class(nn.Conv1d)
    conv.expect_setting("bias", None)
    gated_norm.expect("RMSNormGated")
    gated_norm.expect_setting("activation", "silu")
    return spec.DeltaNet(
        tuple(linear(part[f"in_proj_{name}"]) for name in ("qkv", "z", "b", "a")),
        linear(part["out_proj"]),
        key_heads,
        value_heads,
        key_size,
        value_size,
        conv.tensor("weight", 3),
        part.tensor("A_log", 1),
        part.tensor("dt_bias", 1),
        spec.RmsNorm(gated_norm.tensor("weight", 1), gated_norm.number("variance_epsilon")),
    )


def mixture(
    part: Part, kind: str = "SparseMoeBlock", router: str = "gate", normalizes: bool = True
) -> spec.MixtureOfExperts:
    part.expect(kind)
    gate, experts = part[router], part["experts"]
    gate.expect("TopKRouter")
    experts.expect("Experts")
    module = experts.module
    weights = module.stacks_or_obstacle() if isinstance(module, Experts) else "is not compressed"
    if isinstance(weights, str):
        raise experts.unsupported(weights)
    if _activation(experts["act_fn"]) != "silu":
        raise experts.unsupported("has an activation that is not SiLU")
    experts.note_read(*STACK_NAMES)
    for weight in weights:
        _expect_on_cpu(experts, weight)
    logits = spec.Linear(gate.tensor("weight", 2))
    return spec.MixtureOfExperts(
        logits, cpu.native_experts(*weights), gate.count("top_k"), normalizes
    )
