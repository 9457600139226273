"""A direct step gives the logits of the model's own forward, bit for bit, or is not taken."""

import pytest
import torch

import unweight
from unweight.integrations.transformers.text import direct_steps
from unweight.integrations.transformers.text.sequence import CachedSequence

from chat_models import random_tokens, tiny_model, watching

PROMPT, ANSWER = random_tokens(5), random_tokens(24, seed=1)
BLOCK = 8


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(direct_steps, "BLOCK_TOKENS", BLOCK)
    with torch.inference_mode():
        yield


def compressed(family="llama", **changes):
    with torch.inference_mode(False):
        return unweight.compress_model(tiny_model(family, **changes).bfloat16())


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


def compare(model, prompt=PROMPT):
    """How many of the answer's steps were direct, and the latest obstacle."""
    ours, theirs, direct = CachedSequence(model), CachedSequence(model), 0
    ours.step(prompt), theirs.step(prompt)
    for token in ANSWER:
        before = ours._direct
        assert same_bits(ours.append(token), theirs.step([token]))
        direct += before is not None and ours._direct is before
    assert same_bits(ours.step(PROMPT), theirs.step(PROMPT))
    assert unweight.explain(model).path == "native"
    return direct, ours.obstacle


ALL = len(ANSWER) - len(ANSWER) // BLOCK


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "phi3", "gemma3_text", "gemma3", "qwen3_5_text", "qwen3_5_moe"],
)
def test_all_but_the_first_step_of_a_block_are_direct(family):
    assert compare(compressed(family)) == (ALL, None)


def test_a_rotary_embedding_that_changes_with_the_length():
    # LongRoPE changes after 48 tokens, within the second block.
    assert compare(compressed("phi3"), random_tokens(36)) == (ALL - BLOCK + 1, None)


def test_no_position_beyond_the_context_is_rehearsed():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = compressed(max_position_embeddings=len(PROMPT) + 3, rope_parameters=rope)
    sequence = CachedSequence(model)
    sequence.step(PROMPT), sequence.append(1)
    assert sequence._direct and model.model.rotary_emb.max_seq_len_cached == len(PROMPT) + 3


@pytest.mark.parametrize(
    ("family", "changes", "obstacle"),
    [
        ("granite", {"embedding_multiplier": 3.0}, "forward changes the embeddings"),
        ("granite", {"logits_scaling": 3.0}, "forward changes the logits"),
        # Real logits are too small for this cap to change them.
        ("gemma3_text", {"final_logit_softcapping": 2048.0}, "forward changes the logits"),
    ],
)
def test_a_forward_that_does_more_is_not_skipped(family, changes, obstacle):
    assert compare(compressed(family, **changes)) == (0, obstacle)


def test_a_mask_that_hides_a_token_only_later_is_followed(monkeypatch):
    from transformers.models.llama import modeling_llama

    create = modeling_llama.create_causal_mask

    def hiding(*args, position_ids, **kwargs):
        mask = create(*args, position_ids=position_ids, **kwargs)
        length = int(position_ids[0, -1]) + 1
        if mask is None:
            mask = torch.ones((1, 1, length, length), dtype=torch.bool).tril()
        mask = mask[:, :, -position_ids.shape[1] :].clone()
        mask[0, 0, position_ids[0] == len(PROMPT) + 3, 0] = False
        return mask

    monkeypatch.setattr(modeling_llama, "create_causal_mask", hiding)
    assert compare(compressed()) == (ALL - BLOCK + 1, None)


def test_a_hook_sees_each_step_and_no_rehearsal():
    model = compressed()
    sequence = CachedSequence(model)
    sequence.step(PROMPT), sequence.append(1)
    with watching(model) as lengths:
        sequence.step([2, 3])
        for token in ANSWER:
            sequence.append(token)
    assert lengths == [2] + [1] * len(ANSWER) and "has the forward hook" in sequence.obstacle


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_copy_or_a_crop_within_a_block(family):
    model = compressed(family)
    ours, theirs = CachedSequence(model), CachedSequence(model)
    ours.step(PROMPT), theirs.step(PROMPT)
    for index, token in enumerate(ANSWER):
        if index == 3:
            twin, expected = ours.copy(), theirs.copy()
        if index == 6 and ours.can_crop:
            ours.crop(2), theirs.crop(2)
        assert same_bits(ours.append(token), theirs.step([token]))
    for token in ANSWER[:3]:
        assert same_bits(twin.append(token), expected.step([token]))
