"""The whole job on a trained model, which is fetched from the Hub on the first run."""

import filecmp

import pytest
import torch
import transformers

import unweight
from unweight.bundle import hub

from tensors import assert_same_bits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGEST_SHARE = {"distribution": 0.668, "inference": 0.760}


@pytest.fixture(scope="module")
def source():
    try:
        return hub.locate(MODEL).path
    except unweight.UnweightError as error:
        pytest.skip(f"the model cannot be fetched: {error}")


def test_compress_verify_restore_and_generate(cli, source, purpose, tmp_path):
    report = cli.json("compress", MODEL, "--for", purpose, "-o", "bundle")
    assert report["bundle_bytes"] <= LARGEST_SHARE[purpose] * report["source_bytes"]
    cli("verify", "bundle", MODEL)
    cli("decompress", "bundle", "-o", "restored")
    for file in report["files"]:
        assert filecmp.cmp(source / file["path"], tmp_path / "restored" / file["path"], False)

    result = cli("generate", "bundle", "What is the capital of France?", "--max-new-tokens", 12)
    assert "Paris" in result.stdout
    assert "tokens/s" in result.stderr

    ids = transformers.AutoTokenizer.from_pretrained("bundle")("Once upon a time").input_ids
    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    exact = unweight.from_pretrained("bundle", exact=True)
    with torch.no_grad():
        assert_same_bits(exact(torch.tensor([ids])).logits, original(torch.tensor([ids])).logits)
