"""Our loop against transformers' own."""

import pytest
import torch
import transformers

import unweight
from unweight.integrations.transformers.text import conversation
from unweight.integrations.transformers.text.generation import TextModel
from unweight.integrations.transformers.text.sampling import Sampling
from unweight.integrations.transformers.text.token_loop import explain_unsupported

from chat_models import FAMILIES, WRAPPERS, random_tokens, tiny_model, watching

PROMPT = random_tokens(40)
END = "an end token"


class Numbers:
    """A tokenizer whose text shows the tokens."""

    def decode(self, tokens, **_):
        return "".join(f"{token} " for token in tokens)


def ours(model, sampling=Sampling(seed=1), prompt=PROMPT, **options):  # noqa: B008
    done = TextModel(model, Numbers(), **options).generate(prompt, 16, lambda _: None, sampling)
    return [int(token) for token in done.text.split()] + [END] * done.is_complete


@torch.inference_mode()
def theirs(model, prompt=PROMPT, **settings):
    ids = torch.tensor([prompt])
    torch.manual_seed(1)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, **settings)
    tokens = output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    ends = torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
    return [END if token in ends else token for token in tokens]


@pytest.fixture
def llama():
    return unweight.compress_model(tiny_model().bfloat16())


@pytest.mark.parametrize("family", [*FAMILIES, *WRAPPERS])
def test_each_family_gives_what_it_gives_with_no_cache(family, monkeypatch):
    monkeypatch.setattr(conversation, "PREFILL_TOKENS", 17)
    model = tiny_model(family)
    assert explain_unsupported(model) is None
    with watching(model) as lengths:
        tokens = ours(model)
    assert lengths[:4] == [17, 17, 6, 1]
    assert tokens == theirs(model, use_cache=False) and len(set(tokens)) > 2


@pytest.mark.parametrize(
    "config",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
        {"do_sample": True, "top_k": 0, "top_p": 0.9},
        {"do_sample": True, "top_k": 200, "top_p": 0.999, "typical_p": 0.9},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2, "cache_implementation": "hybrid"},
        {"eos_token_id": list(range(100))},
        {"eos_token_id": list(range(200)), "min_new_tokens": 5},
        {"forced_eos_token_id": 7, "suppress_tokens": list(range(8, 100)), "chat_format": "x"},
    ],
    ids=lambda config: "+".join(config),
)
def test_it_follows_the_generation_config(llama, config):
    plain = ours(llama)
    llama.generation_config = transformers.GenerationConfig(**config)
    assert explain_unsupported(llama) is None
    assert ours(llama) == theirs(llama) != plain


def test_the_user_overrides_the_generation_config(llama):
    greedy = theirs(llama)
    expected = theirs(llama, do_sample=True, temperature=2.0, top_p=0.5)
    assert ours(llama, Sampling(2, 0.5, seed=1)) == expected != greedy
    assert ours(llama, Sampling(2, 0.5, seed=2)) != expected
    llama.generation_config.update(do_sample=True, num_beams=3, num_return_sequences=2)
    assert ours(llama, Sampling(temperature=0)) == ours(llama, Sampling(top_p=0)) == greedy
    llama.generation_config = transformers.GenerationConfig(temperature=0.0)
    assert ours(llama, Sampling(top_p=0.9)) == greedy


@pytest.mark.parametrize(
    "config",
    [{"cache_implementation": "static"}, {"guidance_scale": 2.0}, {"prompt_lookup_num_tokens": 3}],
    ids=lambda config: next(iter(config)),
)
def test_it_steps_aside_for_a_setting_that_it_does_not_know(config, caplog):
    model = tiny_model()
    model.generation_config.update(**config)
    assert ours(model) == theirs(model)
    assert f"as its generation config sets {next(iter(config))}" in caplog.text


@pytest.mark.parametrize("family", ["mamba", "recurrent_gemma", "t5"])
def test_an_unknown_cache_gets_the_stock_loop_and_no_chunks(family, caplog, monkeypatch):
    monkeypatch.setattr(conversation, "PREFILL_TOKENS", 17)
    if family == "t5":
        sizes = {"vocab_size": 257, "d_model": 32, "d_ff": 32, "num_layers": 1}
        config = transformers.T5Config(**sizes, decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config).eval()
    else:
        model = tiny_model(family, num_hidden_layers=3)
    assert ours(model) == theirs(model)
    assert f"does not know the cache of {family} models" in caplog.text


def test_it_steps_aside_for_a_model_that_prepares_its_own_inputs():
    class Odd(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, ids, **kwargs):
            return super().prepare_inputs_for_generation(ids // 2, **kwargs)

    model = tiny_model()
    plain, model.__class__ = ours(model), Odd
    assert "their own prepare_inputs_for_generation" in explain_unsupported(model)
    assert ours(model) == theirs(model) != plain


def test_exact_gives_the_dense_models_logits_and_reuses_nothing(monkeypatch):
    monkeypatch.setattr(conversation, "PREFILL_TOKENS", 17)
    dense, seen = tiny_model().bfloat16(), []
    model = unweight.compress_model(tiny_model().bfloat16(), exact=True)
    for each in (dense, model):
        each.register_forward_hook(lambda _, __, output: seen.append(output.logits[0, -1].clone()))
    theirs(dense)
    text_model = TextModel(model, Numbers(), exact=True, keeps_cache=True)
    for _ in range(2):
        assert text_model.generate(PROMPT, 16, lambda _: None).cached_tokens == 0
    expected, *runs = torch.stack(seen).view(torch.int16).split(16)
    assert [torch.equal(run, expected) for run in runs] == [True, True]


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("exact", [False, True])
def test_cancelling_stops_a_prefill_within_a_chunk_or_a_layer(monkeypatch, exact, stock):
    monkeypatch.setattr(conversation, "PREFILL_TOKENS", 17)
    model, calls = tiny_model(), []
    model.generation_config.max_time = 1e9 if stock else None
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, output: calls.append(output.shape[1]))
    text_model = TextModel(model, Numbers(), exact=exact)
    done = text_model.generate(PROMPT, 16, pytest.fail, is_cancelled=lambda: bool(calls))
    assert (done.new_tokens, done.is_complete) == (0, False)
    assert calls == ([40] if exact else [17, 17])
