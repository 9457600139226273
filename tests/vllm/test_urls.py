"""Bundles and steps in a bucket."""

import math
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

import unweight

from engines import BUNDLE, PACKED, TRANSFER, assert_agree, engine, scores, stock_scores, tiny_model


@pytest.fixture
def models(monkeypatch, tmp_path):
    """The folder that is served as s3://models. vLLM cannot start in one process with moto."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import s3fs

    from link import Link, serving

    s3fs.S3FileSystem.clear_instance_cache()
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)
    link = Link(delay_seconds=0)
    link.bytes_per_second.value = math.inf
    with mock.patch.dict(os.environ), serving(tmp_path, link):
        yield tmp_path / "models"


def test_a_bundle_at_a_web_address(models, llama, llama_scores):
    unweight.compress(llama, models / "b")
    url = f"{os.environ['AWS_ENDPOINT_URL']}/models/b"
    with engine(f"{url}?sig=secret", **BUNDLE, **PACKED) as llm:
        assert_agree(scores(llm), llama_scores)
        assert llm.llm_engine.model_config.served_model_name == url


def test_an_engine_starts_and_is_updated_from_a_bucket(models, llama, llama_scores, tmp_path):
    unweight.compress(llama, models / "b")
    other = tiny_model(tmp_path / "other", "llama", seed=1, attention_bias=True)
    expected, sender = stock_scores(other), unweight.WeightSender(models / "steps")
    for folder in (llama, other):
        step = sender.send(unweight.iter_tensors(folder))
    with engine("s3://models/b", **BUNDLE, **TRANSFER) as llm:
        assert torch.equal(scores(llm), llama_scores)
        llm.init_weight_transfer_engine({"init_info": {}})
        llm.start_weight_update()
        llm.update_weights({"update_info": {"path": f"s3://models/steps/{step.name}"}})
        llm.finish_weight_update()
        assert torch.equal(scores(llm), expected)
