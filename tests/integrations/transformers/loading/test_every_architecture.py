"""Each causal architecture that transformers lists gives the dense model's results.

A seeded sample runs by default, and `--all-architectures` runs them all.
"""

import copy
import random

import pytest
import torch

import unweight
from unweight.torch.weight.parameter import packed_of

from tensors import assert_same_bits
from tiny_models import CAUSAL_ARCHITECTURES, tiny_model

IDS = torch.randint(3, 200, (1, 11), generator=torch.Generator().manual_seed(0))
NATIVE = {"llama", "gemma3_text", "qwen3_moe"}
SAMPLE = sorted({*random.Random(0).sample(CAUSAL_ARCHITECTURES, 12), *NATIVE, "olmo"})
# These fail without Unweight: `tiny_model` cannot shrink them, or they need other inputs or timm.
CANNOT_RUN_SMALL = [
    "bailing_hybrid",
    "blt",
    "cohere_compass_text",
    "dory",
    "dots3_note",
    "gemma3n",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "inkling2_loop_text",
    "inkling2_text",
    "kimi_linear",
    "kolibri1_1",
    "musicgen",
    "musicgen_melody",
    "qwen4_exp",
    "qwen4_exp_text",
    "xlnet",
    "zamba",
    "zamba2",
]


def pytest_generate_tests(metafunc):
    wants_all = metafunc.config.getoption("all_architectures")
    metafunc.parametrize("kind", CAUSAL_ARCHITECTURES if wants_all else SAMPLE)


def run(model):
    """The logits of a prompt and of a cached step, and those of `generate` with its tokens."""
    prompt = model(input_ids=IDS[:, :-1], use_cache=True)
    logits = [prompt.logits]
    # A model takes its cache back under the name that it gave it, which varies.
    if cache := {k: v for k, v in prompt.items() if k in ("past_key_values", "cache_params")}:
        mask = {"attention_mask": torch.ones_like(IDS)} if "past_key_values" in cache else {}
        logits.append(model(input_ids=IDS[:, -1:], use_cache=True, **cache, **mask).logits)
    generated = model.generate(
        IDS,
        attention_mask=torch.ones_like(IDS),
        max_new_tokens=3,
        min_new_tokens=3,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(logits, 1)[0], torch.cat(generated.logits), generated.sequences[0, -3:]


def errors(actual, expected):
    return (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
@pytest.mark.slow
def test_against_dense(kind, record_property, caplog):
    if kind in CANNOT_RUN_SMALL:
        pytest.skip(f"{kind} cannot be built small and run dense")
    dense = tiny_model(kind)
    expected, generated, tokens = run(dense)
    wide = run(copy.deepcopy(dense).float())[0]

    exact = unweight.compress_model(copy.deepcopy(dense), exact=True)
    assert exact.num_parameters() == dense.num_parameters()
    for ours, theirs in zip(run(exact), (expected, generated, tokens), strict=True):
        assert_same_bits(ours, theirs)

    fused = unweight.compress_model(dense)
    actual, fused_generated, fused_tokens = run(fused)
    report = unweight.explain(fused)
    record_property("path", report.path)
    assert report.path == "native" or (kind not in NATIVE and report.reason)
    slack = 0.01 + 2 * errors(expected, wide).median()
    # Rounding may send a token to another expert.
    has_experts = any("expert" in name or "moe" in name for name, _ in fused.named_modules())
    assert (
        errors(actual, wide) > max(slack, 2 * errors(expected, wide).max())
    ).sum() <= 3 * has_experts
    assert errors(actual, wide).median() <= slack
    shared = 1 + int((fused_tokens == tokens)[:2].cumprod(0).sum())  # Steps with the same input.
    assert errors(fused_generated, generated)[:shared].min() <= 2 * slack
    assert any(map(packed_of, fused.parameters()))
    assert "dense from now on" not in caplog.text
