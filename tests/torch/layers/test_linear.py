from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import unweight
from unweight import _native
from unweight.codec.forms import RESIDENT_FORMS
from unweight.plans import FULL_DECODE
from unweight.torch.backends import cpu

from samples import EVERY_BF16, with_every_pattern, with_outliers
from tensors import assert_same_bits, dense_linear, normal


@pytest.fixture
def pair(resident):
    dense = dense_linear(with_outliers(70, 200), bias=True)
    return dense, unweight.Linear.from_linear(dense, resident)


def assert_near(layer, dense, x):
    """Within the rounding of an FP32 sum, and of the output's own type."""
    weight, bias = dense.weight.double(), None if dense.bias is None else dense.bias.double()
    expected = F.linear(x.double(), weight, bias)
    slack = 2e-6 * (1 + F.linear(x.double().abs(), weight.abs()))
    with torch.no_grad():
        actual = layer(x)
    assert (actual.shape, actual.dtype) == (expected.shape, x.dtype)
    assert torch.all(
        (actual - expected).abs() <= slack + torch.finfo(x.dtype).eps / 2 * expected.abs()
    )


@pytest.mark.parametrize(
    "shape", [(1, 1), (7, 63), (13, 65), (101, 333), (1300, 1000), (35, 40000)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_product_at_every_kernel_boundary(isa, resident, shape, dtype):
    dense = dense_linear(with_outliers(*shape), bias=shape[0] % 2)
    layer = unweight.Linear.from_linear(dense, resident)
    for tokens in (1, 2, 3, 4, 5, 7, 12, 13, 16, 17, 24, 25, 33, 49, 257):
        assert_near(layer, dense, normal(tokens, shape[1]).to(dtype))


@pytest.mark.parametrize("tokens", [1, 2, 4, 11, 250])
def test_identity_returns_every_normal_weight_exactly(isa, tokens):
    exponents = EVERY_BF16 >> 7 & 255
    normal_values = EVERY_BF16[(exponents > 0) & (exponents < 255)]
    dense = dense_linear(np.r_[np.resize(normal_values, (261, 250)), with_outliers(40, 250)])
    layer = unweight.Linear.from_linear(dense)
    parts = [layer(part) for part in torch.eye(250, dtype=torch.bfloat16).split(tokens)]
    assert_same_bits(torch.cat(parts).T, dense.weight)


def test_weight_decodes_every_bit_pattern(isa, resident):
    dense = dense_linear(with_every_pattern(2500, 250))
    assert_same_bits(unweight.Linear.from_linear(dense, resident).weight, dense.weight)


@pytest.mark.parametrize("tokens", [1, 30])
def test_infinity_and_nan_stay_in_their_rows(isa, tokens):
    bits = with_outliers(40, 70)
    bits[3, 69], bits[4, 0] = 0x7F80, 0xFFFF
    y = unweight.Linear.from_linear(dense_linear(bits))(torch.ones(tokens, 70).bfloat16())
    assert y[:, 3].isposinf().all() and y[:, 4].isnan().all()
    assert y.isfinite().sum() == tokens * 38


@pytest.mark.parametrize("tokens", [1, 3, 9, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_output_does_not_depend_on_threads(isa, resident, tokens, dtype):
    layer = unweight.Linear.from_linear(dense_linear(with_outliers(1101, 1000)), resident)
    x, threads = normal(tokens, 1000).to(dtype), torch.get_num_threads()
    expected = layer(x)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_same_bits(layer(x), expected)
        _native.borrow_openmp(None)
        assert_same_bits(layer(x), expected)
    finally:
        _native.borrow_openmp(torch._C.__file__)
        torch.set_num_threads(threads)
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(layer, [x] * 8):
            assert_same_bits(y, expected)


def test_panels_for_processors_with_amx(monkeypatch, resident):
    monkeypatch.setattr(cpu, "HAS_AMX", True)
    monkeypatch.setattr(cpu, "PANEL_BYTES_PER_THREAD", 1 << 16)
    monkeypatch.delattr(_native.Matrix, "multiply")
    dense = dense_linear(with_outliers(700, 1000), bias=True)
    assert_near(unweight.Linear.from_linear(dense, resident), dense, normal(3, 5, 1000))


@pytest.mark.parametrize("tokens", [1, 16, 30])
def test_every_choice_that_the_tuner_may_make(resident, tokens):
    dense = dense_linear(with_outliers(150, 1000), bias=True)
    layer = unweight.Linear.from_linear(dense, resident)
    for choice in (*cpu.choices(torch.device("cpu"), resident, tokens), FULL_DECODE):
        layer.choices = ((tokens, choice),)
        assert_near(layer, dense, normal(tokens, 1000))


@pytest.mark.parametrize("bits", [with_outliers(99, 1600), np.zeros((50, 70), np.uint16)])
def test_both_forms_give_the_same_bits(isa, bits):
    palette, huffman = (unweight.Linear.from_linear(dense_linear(bits), r) for r in RESIDENT_FORMS)
    for tokens in (1, 6, 40):
        x = normal(tokens, bits.shape[1]).float()
        assert_same_bits(huffman(x), palette(x))


INPUTS = {
    "vector": normal(200),
    "batch": normal(2, 9, 200),
    "last token": normal(3, 9, 200)[:, -1:],
    "transposed": normal(200, 5).T,
    "broadcast": normal(1, 200).expand(6, 200),
    "empty": normal(2, 0, 200),
}


@pytest.mark.parametrize("x", INPUTS.values(), ids=INPUTS)
def test_input_layouts(pair, x):
    dense, layer = pair
    assert_near(layer, dense, x)
    assert_near(layer, dense, x.half())
    assert_same_bits(unweight.Linear.from_linear(dense, exact=True)(x), dense(x))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty_weights(shape, resident):
    dense = dense_linear(np.zeros(shape, np.uint16), bias=True)
    x = normal(2, shape[1])
    assert_same_bits(unweight.Linear.from_linear(dense, resident)(x), dense(x))


def test_bad_arguments(pair):
    dense, layer = pair
    for x in (normal(2, 199), normal(400), normal()):
        with pytest.raises(RuntimeError, match="cannot meet 200 features"):
            layer(x)
    with pytest.raises(RuntimeError, match="floating point"):
        layer(torch.ones(200, dtype=torch.int64))
    with pytest.raises(TypeError, match="only BF16"):
        unweight.Linear.from_linear(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="resident must be"):
        unweight.Linear.from_linear(dense, resident="zip")


def test_gradients_reach_input_and_bias(pair):
    grads = []
    for module in pair:
        x = normal(2, 3, 200).float().requires_grad_()
        module.float()(x).square().sum().backward()
        grads.append((x.grad, module.bias.grad))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_a_bias_that_is_not_a_parameter_is_still_added(pair):
    for module in pair:
        prune.l1_unstructured(module, "bias", amount=0.5)
    assert_near(pair[1], pair[0], normal(3, 200))


def test_autocast(pair):
    x = normal(3, 200)
    with torch.autocast("cpu", torch.bfloat16):
        y = pair[1](x.float())
    assert_same_bits(y, pair[1](x))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_as_one_graph(pair):
    compiled = torch.compile(pair[1], fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(normal(3, 200)), pair[1](normal(3, 200)))


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_inputs_that_are_not_finite(isa, pair, tokens, dtype):
    dense, layer = pair
    for column, value in [(0, torch.inf), (199, -torch.inf), (64, torch.nan)]:
        x = normal(tokens, 200).to(dtype)
        x[0, column] = value
        expected, actual = F.linear(x.float(), dense.weight.float()), layer(x)
        for kind in (torch.isnan, torch.isposinf, torch.isneginf):
            assert torch.equal(kind(actual), kind(expected))


def test_a_copy_has_the_layers_hooks():
    dense, x = dense_linear(with_outliers(70, 200), bias=True), normal(3, 200).requires_grad_()
    prune.l1_unstructured(dense, "weight", 0.25)
    dense.register_forward_pre_hook(lambda _, args, kw: ((2 * args[0],), kw), with_kwargs=True)
    dense.register_forward_hook(lambda _, args, output: output + 1)
    dense.register_full_backward_hook(lambda _, inputs, outputs: (-inputs[0],))
    layer = unweight.Linear.from_linear(dense, exact=True)
    assert_same_bits(layer(x), dense(x))
    assert_same_bits(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (layer, dense)))
