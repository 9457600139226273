"""Whatever is done to a compressed weight gives what it gives on a frozen dense one."""

import copy
import gc
import pickle
import weakref

import accelerate
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import unweight
from unweight.plans import AUTO
from unweight.torch.weight import ops
from unweight.torch.weight.parameter import packed_of

from samples import with_outliers
from tensors import assert_same_bits, dense_linear, normal

X = normal(3, 200)
OTHER = normal(70, 200)


@pytest.fixture
def pair():
    dense = dense_linear(with_outliers(70, 200), bias=True)
    dense.weight.requires_grad_(False)
    return dense, unweight.Linear.from_linear(dense, exact=True)


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.delattr("unweight.torch.backends.cpu.decode_rows")


def test_it_is_a_frozen_parameter_that_describes_itself_for_free(pair, no_decoding):
    dense, layer = pair
    assert [n for n, _ in layer.named_parameters()] == [n for n, _ in dense.named_parameters()]
    weight = layer.weight
    assert isinstance(weight, nn.Parameter) and weight.is_leaf and not weight.requires_grad
    assert (weight.shape, weight.dtype, weight.device.type) == ((70, 200), torch.bfloat16, "cpu")
    assert weight.T[3:].shape == (197, 70) and weight.new_zeros(2).dtype == torch.bfloat16
    assert "palette" in repr(weight) and "palette" in repr(layer)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.double().float()):
        assert twin.packed.nbytes == layer.packed.nbytes


READS = {
    "slice": lambda w: w[3:9, ::7],
    "pieces": lambda w: torch.cat([*w.chunk(3, 1)][::-1], 1),
    "rows": lambda w: torch.stack(list(w)),
    "bits": lambda w: torch.tensor(w.view(torch.int16).numpy()),
    "list": lambda w: torch.tensor(w.tolist()),
    "formatted": lambda w: torch.tensor(float(f"{w[1, 2]:.3f}")),
    "product": lambda w: F.linear(X, w),
    "look-up": lambda w: F.embedding(torch.tensor([[69, 0]]), w),
    "widened": lambda w: w.to(torch.float32).T.reshape(-1),
    "copied": lambda w: w.to("cpu", copy=True) + w.clone().zero_() + copy.deepcopy(w),
    "pickled": lambda w: pickle.loads(pickle.dumps([w, w.T]))[1],
    "in a parameter": lambda w: nn.Parameter(w.data) * 1,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_leaves_it_compressed(pair, read, mode):
    with mode():
        assert_same_bits(*(read(layer.weight) for layer in reversed(pair)))
    assert pair[1].packed


def lend(weight):
    other = nn.Parameter(torch.zeros(1).bfloat16())
    other.data = weight.data
    other.data.mul_(2)


WRITES = {
    "in place": lambda w: w.zero_(),
    "data": lambda w: w.data.mul_(2),
    "detached": lambda w: w.detach().add_(1),
    "row": lambda w: w[0].zero_(),
    "view of a view": lambda w: w.T[1:].__setitem__(0, 1),
    "piece": lambda w: w.chunk(2)[1].neg_(),
    "out": lambda w: torch.add(w, w, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 3),
    "initialised": lambda w: nn.init.constant_(w, 0.5),
    "assigned": lambda w: setattr(w, "data", OTHER.clone()),
    "own data": lambda w: setattr(w, "data", w.data.add_(OTHER)),
    "own view": lambda w: setattr(w, "data", w.data.T.T),
    "set": lambda w: w.set_(OTHER.clone()),
    "lent": lend,
    "DLPack": lambda w: torch.from_dlpack(w).fill_(2),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_turns_that_weight_dense(pair, write, mode, caplog):
    dense, layer = pair
    twin, weight, before = copy.deepcopy(layer), layer.weight, dense.weight.clone()
    with mode():
        for module in pair:
            write(module.weight)
        assert_same_bits(layer(X), dense(X))
    assert layer.weight is weight and type(weight) is nn.Parameter
    assert_same_bits(weight, dense.weight)
    assert_same_bits(twin.weight, before)
    (message,) = caplog.messages
    assert message.startswith("weight: is dense from now on, as ")


def test_an_earlier_view_sees_a_later_write(pair):
    views = [layer.weight.T[:5] for layer in pair]
    for layer in pair:
        layer.weight.mul_(2)
    assert_same_bits(*views)


ASKS = {
    "module": lambda layer: layer.requires_grad_(),
    "attribute": lambda layer: setattr(layer.weight, "requires_grad", True),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.data)),
    "pruning": lambda layer: prune.l1_unstructured(layer.requires_grad_(), "weight", 0.5),
    "weight norm": lambda layer: parametrizations.weight_norm(layer).requires_grad_(),
}


