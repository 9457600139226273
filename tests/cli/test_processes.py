"""generate, chat and serve as processes with pipes, on a store at a path that is not ASCII."""

import subprocess
import sys

import openai
import pytest

import unweight
from unweight.cli import main
from unweight.integrations.transformers.text.load import load_text_model

from chat_models import save_chat_model

pytestmark = pytest.mark.slow

PROMPT = "Grüße, 世界"
TOKENS = 12


@pytest.fixture(scope="module")
def delta(tmp_path_factory):
    folder = tmp_path_factory.mktemp("模型")
    models = [
        save_chat_model(folder / "base", initializer_range=0.1),
        save_chat_model(folder / "é"),
    ]
    main(["store", "add", str(folder / "store"), *map(str, models)], standalone_mode=False)
    return folder / "store" / "é"


@pytest.fixture(scope="module")
def answer(delta):
    """What the native engine answers in this process, from the plain model."""
    text_model = load_text_model(delta.parents[1] / "é")
    text = text_model.generate(text_model.encode_prompt(PROMPT, None), TOKENS, lambda _: None).text
    assert unweight.explain(text_model.model).path == "native" and len(text) == TOKENS
    return text


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_prompt_in_a_pipe(delta, answer, command):
    words = [sys.executable, "-m", "unweight", command, delta, "--max-new-tokens", str(TOKENS)]
    printed = subprocess.check_output(words, input=f"{PROMPT}\n".encode(), timeout=240)
    assert printed.decode().split() == [answer]


def test_serve(delta, answer, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    words = [sys.executable, "-m", "unweight", "serve", delta, "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving é")).split()[-1]
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                chunks = client.chat.completions.create(
                    model="é",
                    messages=[{"role": "user", "content": PROMPT}],
                    max_tokens=TOKENS,
                    temperature=0,
                    stream=True,
                )
                assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
        finally:
            server.terminate()
