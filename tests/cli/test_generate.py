"""generate and chat, on a tiny model."""

import json
import re

import pytest
import torch
import transformers
from click.testing import CliRunner

from unweight.cli import main, text_model
from unweight.integrations.transformers.text import generation, prompts
from unweight.integrations.transformers.text.generation import TextModel

from chat_models import save_chat_model, save_reasoner, tiny_model, tiny_tokenizer


def bundle_of(folder, **changes):
    source = save_chat_model(folder / "model", **changes)
    main(["compress", str(source), "-o", str(folder / "b")], standalone_mode=False)
    return folder / "b"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return bundle_of(tmp_path_factory.mktemp("tiny"), max_position_embeddings=160)


@pytest.fixture
def calls(monkeypatch):
    """The prompt and the result of each answer."""
    calls, generate = [], TextModel.generate

    def noting(self, prompt, *args, **kwargs):
        calls.append((self.tokenizer.decode(prompt), generate(self, prompt, *args, **kwargs)))
        return calls[-1][1]

    monkeypatch.setattr(TextModel, "generate", noting)
    return calls


def run(*args, stdin=b"", status=0):
    result = CliRunner().invoke(main, list(map(str, args)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize("stdin", [b"a\nb", b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n"])
def test_the_prompt_comes_from_stdin(tiny, calls, stdin):
    result = run("generate", tiny, "--system", "S", "--max-new-tokens", 5, stdin=stdin)
    ((prompt, done),) = calls
    assert prompt == "system: S<end>user: a\nb<end>assistant: <think>"
    assert result.stdout == f"{done.text}\n" and done.new_tokens == 5


@pytest.mark.parametrize(
    ("args", "stdin", "status", "cause"),
    [
        ([], b"\n", 2, "give a PROMPT"),
        ([], "Hi".encode("utf-16"), 1, "stdin: is not UTF-8"),
        ([], "Hi".encode("utf-16-le"), 1, "stdin: is not UTF-8"),
        (["\udcff"], b"", 1, "the prompt is not UTF-8"),
        (["x" * 135], b"", 1, "has 160 tokens, and the model's context is 160"),
        (["Hi", "--system", "forbidden"], b"", 1, "refuses the messages: not that word"),
        (["Hi", "--temperature", "nan"], b"", 2, "must be a number"),
        (["Hi", "--top-p", "1.5"], b"", 2, "not in the range"),
    ],
)
def test_bad_input_is_named(tiny, args, stdin, status, cause):
    assert cause in run("generate", tiny, *args, stdin=stdin, status=status).stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (
            "generation_config.json",
            '{"do_sample": true, "top_k": -1}',
            "generation config: `top_k`",
        ),
        ("chat_template.jinja", "Nothing", "model: the chat template leaves out the user's text"),
        ("chat_template.jinja", "{% if %}", "chat template refuses the messages"),
        ("generation_config.json", '{"bad_words_ids": [[999]]}', "vocabulary size"),
        ("generation_config.json", '{"eos_token_id": "x"}', "model: cannot generate text: "),
        ("generation_config.json", "[]", "model: cannot be loaded: "),
        ("config.json", '{"model_type": "llama", "hidden_size": "x"}', "hidden_size"),
        ("tokenizer.json", "{}", "has no tokenizer that loads"),
        ("chat_template.jinja", "{{ 1 / 0 }}", "chat template refuses the messages: division"),
    ],
)
def test_a_bad_side_file_is_one_line(cli, tmp_path, name, text, cause):
    (save_chat_model(tmp_path / "model") / name).write_text(text)
    assert cause in cli.error("generate", "model", "Hi")
    assert cause in cli.error("serve", "model", "--port", 0)


def test_a_config_that_does_not_fit_the_weights_is_one_line(cli, tmp_path):
    config = save_chat_model(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 300}))
    line = cli.error("generate", "model", "Hi")
    assert "lm_head.weight of shape [257, 64], and its config needs [300, 64]" in line


