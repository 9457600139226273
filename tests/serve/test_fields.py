"""Each field of a request is followed, refused, or known to change nothing."""

import json

import pytest
import torch
from chat_server import ask, error_of, fetch, serving
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from unweight.integrations.transformers.text.chat_template import ChatTemplate
from unweight.integrations.transformers.text.generation import TextModel

from chat_models import END, tiny_model, tiny_tokenizer

TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}{{ m.name }}{{ m.content }}{% endfor %}"
    "{{ '<off>' if enable_thinking is false }}:"
)
USUAL = {"messages": ask("Hi"), "max_tokens": 16, "seed": 1}
SAYS = {"role": "assistant", "content": "Hello"}


@pytest.fixture(scope="module")
def text_model():
    model, tokenizer = tiny_model(initializer_range=0.1), tiny_tokenizer(TEMPLATE)
    model.generation_config.update(suppress_tokens=[END], repetition_penalty=1.5)
    return TextModel(model, tokenizer, ChatTemplate(tokenizer, TEMPLATE))


@pytest.fixture(scope="module")
def port(text_model):
    with serving(text_model) as (_, port):
        yield port


def answer(port, **fields):
    return json.loads(fetch(port, USUAL | fields).text)["choices"][0]["message"]["content"]


def expected(text_model, prompt="Hi:", **settings):
    ids = torch.tensor([text_model.tokenizer.encode(prompt)])
    torch.manual_seed(USUAL["seed"])
    tokens = text_model.model.generate(ids, max_new_tokens=USUAL["max_tokens"], **settings)
    return text_model.tokenizer.decode(tokens[0, len(prompt) :])


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"top_k": 3}, {"do_sample": True, "top_k": 3}),
        ({"top_k": -1}, {"do_sample": True, "top_k": 1000}),
        ({"top_k": 0, "temperature": 2}, {"do_sample": True, "top_k": 1000, "temperature": 2.0}),
        ({"min_p": 0.5}, {"do_sample": True, "min_p": 0.5}),
        ({"repetition_penalty": 0.5}, {"repetition_penalty": 0.5}),
        ({"repetition_penalty": 1, "top_k": 5, "temperature": 0}, {"repetition_penalty": 1.0}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"prompt": "Hi<off>:"}),
        ({"messages": [ask("Hi")[0] | {"name": "A"}]}, {"prompt": "AHi:"}),
        ({"messages": [SAYS | {"refusal": "No"}]}, {"prompt": "HelloNo:"}),
    ],
    ids=str,
)
def test_a_field_gives_what_transformers_gives(port, text_model, fields, settings):
    found = answer(port, **fields)
    assert found == expected(text_model, **settings)
    assert found not in (expected(text_model), expected(text_model, do_sample=True))


def test_harmless_fields_and_values_are_taken(port):
    nulls = dict.fromkeys(CompletionCreateParamsBase.__annotations__.keys() - USUAL.keys())
    labels = {"user": "a", "metadata": {"b": "c"}, "store": True, "parallel_tool_calls": True}
    defaults = {"tool_choice": "auto", "modalities": ["text"], "add_generation_prompt": True}
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    for fields in (nulls, labels, defaults, {"messages": ask([part])}):
        assert answer(port, **fields) == answer(port)


REFUSED = {
    "stop_token_ids": [3],
    "allowed_token_ids": [40],
    "structured_outputs": {"choice": ["red"]},
    "add_generation_prompt": False,
    "continue_final_message": True,
    "tool_choice": "required",
    "modalities": ["audio"],
    "reasoning_effort": "low",
    "cache_salt": "mine",
    "temprature": 0,
}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({name: value}, name) for name, value in REFUSED.items()),
        ({"messages": [SAYS | {"tool_calls": [{}]}]}, "messages.0.tool_calls"),
        ({"messages": [SAYS, SAYS | {"prefix": True}]}, "messages.1.prefix"),
        ({"messages": [SAYS | {"images": ["AAAA"]}]}, "messages.0.images"),
        ({"messages": ask([{"type": "text", "text": "", "url": "x"}])}, "messages.0.content.0.url"),
        ({"response_format": {"type": "text", "schema": {}}}, "response_format.schema"),
        (
            {"stream_options": {"continuous_usage_stats": 1}},
            "stream_options.continuous_usage_stats",
        ),
        *(
            ({"chat_template_kwargs": {name: 1}}, f"chat_template_kwargs.{name}")
            for name in ("chat_template", "truncation", "messages", "tools", "self")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_field_is_refused(port, fields, param):
    error = error_of(fetch(port, USUAL | fields), 400)
    assert (error.param, error.code) == (param, "unsupported_parameter")


@pytest.mark.parametrize(
    "fields",
    [{"top_k": -2}, {"min_p": 2}, {"repetition_penalty": 0}, {"chat_template_kwargs": "{}"}],
    ids=str,
)
def test_a_bad_value_is_named(port, fields):
    assert [error_of(fetch(port, USUAL | fields), 400).param] == list(fields)


def test_a_message_that_would_not_reach_the_model_is_refused(port):
    messages = [{"role": "developer", "content": "Never give prices."}, *ask("Hi")]
    error = error_of(fetch(port, USUAL | {"messages": messages}), 400)
    assert error.param == "messages" and "leaves out message 1, the system's" in error.message