@pytest.mark.parametrize("ask", ASKS.values(), ids=ASKS)
def test_training(pair, ask):
    for layer in pair:
        ask(layer)
        optimizer = torch.optim.Adam(layer.parameters(), 0.01)
        for _ in range(2):
            layer(X).square().sum().backward()
            optimizer.step()
    for ours, theirs in zip(*(layer.parameters() for layer in reversed(pair)), strict=True):
        assert theirs.grad is not None
        assert_same_bits(ours, theirs)


def test_a_frozen_weight_can_be_pruned(pair):
    for layer in pair:
        prune.l1_unstructured(layer, "weight", 0.5)
    assert_same_bits(pair[1](X), pair[0](X))


def with_dual(layer):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(X, X.flip(0))
        return torch.autograd.forward_ad.unpack_dual(layer(dual)).tangent


def twice(layer):
    x = X.clone().requires_grad_()
    (grad,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)[0]


def checkpointed(layer):
    x = X.clone().requires_grad_()
    y = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
    return torch.autograd.grad(y.square().sum(), x)[0]


def counted(layer):
    with FlopCounterMode(display=False) as counter:
        layer(X)
    return torch.tensor(counter.get_total_flops())


def batched_gradients(layer):
    return torch.autograd.functional.jacobian(layer, X[0], vectorize=True)


TRANSFORMS = {
    "vmap": lambda layer: torch.vmap(layer)(X),
    "grad": lambda layer: torch.func.grad(lambda x: layer(x).square().sum())(X),
    "jvp": lambda layer: torch.func.jvp(layer, (X,), (X.flip(0),))[1],
    "jacfwd": lambda layer: torch.func.jacfwd(layer)(X[0]),
    "functional_call": lambda layer: torch.func.functional_call(layer, {"weight": OTHER}, X),
    "by the weight": lambda layer: torch.func.grad(
        lambda w: torch.func.functional_call(layer, {"weight": w}, X).square().sum()
    )(layer.weight),
    "forward mode": with_dual,
    "second derivative": twice,
    "checkpoint": checkpointed,
    "batched gradients": batched_gradients,
    "a dispatch mode": counted,
    "nested": lambda layer: layer(torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged))[1],
    "negated": lambda layer: layer(torch._neg_view(X)),
    "export": lambda layer: torch.export.export(layer, (X,)).module()(X),
    "jit": lambda layer: torch.jit.trace(layer, X)(X.flip(0)),
    "script": lambda layer: torch.jit.script(layer)(X),
    "fx": lambda layer: torch.fx.symbolic_trace(nn.Sequential(layer))(X),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(pair, transform):
    dense, layer = pair
    torch.testing.assert_close(transform(layer), transform(dense))
    assert layer.packed


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_and_follows_changes(pair):
    dense, layer = pair
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for change in (
        lambda m: m,
        lambda m: m.load_state_dict({"weight": OTHER}, strict=False),
        lambda m: m.float().bfloat16(),
        lambda m: m.weight.mul_(2),
        lambda m: m.requires_grad_(),
    ):
        change(dense), change(layer)
        assert_same_bits(compiled(X), dense(X))
    compiled(X).sum().backward()
    assert layer.weight.grad is not None


def test_operators(pair):
    layer = pair[1]
    fields, bias = ops.fields_of(layer.packed), layer.bias
    torch.library.opcheck(ops.decode_op, fields)
    torch.library.opcheck(ops.gather_op, (*fields, torch.tensor([[3, 69]])))
    torch.library.opcheck(ops.multiply_op, (*fields, X, bias.detach(), *AUTO))
    torch.library.opcheck(ops.linear_op, (X.clone().requires_grad_(), layer.weight, bias, *AUTO))