def test_a_model_that_loads_keeps_its_warnings(cli, tmp_path):
    tiny_model().save_pretrained(save_chat_model(tmp_path / "model"))
    assert "stays dense" in cli("generate", "model", "Hi", "--max-new-tokens", 1).stderr


def _whisper():
    sizes = {"vocab_size": 64, "d_model": 24, "encoder_layers": 1, "decoder_layers": 1}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.WhisperConfig(**sizes, **tokens, decoder_start_token_id=0)
    return transformers.WhisperForConditionalGeneration(config)


def _encoder():
    config = transformers.BertConfig(vocab_size=64, hidden_size=24, num_hidden_layers=1)
    return transformers.BertModel(config)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda: _whisper().bfloat16().save_pretrained("m"), "takes input_features and not a text"),
        (lambda: _encoder().bfloat16().save_pretrained("m"), "BertModel, which cannot generate"),
        (
            lambda: tiny_model(vocab_size=9, pad_token_id=0).bfloat16().save_pretrained("m"),
            "m: cannot generate text: IndexError",
        ),
    ],
    ids=["speech", "encoder", "another model's tokenizer"],
)
def test_a_model_that_cannot_answer_is_one_line(cli, save, cause):
    transformers.logging.disable_progress_bar()
    save()
    tiny_tokenizer().save_pretrained("m")
    assert cause in cli.error("generate", "m", "Hi")
    assert cause in cli.error("serve", "m", "--port", 0)
    assert cause in run("chat", "m", stdin=b"Hi\n", status=1).stderr


def test_a_delta_runs_on_a_base_that_has_moved(cli, tiny, tmp_path, monkeypatch):
    base = save_chat_model(tmp_path / "base", initializer_range=0.1)
    cli("compress", tiny.with_name("model"), "--base", base, "-o", "delta")
    (tmp_path / "far").mkdir()
    moved = base.rename(tmp_path / "far/away")
    assert "base" in cli.error("generate", "delta", "Hi")
    for command in ("generate", "chat"):
        expected = run(command, tiny, "--max-new-tokens", 4, stdin=b"Hi").stdout
        options = "--base", moved, "--max-new-tokens", 4
        assert run(command, "delta", *options, stdin=b"Hi").stdout == expected
    served = []
    monkeypatch.setattr("unweight.serve.run.run_server", lambda *args: served.append(args[2]))
    cli("serve", "delta", "--base", moved, "--port", 0)
    assert served == ["delta"]


def test_reasoning_is_dimmed_and_stays_out_of_stdout(cli, tmp_path, calls):
    folder = str(save_reasoner(tmp_path / "model"))
    result = CliRunner().invoke(main, ["chat", folder], input="A\nB\n", color=True)
    assert result.stdout == "YES\nYES\n" and calls[1][0] == "/A;plan/YES;/B;:"
    assert re.findall("\x1b\\[2m(.*?)\x1b\\[0m", result.stderr) == [*"planplan"]
    report = cli.json("generate", folder, "Hi")
    assert (report["reasoning"], report["text"], report["new_tokens"]) == ("plan", "YES", 10)
    assert "still reasoning" in cli("generate", folder, "Hi", "--max-new-tokens", 3).stderr


def test_a_chat_knows_help_and_exit(tiny, calls):
    result = run("chat", tiny, "--max-new-tokens", 1, stdin=b"/help\n/other\n /exit \nnever\n")
    assert [prompt for prompt, _ in calls] == ["user: /other<end>assistant: <think>"]
    assert [line.split()[0] for line in result.stderr.splitlines()[:3]] == [
        "/clear",
        "/exit",
        "/help",
    ]


