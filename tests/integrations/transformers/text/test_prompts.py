import pytest
import transformers

from unweight.integrations.transformers.text import prompts
from unweight.integrations.transformers.text.chat_template import ChatTemplate
from unweight.integrations.transformers.text.load import read_tokenizer


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return read_tokenizer(real_model)


@pytest.mark.parametrize("unit", ["internationalisation ", " ", "<|im_start|>", "日本語", "7"])
def test_counting_in_pieces_refuses_just_what_cannot_fit(tokenizer, monkeypatch, unit):
    monkeypatch.setattr(prompts, "PIECE_CHARACTERS", 1001)
    text = unit * (8000 // len(unit))
    tokens = tokenizer(text, verbose=False)["input_ids"]
    assert prompts.encode(tokenizer, text, len(tokens) + 1) == tokens
    with pytest.raises(prompts.ContextFull, match=f"has {len(tokens)} tokens"):
        prompts.encode(tokenizer, text, len(tokens))


def test_a_chat_has_the_tokens_that_transformers_gives_it(tokenizer):
    messages = [{"role": "user", "content": "Hello"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    assert (
        ChatTemplate(tokenizer, tokenizer.chat_template).encode(messages, None)
        == expected["input_ids"]
    )


def test_yarn_lengthens_the_context():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}
    for stated in (1000, 4000):
        config = transformers.Qwen2Config(
            max_position_embeddings=stated, rope_parameters=dict(rope)
        )
        assert prompts.context_tokens(config) == 4000
    assert prompts.context_tokens(transformers.MambaConfig()) is None
