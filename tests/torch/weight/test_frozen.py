"""An optimizer step trains what it would in the dense model, or raises and changes nothing."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
from torch import nn

import unweight
from unweight.torch.weight.parameter import packed_of

from tensors import assert_same_bits, normal

X = normal(2, 64)


def dense_model(bias=True):
    torch.manual_seed(0)
    middle = nn.LayerNorm(64) if bias else nn.Tanh()
    return nn.Sequential(nn.Linear(64, 64, bias), middle, nn.Linear(64, 64, bias)).bfloat16()


@pytest.fixture
def model():
    return unweight.compress_model(dense_model(), exact=True)


def everything(model):
    return list(model.parameters())


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def step(model, parameters, x=X):
    optimizer = torch.optim.SGD(parameters, lr=1)
    model(x).square().sum().backward()
    optimizer.step()


def assert_refused(model, parameters, x=X):
    before = [p.detach().clone() for p in model.parameters()]
    with pytest.raises(unweight.UnweightError, match=r"weight: is frozen.*requires_grad_\(True\)"):
        step(model, parameters, x)
    for parameter, old in zip(model.parameters(), before, strict=True):
        assert_same_bits(parameter, old)


def after(change):
    def prepare(model):
        change(model)
        return model

    return prepare


def reload(model, **options):
    model.load_state_dict(dense_model().state_dict(), **options)


LOSSES = {
    "as loaded": lambda model: model,
    "copied": copy.deepcopy,
    "pickled": lambda model: pickle.loads(pickle.dumps(model)),
    "cast": lambda model: model.float().bfloat16(),
    "reloaded": after(reload),
    "given a tensor": after(lambda m: [setattr(m[i], "weight", normal(64, 64)) for i in (0, 2)]),
    "partly frozen": after(lambda model: model[0].requires_grad_(False)),
    "partly trainable": after(lambda model: model[2].requires_grad_()),
    "with a new head": lambda model: nn.Sequential(model, nn.Linear(64, 2).bfloat16()),
    "a lone layer": lambda _: unweight.Linear.from_linear(dense_model()[0]),
    "with no bias or norm": lambda _: nn.Sequential(
        unweight.compress_model(dense_model(bias=False)), nn.Linear(64, 2, False).bfloat16()
    ),
}


@pytest.mark.parametrize("pick", [everything, trainable])
@pytest.mark.parametrize("prepare", LOSSES.values(), ids=LOSSES)
def test_a_step_that_would_pass_by_a_matrix_is_refused(model, prepare, pick):
    model = prepare(model)
    assert_refused(model, pick(model))


@pytest.mark.parametrize("pick", [everything, trainable])
def test_an_embedding_under_a_dense_head(pick):
    table = unweight.compress_model(nn.Embedding(9, 64).bfloat16())
    model = nn.Sequential(table, nn.Linear(64, 2).bfloat16())
    assert_refused(model, pick(model), torch.tensor([1, 8]))


def test_a_step_with_a_closure(model):
    optimizer, before = torch.optim.LBFGS(trainable(model)), model[1].weight.clone()

    def closure():
        loss = model(X).square().sum()
        loss.backward()
        return loss

    with pytest.raises(unweight.UnweightError, match="is frozen"):
        optimizer.step(closure)
    assert_same_bits(model[1].weight, before)


def test_an_optimizer_from_before_compression():
    model = dense_model()
    parameters = everything(model)
    with pytest.raises(unweight.UnweightError, match="make the optimizer after"):
        step(unweight.compress_model(model), parameters)


def adapted(kind, **options):
    return lambda model: peft.get_peft_model(model, kind(**options))


@torch.no_grad()
def rewrite(model):
    for parameter in model.parameters():
        parameter.mul_(2)


CHOICES = {
    "all": lambda model: model.requires_grad_(),
    "one layer": after(lambda model: model.requires_grad_(False)[2].requires_grad_()),
    "no matrix": after(lambda m: [setattr(m[i].weight, "requires_grad", False) for i in (0, 2)]),
    "decompressed": unweight.decompress_model,
    "written to": after(rewrite),
    "assigned": after(lambda model: reload(model, assign=True)),
    "LoRA": adapted(peft.LoraConfig, target_modules=["0"]),
    "LoRA and biases": adapted(peft.LoraConfig, target_modules=["0"], bias="all"),
    "norm tuning": adapted(peft.LNTuningConfig, target_modules=["1"]),
    "VeRA": adapted(peft.VeraConfig, target_modules=["0"]),
    "a head by hand": lambda m: m.requires_grad_(False).append(nn.Linear(64, 64).bfloat16()),
}


@pytest.mark.filterwarnings("ignore:Unsupported layer type")  # PEFT says so of any norm.
@pytest.mark.parametrize("pick", [everything, trainable])
@pytest.mark.parametrize("choose", CHOICES.values(), ids=CHOICES)
def test_a_choice_trains_what_it_trains_when_dense(model, choose, pick):
    results = []
    for each in (model, dense_model()):
        torch.manual_seed(1)
        each = choose(each)
        step(each, pick(each))
        results.append(everything(each))
    for ours, theirs in zip(*results, strict=True):
        assert ours.requires_grad == theirs.requires_grad
        torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)


def test_an_optimizer_may_hold_only_norms_an_input_or_a_head(model):
    before = model[1].weight.clone()
    step(model, model[1].parameters())
    assert not torch.equal(model[1].weight, before)
    assert trainable(model)  # As a count of them would, this reads every `requires_grad`.
    x, head = nn.Parameter(X.clone()), nn.Linear(64, 2).bfloat16()
    step(model, [x], x)
    assert not torch.equal(x, X)
    step(nn.Sequential(model, head), head.parameters())
    assert model[0].packed and model[2].packed


def test_a_teacher_does_not_disturb_its_student(model):
    student = dense_model()
    optimizer = torch.optim.SGD([*trainable(student), *everything(model)], lr=1)
    with torch.no_grad():
        target = 2 * model(X)
    (student(X) - target).square().sum().backward()
    optimizer.step()
    assert not torch.equal(student[0].weight, dense_model()[0].weight)


def test_decompressing_keeps_what_the_user_froze():
    model = dense_model().append(nn.Linear(64, 64).bfloat16())
    model[0].weight.requires_grad_(False)
    unweight.compress_model(model)[2].weight.requires_grad = False
    for each in (copy.deepcopy(model), model):
        unweight.decompress_model(each)
        assert [each[i].weight.requires_grad for i in (0, 2, 3)] == [False, False, True]
        assert not any(map(packed_of, each.parameters()))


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