def test_a_model_with_no_chat_template_only_continues_a_text(cli, tmp_path, calls):
    bundle = bundle_of(tmp_path, template=None)
    cli("generate", bundle, "Once", "--max-new-tokens", 1)
    assert calls[0][0] == "Once"
    for args in (["generate", bundle, "Once", "--system", "S"], ["chat", bundle]):
        assert "has no chat template" in cli.error(*args)


def test_a_plain_model_and_each_kind_of_bundle_answer_alike(cli, tiny, tmp_path):
    model, base = tiny.with_name("model"), save_chat_model(tmp_path / "base", initializer_range=0.1)
    for purpose in ("inference", "archive"):
        cli("compress", model, "--for", purpose, "-o", purpose)
    cli("compress", model, "--base", base, "-o", "delta")
    answers = {
        run(command, source, "--max-new-tokens", 12, "--exact", stdin=b"Hi").stdout
        for source in (tiny, model, "inference", "archive", "delta")
        for command in ("generate", "chat")
    }
    assert [len(answer) for answer in answers] == [13]


def test_an_answer_ends_at_the_context(cli, tiny, calls):
    assert "cut at the model's context of 160" in cli("generate", tiny, "x" * 130).stderr
    assert calls[0][1].new_tokens == 5


def test_an_answer_has_no_other_limit(cli, tmp_path, monkeypatch):
    save_chat_model(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=200)
    report = cli.json("generate", "model", "Hi")
    assert report["new_tokens"] == 200 - report["prompt_tokens"] > 128
    monkeypatch.setattr(prompts, "context_tokens", lambda config: None)
    monkeypatch.setattr(generation, "DEFAULT_NEW_TOKENS", 3)
    assert "was cut at 3 tokens; set --max-new-tokens" in cli("generate", "model", "Hi").stderr


def test_a_system_message_that_the_template_drops_is_refused(cli, tmp_path):
    save_chat_model(tmp_path / "model", "{{ messages[-1].content }}")
    for args in (["generate", "model", "Hi"], ["chat", "model"]):
        assert "leaves out message 1, the system's" in cli.error(*args, "--system", "S")


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_sampling(tiny, command):
    def answer(*options):
        return run(command, tiny, "--max-new-tokens", 12, *options, stdin=b"Hi\n").stdout

    first, again, other = (answer("--temperature", 1.5, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert answer() == answer("--temperature", 1.5, "--top-p", 0.001) != first


def test_threads(cli, tiny, monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    cli("generate", tiny, "Hi", "--max-new-tokens", 1, "--threads", 7)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    for cores in (3, 8):
        monkeypatch.setattr(text_model, "usable_cores", lambda cores=cores: cores)
        cli("chat", tiny)
    assert asked == [7, 3, 4]


def test_a_chat_keeps_its_history_and_its_cache(tiny, calls):
    lines = b"one\n\nforbidden\n\xff\ntwo\r\n/clear\nthree"
    result = run("chat", tiny, "--system", "S", "--max-new-tokens", 4, stdin=lines, status=1)
    prompts, (first, second, third) = zip(*calls, strict=True)
    assert prompts[1:] == (
        f"system: S<end>user: one<end>assistant: {first.text}<end>user: two<end>assistant: <think>",
        "system: S<end>user: three<end>assistant: <think>",
    )
    assert second.cached_tokens == first.prompt_tokens - len("<think>")
    assert result.stdout.split() == [first.text, second.text, third.text]
    assert result.stderr.count("Not sent") == 2
    assert "stdin: 2 of its messages got no answer" in result.stderr


def test_a_full_context_is_explained(tiny, calls):
    lines = b"x" * 200 + b"\none\ntwo\n/clear\nthree\n"
    notes = run("chat", tiny, stdin=lines, status=1).stderr.splitlines()
    assert notes[0].endswith("Send a shorter message.")
    assert notes[1] == "The context of 160 tokens is full. Type /clear to start a new conversation."
    assert notes[2].startswith("Not sent, as the context is full") and "/clear" in notes[2]
    assert len(calls) == 2
