"""Each step that `send` returns can be read by a receiver that has seen no other."""

import shutil

import pytest
import torch

from unweight import UnweightError, WeightReceiver, WeightSender
from unweight.sync.steps import Step, folder_at


def weights(step):
    values = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    values[step] = 0
    return {"w": values.bfloat16()}


def replace_by_another_run(paths):
    shutil.rmtree(paths[0].parent)
    other = WeightSender(paths[0].parent)
    assert [other.send(weights(step + 9)) for step in range(3)] == paths


LOSSES = {
    "the whole step": lambda paths: shutil.rmtree(paths[0]),
    "a step between": lambda paths: shutil.rmtree(paths[1]),
    "the last step": lambda paths: shutil.rmtree(paths[2]),
    "a container": lambda paths: next(paths[2].glob("*.safetensors")).unlink(),
    "the folder": lambda paths: shutil.rmtree(paths[0].parent),
    "all, to another run": replace_by_another_run,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_is_whole_if_one_that_it_would_need_is_gone(tmp_path, loss):
    sender = WeightSender(tmp_path / "steps")
    LOSSES[loss]([sender.send(weights(step)) for step in range(3)])
    for step in (3, 4):
        path = sender.send(weights(step))
        assert bool(Step(folder_at(path)).follows) == (step == 4)
        assert torch.equal(WeightReceiver().receive(path)["w"], weights(step)["w"])


def test_the_steps_before_a_whole_one_are_not_needed(tmp_path):
    sender = WeightSender(tmp_path)
    first = sender.send(weights(0))
    sender.send(weights(1), whole=True)
    shutil.rmtree(first)
    assert Step(folder_at(sender.send(weights(2)))).follows


@pytest.mark.parametrize(
    "tensors",
    [
        {"": torch.ones(3), "é/../\0\n😀": torch.zeros(3), '"data_offsets"': torch.ones(2)},
        {"only": torch.ones(0, 1 << 40)},
        {"deep": torch.ones([1] * 64)},
    ],
    ids=["names", "empty", "dimensions"],
)
def test_odd_tensors_are_received(tmp_path, tensors):
    sender = WeightSender(tmp_path)
    for _ in range(2):
        found = WeightReceiver().receive(sender.send(tensors))
        assert found.keys() == tensors.keys()
        assert all(torch.equal(found[name], tensors[name]) for name in tensors)


@pytest.mark.parametrize(
    "tensors, limit, cause",
    [
        ({"\udc80": torch.ones(1)}, None, "no such name"),
        ({"deep": torch.ones([1] * 65)}, None, "more than 64 dimensions"),
        (weights(0) | {"x": torch.ones(1)}, "checkpoint.header.MAX_TENSORS", "tensors, the limit"),
        (weights(0), "sync.sender.MAX_HEADER_BYTES", "its header is over"),
        (weights(0), "bundle.manifest.MAX_MANIFEST_BYTES", "its manifest is larger"),
    ],
)
def test_a_step_beyond_a_readers_limits_is_refused(tmp_path, monkeypatch, tensors, limit, cause):
    if limit:
        monkeypatch.setattr(f"unweight.{limit}", 1)
    with pytest.raises(UnweightError, match=cause):
        WeightSender(tmp_path).send(tensors)
    assert not list(tmp_path.iterdir())
