"""The whole job on a trained model, which is fetched from the Hub on the first run."""

import filecmp
import re

import pytest
import torch
import transformers

import unweight
from unweight.integrations.transformers.text import logits
from unweight.plans import AUTO

from samples import REAL_MODEL
from tensors import assert_same_bits

LARGEST_SHARE = {"distribution": 0.668, "inference": 0.760}


def test_compress_verify_restore_and_generate(cli, real_model, purpose, tmp_path):
    report = cli.json("compress", REAL_MODEL, "--for", purpose, "-o", "bundle")
    assert report["bundle_bytes"] <= LARGEST_SHARE[purpose] * report["source_bytes"]
    cli("verify", "bundle", REAL_MODEL)
    cli("decompress", "bundle", "-o", "restored")
    for file in report["files"]:
        assert filecmp.cmp(real_model / file["path"], tmp_path / "restored" / file["path"], False)

    result = cli("generate", "bundle", "What is the capital of France?", "--max-new-tokens", 12)
    assert "Paris" in result.stdout
    assert "tokens/s" in result.stderr

    ids = transformers.AutoTokenizer.from_pretrained("bundle")("Once upon a time").input_ids
    original = transformers.AutoModelForCausalLM.from_pretrained(real_model)
    for resident, max_bits in (("palette", 12.2), ("huffman", 11.0)):
        exact = unweight.from_pretrained("bundle", resident, exact=True)
        assert 8 * exact.get_memory_footprint() <= max_bits * original.num_parameters()
        with torch.no_grad():
            assert_same_bits(
                exact(torch.tensor([ids])).logits, original(torch.tensor([ids])).logits
            )


@torch.no_grad()
def test_fused_logits_are_nearer_to_fp32_than_those_of_bf16_are(real_model):
    """Their distance from BF16's is mostly torch's own rounding, which varies by processor."""
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model)
    ids = transformers.AutoTokenizer.from_pretrained(real_model)(logits.TEXT, return_tensors="pt")
    theirs, expected = model(**ids).logits, model.float()(**ids).logits
    model = unweight.compress_model(transformers.AutoModelForCausalLM.from_pretrained(real_model))
    assert (model(**ids).logits - expected).norm() < (theirs - expected).norm()


def test_verify_logits(cli, real_model, monkeypatch):
    cli("compress", real_model, "--for", "inference", "-o", "bundle")
    cli("verify", "bundle", "--logits", status=2)
    monkeypatch.setattr(logits, "TEXT", logits.TEXT[:120])
    text = cli("verify", "bundle", real_model, "--logits").stdout
    assert re.search(r"exact +100.0% +[\d.]+ +identical\nfused +[\d.]+% +[\d.]+ +[\d.]+\n", text)

    monkeypatch.setattr(unweight.Linear, "choice_for", lambda *_: AUTO)  # It breaks exact mode.
    report = cli.json("verify", "bundle", real_model, "--logits", status=1)
    assert "in exact mode its logits differ" in report["error"]
    fused = report["logits"]["fused"]
    assert fused["top1_agreement"] > 0.85
    assert fused["perplexity"] == pytest.approx(report["logits"]["source_perplexity"], rel=0.05)
