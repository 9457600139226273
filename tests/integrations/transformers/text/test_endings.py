"""What ends an answer, in our loop and in transformers' own."""

import pytest
import transformers

from unweight.integrations.transformers.text.generation import TextModel

from chat_models import reciter, tiny_tokenizer


@pytest.fixture
def tokenizer():
    return tiny_tokenizer(special=["<sep>"])


@pytest.fixture(params=["ours", "stock"])
def model(request, tokenizer):
    model = reciter(tokenizer, "ab<sep>cd<end>ef")
    model.generation_config.max_time = 1e9 if request.param == "stock" else None
    return model


def answer(model, tokenizer, *stops):
    done = TextModel(model, tokenizer).generate(tokenizer.encode(":"), 8, print, stops=stops)
    assert done.is_complete
    return done.text, done.new_tokens


def test_the_tokenizers_end_counts_whatever_the_config_says(model, tokenizer):
    assert answer(model, tokenizer) == ("abcd", 6)
    model.generation_config.eos_token_id = tokenizer.encode("f")
    assert answer(model, tokenizer) == ("abcd", 6)


@pytest.mark.parametrize("owner", ["config", "generation_config"])
def test_each_configs_end_counts_and_is_not_shown(model, tokenizer, owner):
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    getattr(model, owner).eos_token_id = tokenizer.encode("zc")
    assert answer(model, tokenizer) == ("ab", 4)


def test_a_default_end_of_the_configs_class_is_ignored_if_it_is_text(tokenizer):
    default = transformers.LlamaConfig().eos_token_id
    text = f"a{tokenizer.decode([default])}b"
    model = reciter(tokenizer, f"{text}<end>")
    model.config.eos_token_id = default
    assert answer(model, tokenizer) == (text, 4)


def test_the_end_of_a_turn_counts(model):
    tokenizer = tiny_tokenizer(special=["<sep>"], extra_special_tokens={"eot_token": "<sep>"})
    assert answer(model, tokenizer) == ("ab", 3)


def test_a_stop_text_may_be_a_special_token(model, tokenizer):
    assert answer(model, tokenizer, "<sep>") == ("ab", 3)


@pytest.mark.parametrize("stop_strings", ["cd", ["z", "cd"]])
def test_the_generation_configs_stop_texts_count(model, tokenizer, stop_strings):
    model.generation_config.stop_strings = stop_strings
    assert answer(model, tokenizer) == ("ab", 5)


def test_a_least_length_holds_back_every_end(model, tokenizer):
    model.generation_config.min_new_tokens = 7
    assert TextModel(model, tokenizer).generate(tokenizer.encode(":"), 7, print).new_tokens == 7
