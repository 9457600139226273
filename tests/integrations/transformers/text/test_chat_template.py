"""The prompt is the one that transformers would make."""

import json

import pytest
import tokenizers
import transformers

from unweight import UnweightError
from unweight.integrations.transformers.text.chat_template import ChatTemplate, read_chat_template
from unweight.integrations.transformers.text.prompts import BadPrompt

from chat_models import tiny_tokenizer

STRING = "{{ m.content }}"
PARTS = "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
ROLES = ["system", "user", "assistant", "tool", "user"]
MESSAGES = [{"role": role, "content": f"text {i}"} for i, role in enumerate(ROLES)]


def each_message(body):
    return "{% for m in messages %}" + body + ";{% endfor %}"


def by_role(role, body, otherwise):
    return f"{{% if m.role == '{role}' %}}{body}{{% else %}}{otherwise}{{% endif %}}"


def prompt_of(source, messages=MESSAGES):
    tokenizer = tiny_tokenizer()
    return tokenizer.decode(ChatTemplate(tokenizer, source).encode(messages, None))


@pytest.mark.parametrize(
    "body",
    [
        STRING,
        PARTS,
        "{{ '' + m.content }}",
        "{{ m.content[0]['text'] }}",
        "{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p.text }}{% endfor %}",
        "{{ raise_exception('a list') if m.content is string else m.content[0].text }}",
        "{{ raise_exception('a system') if messages[0].role != 'system' }}" + PARTS,
        *(by_role(role, PARTS, STRING) for role in ROLES[:4]),
        *(by_role(role, STRING, PARTS) for role in ROLES[:4]),
    ],
)
def test_each_role_gets_the_shape_that_the_template_reads(body):
    assert prompt_of(each_message(body)) == "text 0;text 1;text 2;text 3;text 4;"


@pytest.mark.parametrize(
    "source", ["Hello", each_message("{{ m.text }}"), "{{ messages | length }}"]
)
def test_a_template_that_drops_the_users_text_is_refused(source):
    with pytest.raises(BadPrompt, match="leaves out the user's text"):
        prompt_of(source)


SYSTEM, USER, ASSISTANT = MESSAGES[:3]


@pytest.mark.parametrize(
    ("source", "kept", "dropped", "cause"),
    [
        (each_message(by_role("system", "", STRING)), [USER], [SYSTEM, USER], "1, the system's"),
        (each_message(by_role("tool", "", PARTS)), MESSAGES[:3], MESSAGES, "4, the tool's"),
        (
            each_message("{{ m.content if loop.first or m.role != 'system' }}"),
            [SYSTEM, USER, SYSTEM | {"content": " "}],
            [SYSTEM, USER, SYSTEM],
            "3, the system's",
        ),
        ("{{ messages[-1].content }}", [USER], [USER, ASSISTANT, USER], "1, the user's"),
        (each_message("{{ m.content[:30] }}"), [USER], [USER | {"content": "x" * 31}], "1, the"),
    ],
    ids=["system", "tool", "a second system", "history", "a long text's end"],
)
def test_a_message_that_the_template_drops_is_refused(source, kept, dropped, cause):
    assert USER["content"] in prompt_of(source, kept)
    with pytest.raises(BadPrompt, match=f"leaves out message {cause}"):
        prompt_of(source, dropped)


def test_a_template_may_trim_a_text_and_cut_out_past_reasoning():
    source = each_message("{{ m.content.split('</think>')[-1] | trim | upper | tojson }}")
    messages = [USER | {"content": " a\n"}, ASSISTANT | {"content": "<think>b</think>c"}, USER]
    assert prompt_of(source, messages) == '"A";"C";"TEXT 1";'


def test_a_role_that_the_template_forbids_is_refused_only_when_it_is_used():
    source = each_message(by_role("system", "{{ raise_exception('no system') }}", PARTS))
    assert prompt_of(source, MESSAGES[1:3]) == "text 1;text 2;"
    with pytest.raises(BadPrompt, match="refuses the messages: no system"):
        prompt_of(source)


def test_a_tokenizer_that_guards_its_control_tokens_does_so():
    tokenizer = tiny_tokenizer(sanitize_control_tokens=True)
    messages = [{"role": "user", "content": "a<end>b"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ChatTemplate(tokenizer, tokenizer.chat_template).encode(messages, None) == expected


PROCESSORS, TOKENIZERS = (f"{name} {{{{ messages[-1].content }}}}" for name in ("P", "T"))
VISION, TEXT = transformers.LlavaConfig, transformers.LlamaConfig


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize(
    ("config", "own", "expected"),
    [
        (VISION, None, PROCESSORS),
        (VISION, TOKENIZERS, PROCESSORS),
        (TEXT, TOKENIZERS, TOKENIZERS),
        (TEXT, None, PROCESSORS),
    ],
)
def test_a_processors_template_comes_first_if_there_is_one(tmp_path, file, config, own, expected):
    (tmp_path / file).write_text(json.dumps({"chat_template": PROCESSORS}))
    assert read_chat_template(tmp_path, config(), tiny_tokenizer(own)).source == expected


def test_of_several_templates_the_default_is_used(tmp_path):
    tokenizer = tiny_tokenizer({"rag": PROCESSORS, "default": TOKENIZERS})
    assert read_chat_template(tmp_path, VISION(), tokenizer).source == TOKENIZERS
    del tokenizer.chat_template["default"]
    with pytest.raises(UnweightError, match="has the chat templates rag, and no default"):
        read_chat_template(tmp_path, TEXT(), tokenizer)
    assert read_chat_template(tmp_path, TEXT(), tiny_tokenizer(None)) is None


@pytest.mark.parametrize(
    ("config", "start", "expected"),
    [(VISION, "", "<s>T Hi"), (VISION, "<s>", "<s>T Hi"), (TEXT, "", "T Hi")],
)
def test_only_a_processor_adds_a_missing_start_token(tmp_path, config, start, expected):
    tokenizer = tiny_tokenizer(start + TOKENIZERS, ["<s>"], bos_token="<s>")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    template = read_chat_template(tmp_path, config(), tokenizer)
    assert tokenizer.decode(template.encode([{"role": "user", "content": "Hi"}], None)) == expected
