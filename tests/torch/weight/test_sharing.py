"""Whoever shares a model's memory holds all of the old model or all of the new one."""

import pickle
from multiprocessing.reduction import ForkingPickler

import peft
import pytest
import torch
from torch import nn

import unweight


def dense(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 64)))
    for tensor in model.state_dict().values():
        tensor.add_(seed)
    return model.bfloat16()


def which(state):
    """The seed of the one model whose tensors these all are, or None."""
    for seed in range(2):
        if all(torch.equal(state[name], t) for name, t in dense(seed).state_dict().items()):
            return seed
    return None


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def load(model):
    model.load_state_dict(dense(1).state_dict())


def copy_each(model):
    for old, new in zip(model.state_dict().values(), dense(1).state_dict().values(), strict=True):
        old.copy_(new)


@pytest.fixture
def model():
    return unweight.compress_model(dense(0))


@pytest.mark.parametrize("write", [load, copy_each])
def test_a_state_dict_follows_its_model_as_a_dense_one_does(model, write):
    state = model.state_dict()
    write(model)
    assert which(state) == 1 and model[1].packed


@pytest.mark.parametrize("write", [load, copy_each])
def test_a_state_dict_from_before_compression_keeps_the_old_model(write):
    model = dense(0)
    state = model.state_dict()
    write(unweight.compress_model(model))
    assert (which(state), which(model.state_dict())) == (0, 1)


@pytest.mark.parametrize("write", [load, copy_each])
@pytest.mark.parametrize("writer", range(2))
def test_a_write_stays_whole_in_its_process(model, write, writer):
    both = model, sent(model)
    write(both[writer])
    assert [which(each.state_dict()) for each in both] == [writer == 0, writer == 1]
    assert all(each[1].packed for each in both)


def test_a_state_dict_in_another_process_keeps_the_old_model(model):
    state = sent(model.state_dict())
    load(model)
    assert (which(state), which(model.state_dict())) == (0, 1)


def test_adapters_stay_shared(model):
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["1"]))
    twin = sent(model)
    model.base_model.model[1].lora_B.default.weight.data.fill_(3)
    assert twin.base_model.model[1].lora_B.default.weight.unique().item() == 3


def test_a_shared_model_refuses_before_anything_is_written(model):
    twin = sent(model.share_memory())
    with pytest.raises(unweight.UnweightError, match="other processes would miss"):
        load(model)
    assert which(model.state_dict()) == which(twin.state_dict()) == 0
    load(unweight.decompress_model(model))
    assert (which(twin.state_dict()), which(model.state_dict())) == (0, 1)


def test_tensors_that_overlap_still_do():
    model = dense(0)
    model.whole = nn.Parameter(torch.zeros(8))
    model.half_of_it = model.whole.data[4:]
    unweight.compress_model(model).whole.data.fill_(2)
    assert model.half_of_it.tolist() == [2] * 4