def test_state_dicts_are_those_of_the_dense_layer(pair):
    dense, layer = pair
    for values in (OTHER, OTHER.float() / 3):
        for module in pair:
            module.load_state_dict({"weight": values, "bias": dense.bias})
        assert layer.packed
        assert_same_bits(layer.weight, dense.weight)
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
        layer.load_state_dict({"bias": dense.bias})
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict({"weight": OTHER.T, "bias": dense.bias})


def test_a_state_dict_decodes_only_when_it_is_used(pair, monkeypatch, tmp_path):
    dense, layer = pair
    other = unweight.Linear.from_linear(dense_linear(with_outliers(70, 200, seed=1), bias=True))
    with monkeypatch.context() as patch:
        patch.delattr("unweight.torch.backends.cpu.decode_rows")
        state = copy.deepcopy(layer.state_dict())
        layer.load_state_dict(other.state_dict())
    assert_same_bits(layer.weight, other.weight)
    torch.save(state, tmp_path / "a")
    safetensors.torch.save_file(state, tmp_path / "b")
    for saved in (torch.load(tmp_path / "a"), safetensors.torch.load_file(tmp_path / "b")):
        assert type(saved["weight"]) is torch.Tensor
        assert_same_bits(saved["weight"], dense.weight)
    assert layer.packed and packed_of(state["weight"])


def test_assigning_a_tensor_compresses_it_and_a_parameter_is_kept(pair):
    layer = pair[1]
    layer.weight = OTHER
    assert layer.packed
    assert_same_bits(layer.weight, OTHER)
    with pytest.raises(ValueError, match="would be rounded"):
        layer.weight = torch.full((70, 200), 0.1)
    layer.weight = parameter = nn.Parameter(-OTHER)
    assert layer.weight is parameter
    assert_same_bits(layer(X), F.linear(X, -OTHER, layer.bias))


@pytest.mark.parametrize("where", ["cpu", "disk"])
@torch.no_grad()
def test_offloading(pair, where, tmp_path):
    dense, layer = pair
    payload, cpu = weakref.ref(layer.packed.payloads[0]), torch.device("cpu")
    if where == "cpu":
        accelerate.cpu_offload(layer, cpu)
    else:
        accelerate.disk_offload(layer, tmp_path, cpu)
    gc.collect()
    assert (payload() is None) == (where == "disk")
    for _ in range(2):
        assert layer.weight.is_meta
        assert_same_bits(layer(X), dense(X))


def test_devices_that_cannot_run_it(pair, monkeypatch):
    layer = pair[1]
    with pytest.raises(unweight.UnweightError, match="xpu: torch finds no GPU"):
        unweight.torch.weight.parameter.moved(layer.weight, torch.device("xpu"))
    assert layer.to("meta")(X.to("meta")).shape == (3, 70)
    assert layer.to_empty(device="cpu").weight.shape == (70, 200)


CAUSES = {
    "it was written to": lambda layer: layer.float().weight.data.add_(1),
    "it was made trainable": lambda layer: layer.requires_grad_(),
    "its memory was asked for": lambda layer: layer.weight.data_ptr(),
    "it was cast to float8_e5m2": lambda layer: layer.to(torch.float8_e5m2).bfloat16(),
    "it was resized": lambda layer: layer.weight.t_(),
    "it was given dense data": lambda layer: setattr(layer.weight, "data", OTHER),
    "it was given a dense parameter": lambda layer: setattr(layer, "weight", nn.Parameter(OTHER)),
    "its layer is parametrized": parametrizations.weight_norm,
    "or was decompressed": lambda layer: unweight.decompress_model(layer.requires_grad_()),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_explain_says_what_turned_it_dense(pair, cause):
    layer = pair[1]
    CAUSES[cause](layer)
    assert cause in repr(unweight.explain(layer))
    getattr(layer, "packed", None)  # As a call does, this makes a dense weight a plain parameter.
    assert cause in repr(unweight.explain(layer))
