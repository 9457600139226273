"""SmolLM2-135M-Instruct, offline and through `vllm serve`, against stock vLLM."""

import psutil
import pytest
from vllm import SamplingParams
from vllm.model_executor.model_loader import BaseModelLoader

from unweight.checkpoint import hub
from unweight.torch.weight.parameter import packed_of

from engines import BUNDLE, PACKED, compress, engine, model_of, scores, served_scores, server
from samples import REAL_MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = "Lossless compression gives back every bit, so a model's weights are just what they were."


@pytest.fixture(scope="module", params=["folder", "bundle"])
def model(request, folder, tmp_path_factory):
    """The path and the options that load it packed."""
    if request.param == "folder":
        return folder, PACKED
    return compress(folder, tmp_path_factory.mktemp("real") / "bundle"), PACKED | BUNDLE


@pytest.fixture(scope="module")
def folder():
    return hub.locate(REAL_MODEL).path


def answer(llm):
    (result,) = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    return result.outputs[0].text


@pytest.fixture(scope="module")
def stock(folder):
    """The tokens of `TEXT`, their log-probabilities, and the answer to `QUESTION`."""
    with engine(folder, skip_tokenizer_init=False) as llm:
        tokens = llm.get_tokenizer().encode(TEXT)
        return tokens, scores(llm, [tokens]), answer(llm)


def assert_agree(found, expected):
    """This model's largest logits are between 16 and 32, where BF16 has steps of 1/8."""
    error = (found - expected).abs()
    assert error.max() <= 3 / 8 and error.mean() <= 1 / 8


@pytest.fixture
def growth(monkeypatch):
    """How much each load adds to the resident memory, by which vLLM sizes a CPU's KV cache."""
    found, load = [], BaseModelLoader.load_model

    def measured(*arguments, **named):
        before = psutil.Process().memory_info().rss
        model = load(*arguments, **named)
        found.append(psutil.Process().memory_info().rss - before)
        return model

    monkeypatch.setattr(BaseModelLoader, "load_model", measured)
    return found


def test_offline(model, stock, growth):
    (path, options), (tokens, expected, text) = model, stock
    with engine(path, skip_tokenizer_init=False, **options) as llm:
        assert_agree(scores(llm, [tokens]), expected)
        assert answer(llm) == text and "Paris" in text
        weights = list(model_of(llm).parameters())
        held = sum((packed_of(weight) or weight).nbytes for weight in weights)
        dense = 2 * sum(weight.numel() for weight in weights)
        assert held <= 0.77 * dense and growth[0] <= 0.85 * dense


def test_served(model, stock, tmp_path):
    tokens, expected, text = stock
    with server(*model, tmp_path) as client:
        usual = {"model": "smol", "temperature": 0}
        reply = client.chat.completions.create(messages=QUESTION, max_tokens=8, **usual)
        assert reply.choices[0].message.content == text
        assert_agree(served_scores(client, tokens), expected)
