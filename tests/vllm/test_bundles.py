import pytest
import torch

from engines import (
    BUNDLE,
    PACKED,
    assert_agree,
    compress,
    edited,
    engine,
    model_of,
    packed_names,
    scores,
    stock_scores,
)
from mock_hub import MockHub


@pytest.mark.parametrize("purpose", ["distribution", "inference", "archive"])
def test_alone_it_loads_dense(llama, llama_scores, purpose, tmp_path):
    with engine(compress(llama, tmp_path / "bundle", "--for", purpose), **BUNDLE) as llm:
        assert torch.equal(scores(llm), llama_scores)
        assert not packed_names(llm)


def test_experts_are_packed_from_a_bundle(moe, moe_scores, tmp_path):
    bundle = compress(moe, tmp_path / "bundle", "--for", "inference")
    with engine(bundle, **BUNDLE, **PACKED) as llm:
        assert_agree(scores(llm), moe_scores)
        assert any(name.endswith("w13_weight") for name in packed_names(llm))


def test_a_delta_whose_base_has_moved(llama, llama_scores, tmp_path):
    base = edited(llama, tmp_path / "base", lambda tensors: tensors["lm_head.weight"].mul_(1.01))
    delta = compress(llama, tmp_path / "delta", "--base", base)
    settings = {"base": str(base.rename(tmp_path / "moved"))}
    with engine(delta, model_loader_extra_config=settings, **BUNDLE, **PACKED) as llm:
        assert_agree(scores(llm), llama_scores)


def test_a_merged_adapter(llama, llama_scores, tmp_path):
    def subtract_an_update(tensors):
        for weight in (weight for weight in tensors.values() if weight.dim() == 2):
            weight -= 0.005 * torch.randn(len(weight), 2) @ torch.randn(2, weight.shape[1])

    base = edited(llama, tmp_path / "base", subtract_an_update)
    delta = compress(llama, tmp_path / "delta", "--base", base)
    assert b'"terms"' in (delta / "unweight.json").read_bytes()
    with engine(delta, **BUNDLE, **PACKED) as llm:
        assert_agree(scores(llm), llama_scores)


def test_a_bundle_on_the_hub(llama, llama_scores, tmp_path, monkeypatch):
    bundle, hub = compress(llama, tmp_path / "bundle"), MockHub()
    hub.repos["org/tiny"] = {file.name: file.read_bytes() for file in bundle.iterdir()}
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
    monkeypatch.setattr("vllm.transformers_utils.repo_utils._hf_api", None)
    try:
        with engine("org/tiny", revision="v2", **BUNDLE, **PACKED) as llm:
            assert_agree(scores(llm), llama_scores)
    finally:
        hub.stop()
    assert set(hub.downloads) == set(hub.repos["org/tiny"])


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_head_that_the_config_calls_tied(moe, moe_scores, tmp_path, is_copy):
    def add_head(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = embedding.clone() if is_copy else embedding.flip(0)

    folder = edited(moe, tmp_path / "model", add_head)
    expected = moe_scores if is_copy else stock_scores(folder)
    with engine(compress(folder, tmp_path / "bundle"), **BUNDLE, **PACKED) as llm:
        assert_agree(scores(llm), expected)
        model = model_of(llm)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_copy
