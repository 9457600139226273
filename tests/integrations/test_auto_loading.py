"""Each stock loader opens a bundle by its path, and gives what it gives for the original."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import peft
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import unweight
from unweight.torch.weight.parameter import packed_of

from mock_hub import COMMIT
from samples import read_folder
from tensors import assert_same_bits, save_llama, word_tokenizer

IDS = torch.tensor([[1, 50, 7, 15, 3]])
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


@pytest.fixture
def folders(cli):
    """A tiny Llama in ./source and ./bundle."""
    save_llama("source", vocab_size=64, tie_word_embeddings=False, pad_token_id=0)
    word_tokenizer(chat_template=TEMPLATE).save_pretrained("source")
    cli("compress", "source", "-o", "bundle")
    return "bundle", "source"


@pytest.fixture
def enabled(folders, stock_loaders_restored):
    unweight.enable_auto_loading()
    return folders


def is_compressed(model):
    return any(map(packed_of, model.parameters()))


@torch.no_grad()
def assert_near(ours, theirs):
    assert isinstance(ours, type(theirs)) and is_compressed(ours) and not is_compressed(theirs)
    torch.testing.assert_close(ours(IDS)[0], theirs(IDS)[0], atol=0.03, rtol=0.03)


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
def test_without_the_call_it_is_an_error(folders, kind):
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        kind.from_pretrained("bundle")


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForCausalLM, transformers.LlamaModel])
def test_the_class_that_was_asked_for(enabled, kind):
    unweight.enable_auto_loading()
    options = {"revision": "main", "attn_implementation": "eager", "rms_norm_eps": 0.01}
    ours, theirs = (kind.from_pretrained(Path(folder), **options) for folder in enabled)
    assert (ours.name_or_path, ours.config.rms_norm_eps) == ("bundle", 0.01)
    assert_near(ours, theirs)


def test_a_new_head_is_dense_and_trains(enabled):
    model = AutoModelForSequenceClassification.from_pretrained("bundle", num_labels=3)
    assert type(model.score) is torch.nn.Linear and is_compressed(model.model)
    model(IDS, labels=torch.tensor([2])).loss.backward()
    assert model.score.weight.grad.shape == (3, 64) and model.score.weight.grad.any()


def test_from_the_hub(enabled, mock_hub):
    for name in enabled:
        mock_hub.repos[f"org/{name}"] = read_folder(Path(name)) | {"model.onnx": b"x"}
    assert_near(*(AutoModel.from_pretrained(f"org/{name}", revision=COMMIT) for name in enabled))
    assert is_compressed(unweight.from_pretrained("org/source", revision="v2"))
    assert "model.onnx" not in mock_hub.downloads


def test_pipeline(enabled):
    ours, theirs = (transformers.pipeline("text-generation", folder) for folder in enabled)
    assert_near(ours.model, theirs.model)
    options = {"max_new_tokens": 2, "do_sample": False}
    assert ours("w5 w6", **options) == theirs("w5 w6", **options)


@pytest.mark.parametrize("kind", [peft.AutoPeftModelForCausalLM, AutoModelForCausalLM])
def test_an_adapter_that_names_a_bundle(enabled, kind):
    for folder in enabled:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM")
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
        model.save_pretrained(f"for-{folder}")
    ours, theirs = (kind.from_pretrained(f"for-{folder}") for folder in enabled)
    assert_near(ours, theirs)
    assert not torch.allclose(ours(IDS)[0], unweight.from_pretrained("bundle")(IDS)[0], atol=0.06)


def with_peft(name):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("bundle"), name)


def swapped_in(name):
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("bundle"), config).eval()
    peft.utils.hotswap.hotswap_adapter(model, name, "default")
    return model


def with_transformers(name):
    model = AutoModelForCausalLM.from_pretrained("bundle")
    model.load_adapter(name)
    return model


ADAPTER_LOADERS = [
    peft.AutoPeftModelForCausalLM.from_pretrained,
    AutoModelForCausalLM.from_pretrained,  # Its base is a plain folder.
    with_peft,
    swapped_in,
    with_transformers,
]


@pytest.mark.parametrize("place", ["", "org/"], ids=["folder", "hub"])
@torch.no_grad()
def test_the_bundle_of_an_adapter(enabled, cli, mock_hub, place, monkeypatch):
    # PEFT looks for a tokenizer through a client that keeps the real Hub's address.
    monkeypatch.setattr("peft.auto.check_file_exists_on_hf_hub", lambda **_: False)
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM")
    base = AutoModelForCausalLM.from_pretrained("source")
    without = base(IDS).logits
    peft.get_peft_model(base, config).save_pretrained("adapter")
    cli("compress", "adapter", "-o", "packed")
    mock_hub.repos["org/packed"] = read_folder(Path("packed"))
    for load in ADAPTER_LOADERS:
        logits = load(f"{place}packed")(IDS).logits
        assert_same_bits(logits, load("adapter")(IDS).logits)
        assert not torch.allclose(logits, without, atol=0.06)


@pytest.mark.parametrize("has_dense_module", [False, True])
def test_sentence_transformers(enabled, cli, has_dense_module):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    made = SentenceTransformer("source")
    if has_dense_module:
        made.append(Dense(64, 16).bfloat16())
    made.save("embedder")
    cli("compress", "embedder", "-o", "embedder-bundle")
    ours, theirs = SentenceTransformer("embedder-bundle"), SentenceTransformer("embedder")
    assert is_compressed(ours)
    vectors = [model.encode(["w3 w4", "w9"], convert_to_tensor=True) for model in (ours, theirs)]
    torch.testing.assert_close(*vectors, atol=0.03, rtol=0.03)


def test_lm_eval(enabled):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    requests = [Instance("loglikelihood", {}, ("w3 w4", " w9 w10"), 0)]
    ours, theirs = (HFLM(folder, device="cpu") for folder in enabled)
    assert is_compressed(ours.model)
    scores = [model.loglikelihood(requests)[0][0] for model in (ours, theirs)]
    assert scores[0] == pytest.approx(scores[1], abs=0.1)


SERVE = """
import unweight
from transformers.cli.transformers import main

unweight.enable_auto_loading()
if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
def test_transformers_serve(folders):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    Path("run.py").write_text(SERVE)
    command = [sys.executable, "run.py", "serve", "bundle", "--device", "cpu", *address]
    server = subprocess.Popen(command, env=os.environ | quiet, start_new_session=True)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    messages, reply = [{"role": "user", "content": "w5 w6"}], None
    try:
        while reply is None and server.poll() is None:
            try:
                reply = client.chat.completions.create(
                    model="bundle", messages=messages, max_tokens=3, temperature=0
                )
            except openai.APIConnectionError:
                time.sleep(0.2)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # It loads the model in a child.
        server.wait()
    tokens = unweight.from_pretrained("bundle").generate(torch.tensor([[5, 6]]), max_new_tokens=3)
    expected = word_tokenizer().decode(tokens[0, 2:], skip_special_tokens=True)
    assert reply.choices[0].message.content == expected


def test_a_missing_weight_is_still_an_error(enabled, cli):
    config = Path("source/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    cli("compress", "source", "-o", "bundle", "--force")
    with pytest.raises(unweight.UnweightError, match=r"has no model\.layers\.2\."):
        AutoModelForCausalLM.from_pretrained("bundle")
