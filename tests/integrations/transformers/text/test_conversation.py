"""Whatever is reused, the logits are those of the whole prompt."""

import gc

import pytest
import torch

import unweight
from unweight.integrations.transformers.text import conversation
from unweight.integrations.transformers.text.conversation import TAIL_TOKENS, Conversation
from unweight.integrations.transformers.text.generation import TextModel
from unweight.integrations.transformers.text.sequence import CachedSequence

from chat_models import FAMILIES, random_tokens, tiny_model, tiny_tokenizer, watching

FIRST, ANSWER, MORE = (random_tokens(count, seed=count) for count in (60, 3, 30))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(conversation, "PREFILL_TOKENS", 25)
    with torch.inference_mode():
        yield


class Talk:
    def __init__(self, model, is_compressed=False):
        self.model, self.is_compressed = model, is_compressed
        self.tolerance = 0.04 if is_compressed else 1e-4
        self.conversation = Conversation(model, in_chunks=True, keeps_cache=True)

    def check(self, logits, tokens):
        expected = self.model(input_ids=torch.tensor([tokens])).logits[:, -1].float()
        assert (logits - expected).norm() <= self.tolerance * expected.norm()

    def __call__(self, prompt, answer=ANSWER):
        """How many of the prompt's tokens were reused."""
        with watching(self.model) as lengths:
            self.logits = self.conversation.prefill(prompt, lambda: False)
        assert sum(lengths) + self.conversation.reused_tokens == len(prompt)
        if self.is_compressed:
            assert unweight.explain(self.model).path == "native"
        self.check(self.logits, prompt)
        self.check([self.conversation.append(token) for token in answer][-1], prompt + answer)
        return self.conversation.reused_tokens


COMPRESSED = ["llama", "mistral", "gemma3_text", "qwen3_5_text"]


@pytest.mark.parametrize(
    ("family", "is_compressed"), [(f, False) for f in FAMILIES] + [(f, True) for f in COMPRESSED]
)
def test_only_an_identical_prefix_is_reused(family, is_compressed):
    model = tiny_model(family, **{"initializer_range": 0.1} if is_compressed else {})
    talk = Talk(
        unweight.compress_model(model.bfloat16()) if is_compressed else model, is_compressed
    )
    can_crop = family in ("llama", "gpt2", "phi3")
    assert talk(FIRST) == 0
    second = FIRST + ANSWER + MORE
    assert talk(second) == len(FIRST + ANSWER)

    before = talk.logits
    assert talk(second) == len(second) - TAIL_TOKENS
    assert torch.equal(talk.logits, before)

    rewritten = second[:-4] + MORE  # The template wrote the answer's opening differently.
    assert talk(rewritten) == len(second) - (4 if can_crop else TAIL_TOKENS)
    assert talk(FIRST[:20] + MORE + MORE) == (20 if can_crop else 0)
    assert talk(MORE + FIRST) == 0
    assert talk(MORE[:1]) == 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_cancelled_prefill_leaves_a_sound_cache(family):
    talk = Talk(tiny_model(family))
    talk(FIRST)
    with watching(talk.model) as lengths:
        assert talk.conversation.prefill(FIRST + ANSWER + FIRST, lambda: bool(lengths)) is None
    assert lengths == [25]
    assert talk(FIRST + ANSWER + MORE) >= len(FIRST) - TAIL_TOKENS


def test_longrope_never_mixes_its_short_and_long_positions():
    talk = Talk(tiny_model("phi3"))  # It changes after 48 tokens.
    assert talk(FIRST[:30]) == 0
    assert talk(FIRST[:46], FIRST[46:52]) == 30
    assert talk(FIRST + MORE) == 52
    assert talk.conversation.prefill(FIRST[:20] + FIRST, lambda: True) is None
    assert talk(FIRST[:40]) == 0
    assert talk(FIRST) == 0


@pytest.mark.parametrize(("family", "most"), [("llama", 1), ("qwen3_5_text", 2)])
def test_the_caches_that_are_kept_are_few(family, most):
    talk = Talk(tiny_model(family))
    for seed in range(4):
        talk(FIRST[: 20 * seed] + random_tokens(30, seed))
    kept = [o for o in gc.get_objects() if type(o) is CachedSequence and o._model is talk.model]
    assert len(kept) == most


def test_a_failed_step_drops_the_cache():
    model = TextModel(tiny_model(), tiny_tokenizer(), keeps_cache=True)
    expected = model.generate(FIRST, 4, lambda _: None).text
    last = model.model.model.layers[-1]
    with last.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model.generate(FIRST, 4, lambda _: None)
    done = model.generate(FIRST, 4, lambda _: None)
    assert (done.text, done.cached_tokens) == (expected, 0)
