"""Each engine here starts two worker processes, which get our config by pickle."""

import re

import pytest
import torch

from engines import (
    BUNDLE,
    PACKED,
    TRANSFER,
    Trainer,
    assert_agree,
    compress,
    engine,
    scores,
    update,
)


def assert_updates(llm, trainer):
    """In the end the engine is sent the weights that it was started on."""
    fresh, start = scores(llm), trainer.send_with({})
    update(llm, trainer.step())
    moved = scores(llm)
    assert (moved - fresh).abs().mean() > 0.05
    trainer.step()
    # In a pipeline, only the first rank can tell.
    with pytest.raises(RuntimeError, match=r"lacks model\.layers\.0\.input_layernorm"):
        update(llm, trainer.send_with({"model.layers.0.input_layernorm.weight": None}))
    assert torch.equal(scores(llm), moved)
    update(llm, start)
    assert torch.equal(scores(llm), fresh)


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {"tensor_parallel_size": 2}),
        ("moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("moe", {"pipeline_parallel_size": 2}),
    ],
    ids=["tensor", "expert", "pipeline"],
)
def test_two_ranks(request, tmp_path, capfd, family, options):
    trainer = Trainer(request.getfixturevalue(family), tmp_path)
    bundle = compress(trainer.model, tmp_path / "bundle")
    expected = request.getfixturevalue(f"{family}_scores")
    with engine(bundle, **options, **BUNDLE, **PACKED, **TRANSFER) as llm:
        # A pipeline's buffers are made in a warm-up, which vLLM leaves out on a CPU.
        llm.collective_rpc("execute_dummy_batch")
        assert_agree(scores(llm), expected)
        assert_updates(llm, trainer)
    log = capfd.readouterr().out
    assert "cannot compare its experts" not in log
    shares = re.findall(r"([\d.]+)% of their dense size", log)
    assert len(shares) == 2 and all(float(share) < 78 for share in shares)
