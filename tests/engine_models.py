"""Tiny models of the families that the native engine runs, and ways to compare them with FP32."""

import copy

import torch
import transformers

import unweight
from unweight.integrations.transformers.decoder.lending import cache_argument

SIZES = {
    "vocab_size": 200,
    "hidden_size": 96,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = {"sliding_window": 11}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GRANITE = {"attention_multiplier": 0.4, "residual_multiplier": 0.5, "embedding_multiplier": 3.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
SETTINGS = {
    "gemma3": MIXED | {"query_pre_attn_scalar": 40},
    "granite": GRANITE | {"mlp_bias": True},
    "granitemoe": GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama": {"attention_bias": True},
    "mistral": WINDOW,
    "mixtral": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 3},
    "olmo2": {},
    "phi3": WINDOW | {"partial_rotary_factor": 0.75},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 36},
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 56},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "smollm3": {"no_rope_layers": [1, 0]},
}
IDS = torch.randint(3, 200, (3, 45), generator=torch.Generator().manual_seed(0))


def make(family="llama", **changes):
    torch.manual_seed(0)
    kind = f"{family}_text" if family.startswith(("gemma3", "qwen3_5")) else family
    config = transformers.AutoConfig.for_model(kind, **SIZES | SETTINGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # Norms and biases start too plain to show a mistake.
            parameter.data.add_(0.3 * torch.randn_like(parameter))
        if name.endswith("A_log"):  # Or a state would be forgotten within one token.
            parameter.data.sub_(4)
    return model


def pair(family="llama", resident="palette", **changes):
    """A compressed model, and the same in FP32."""
    model = make(family, **changes)
    return unweight.compress_model(copy.deepcopy(model), resident), model.float()


def assert_near(actual, expected, share=1.0):
    """A near tie between experts may go either way, so `share` lets a few tokens off."""
    errors = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors < 0.03).float().mean() >= share, errors.max()


def assert_native(model):
    report = unweight.explain(model)
    assert report.path == "native", report.reason


def prefill(model, ids, **options):
    """The cache that a prompt leaves."""
    output = model(ids, use_cache=True, **options)
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def step(model, cache, ids, **options):
    return model(ids, **{cache_argument(model): cache}, **options).logits
