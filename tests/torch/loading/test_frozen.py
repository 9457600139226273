"""A backward pass warns once if it passes by the frozen matrices of a model that nobody set up."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
from torch import nn

import unweight

from tensors import normal

X = normal(2, 64)


@pytest.fixture
def model():
    layers = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)
    return unweight.compress_model(nn.Sequential(*layers).bfloat16())


def warnings_of(model, caplog):
    for _ in range(2):
        model(X).square().sum().backward()
    return [message for message in caplog.messages if "frozen" in message]


def with_new_head(model):
    return unweight.compress_model(nn.Sequential(model, nn.Linear(64, 2))).bfloat16()


SILENT_LOSSES = {
    "as loaded": lambda model: model,
    "copied": copy.deepcopy,
    "pickled": lambda model: pickle.loads(pickle.dumps(model)),
    "cast": lambda model: model.float().bfloat16(),
    "partly frozen": lambda model: (model[0].requires_grad_(False), model)[1],
    "with a dense head": with_new_head,
}


@pytest.mark.parametrize("prepare", SILENT_LOSSES.values(), ids=SILENT_LOSSES)
def test_it_warns_once_with_the_cure(model, prepare, caplog):
    (message,) = warnings_of(prepare(model), caplog)
    assert "requires_grad_(True)" in message and "LoRA" in message


def test_it_counts_what_is_trained(model, caplog):
    assert "only 256 of 8,448 weights" in warnings_of(model, caplog)[0]


def adapted(kind, **options):
    return lambda model: peft.get_peft_model(model, kind(**options))


CHOICES = {
    "all": lambda model: model.requires_grad_(),
    "one matrix": lambda model: (model[2].requires_grad_(), model)[1],
    "one matrix, copied": lambda model: copy.deepcopy((model[2].requires_grad_(), model)[1]),
    "decompressed": unweight.decompress_model,
    "LoRA": adapted(peft.LoraConfig, target_modules=["0"]),
    "LoRA and biases": adapted(peft.LoraConfig, target_modules=["0"], bias="all"),
    "LoRA, then compressed": lambda model: unweight.compress_model(
        CHOICES["LoRA and biases"](model)
    ),
    "norm tuning": adapted(peft.LNTuningConfig, target_modules=["1"]),
    "VeRA": adapted(peft.VeraConfig, target_modules=["0"]),
    "an adapter by hand": lambda model: model.append(nn.Linear(64, 64).bfloat16()),
}


@pytest.mark.filterwarnings("ignore:Unsupported layer type")  # PEFT says so of any norm.
@pytest.mark.parametrize("choose", CHOICES.values(), ids=CHOICES)
def test_a_choice_of_what_to_train_is_quiet(model, choose, caplog):
    assert not warnings_of(choose(model), caplog)


def test_a_gradient_of_the_input_is_quiet(model, caplog):
    x = X.clone().requires_grad_()
    torch.autograd.grad(model(x).sum(), x)
    assert not caplog.messages


@torch.inference_mode()
def test_it_keeps_nothing_alive():
    model = unweight.compress_model(nn.Sequential(nn.Linear(64, 64)).bfloat16())
    payload = weakref.ref(model[0].packed.payloads[0])
    gc.disable()
    try:
        del model
        assert payload() is None
    finally:
        gc.enable()
