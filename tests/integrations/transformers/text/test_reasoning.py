"""Reasoning is kept apart from the answer, and none of either is lost."""

import pytest

from unweight.integrations.transformers.text.reasoning import Answer, Reasoning, ResponseFormat
from unweight.integrations.transformers.text.text_stream import TextStream

from chat_models import tiny_tokenizer

SPECIAL = ["<bot>", "<|think|>", "<|done|>", "<sep>"]
THOUGHT = {"open": "<|think|>", "close": "<|done|>"}
CALL = {"open": "<call>", "close": "</call>", "content": "json"}
FIELDS = {"reasoning_content": THOUGHT, "tool_calls": CALL, "content": {"close": "<end>"}}


def split(output, prompt="<bot>", fields=None, special=SPECIAL, chat_template=""):
    """The reasoning and the answer."""
    tokenizer, pieces = tiny_tokenizer(special=special), []
    tokenizer.response_template = fields and {"start_anchor": "<bot>", "fields": fields}
    parser = ResponseFormat(tokenizer, chat_template).parser_after(tokenizer.encode(prompt))
    answer = Answer(pieces.append, parser)
    stream = TextStream(tokenizer, answer.add, ())
    for token in tokenizer.encode(output):
        stream.add(token)
    stream.finish()
    answer.finish()
    streamed = ["".join(p for p in pieces if type(p) is kind) for kind in (Reasoning, str)]
    assert streamed == [answer.reasoning, answer.text]
    return answer.reasoning, answer.text


@pytest.mark.parametrize(
    ("prompt", "output"),
    [
        ("<bot>", "<|think|>\na plan\n<|done|>\n\nYes,\n 日本 "),
        ("<bot><|think|>\n", "a plan<|done|>Yes"),
        ("<bot><|think|><|done|>", "Yes"),
        ("<|think|>?<bot>", "Yes"),
        ("<bot>", "<|think|>cut sho"),
    ],
)
def test_it_reads_what_the_tokenizers_parser_reads(prompt, output):
    template = {"start_anchor": "<bot>", "fields": FIELDS}
    parsed = tiny_tokenizer().parse_response(output, template, prefix=prompt)
    expected = parsed.get("reasoning_content", ""), parsed.get("content", "")
    assert split(output, prompt, FIELDS) == expected != ("", "")


@pytest.mark.parametrize(
    ("fields", "output", "text"),
    [
        (FIELDS, "Y<sep>es", "Yes"),
        (FIELDS, "See <call>{bad</call>", "See <call>{bad</call>"),
        ({"thinking": THOUGHT, "content": {"optional": False}}, "", ""),
        ({"reasoning": THOUGHT}, "Yes", "Yes"),
        ({"thinking": THOUGHT, "content": {"open": "="}, "calls": CALL}, "<call>x</call>=y", "xy"),
    ],
)
def test_no_field_is_lost_or_fails(fields, output, text):
    assert split("<|think|>plan<|done|>" + output, fields=fields) == ("plan", text)


@pytest.mark.parametrize(
    ("opening", "closing"),
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")],
)
@pytest.mark.parametrize("are_tokens", [False, True])
def test_well_known_markers_need_no_response_template(opening, closing, are_tokens):
    known = {"special": [opening, closing]} if are_tokens else {"chat_template": closing}
    assert split(f"\n{opening}\nplan\n{closing}\n\nYes", **known) == ("plan", "Yes")
    assert split(f"plan{closing}Yes", f"<bot>{opening}\n", **known) == ("plan", "Yes")
    assert split("Yes", f"{opening}?<bot>{opening}\n{closing}\n", **known) == ("", "Yes")
    mention = f"It is {opening}."
    assert split(mention, **known) == ("", "It is ." if are_tokens else mention)


@pytest.mark.parametrize("fields", [["content"], {"content": {"close_pattern": "("}}])
def test_a_bad_response_template_is_passed_over_with_a_warning(fields, caplog):
    output = "<think>plan</think>Yes"
    assert split(output, fields=fields, chat_template="</think>") == ("plan", "Yes")
    assert "response template is ignored" in caplog.text


def test_channels():
    special = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
    output = (
        "<|channel|>analysis<|message|>plan<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    )
    assert split(output, "<|start|>assistant", special=special) == ("plan", "Yes")


def test_unknown_markers_stay_in_the_answer_and_other_special_tokens_do_not():
    assert split("<|think|>plan<|done|>Yes") == ("", "<|think|>plan<|done|>Yes")
    assert split(" Y<sep>es ") == ("", " Yes ")
