"""The native objects: what they compute, what they own, and what they refuse."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.dlpack import to_dlpack

from unweight import _native
from unweight.codec import palette
from unweight.torch import backends

BF16 = torch.bfloat16
PALETTE, HUFFMAN = _native.Form
both_forms = pytest.mark.parametrize("form", [PALETTE, HUFFMAN])


def random_weight(rows, columns, seed=0):
    return (torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)) / 8).to(BF16)


def payload_of(weight, form=PALETTE):
    payload = palette.pack(weight.view(torch.uint16).numpy(), 1)
    return palette.to_huffman(payload, *weight.shape, 1) if form is HUFFMAN else payload


def matrix_of(weight, form=PALETTE):
    return _native.Matrix(payload_of(weight, form), *weight.shape, form)


def call(function, *arguments):
    return function(*(to_dlpack(a) if torch.is_tensor(a) else a for a in arguments))


def multiply(matrix, x, bias=None, threads=2, kernel=0):
    out = x.new_empty((*x.shape[:-1], matrix.rows))
    call(matrix.multiply, x, bias, out, threads, kernel)
    return out


def swiglu(gate, up, down, x):
    return F.linear(F.silu(x @ gate.float().T) * (x @ up.float().T), down.float())


@both_forms
def test_a_matrix_outlives_its_payload_and_matches_dense(form):
    weight = random_weight(70, 100)
    payload = payload_of(weight, form).copy()
    payload.flags.writeable = False
    matrix, alive = _native.Matrix(payload, 70, 100, form), weakref.ref(payload)
    del payload
    assert alive() is not None

    x, bias = torch.randn(2, 3, 100), torch.randn(70)
    torch.testing.assert_close(multiply(matrix, x, bias), F.linear(x, weight.float(), bias))
    rows = torch.empty(9, 100, dtype=BF16)
    call(matrix.decode, 61, rows, 2)
    assert torch.equal(rows.view(torch.int16), weight[61:].view(torch.int16))
    indices = torch.tensor([[69, 0, 3], [3, 5, 1], [8, 8, 8]])
    call(matrix.gather, indices, rows.view(3, 3, 100))
    assert torch.equal(rows.view(torch.int16), weight[indices.ravel()].view(torch.int16))

    del matrix
    assert alive() is None


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0)])
def test_an_empty_matrix_gives_its_bias(shape):
    matrix = _native.Matrix(np.empty(0, np.uint8), *shape, PALETTE)
    bias = torch.randn(shape[0])
    assert torch.equal(multiply(matrix, torch.ones(3, shape[1]), bias), bias.expand(3, -1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(3, 65)}, r"x has the shape \[3, 65\], not \[3, 64\]"),
        ({"x": torch.ones(64, 3).T}, "x is not contiguous"),
        ({"x": torch.ones(1, 64).expand(3, 64)}, "x is not contiguous"),
        ({"x": torch.ones(3, 64).half()}, "x is neither BF16 nor FP32"),
        ({"x": torch.tensor(1.0)}, "x has no dimensions"),
        ({"out": torch.ones(2, 8)}, "out has the shape"),
        ({"out": torch.ones(3, 8, dtype=BF16)}, "out is not of x's type"),
        ({"bias": torch.ones(7)}, "bias has the shape"),
        ({"bias": torch.ones(8, dtype=BF16)}, "bias is not of x's type"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"kernel": 3}, "kernel is not"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    good = {
        "x": torch.ones(3, 64),
        "bias": None,
        "out": torch.ones(3, 8),
        "threads": 1,
        "kernel": 0,
    }
    with pytest.raises(ValueError, match=message):
        call(matrix_of(random_weight(8, 64)).multiply, *(good | change).values())


def test_rows_out_of_range_are_refused():
    matrix, out = matrix_of(random_weight(8, 64)), torch.empty(2, 64, dtype=BF16)
    for index in (8, -1):
        with pytest.raises(IndexError):
            call(matrix.gather, torch.tensor([0, index]), out)
    for first_row in (7, 2**64 - 1):
        with pytest.raises(IndexError):
            call(matrix.decode, first_row, out, 1)


@both_forms
def test_a_payload_of_another_shape_or_form_is_refused(form):
    payload = payload_of(random_weight(200, 128), form)
    for arguments in [
        (payload[:-64], 200, 128, form),
        (payload, 400, 128, form),
        (payload, 2**63, 2**63, form),
        (payload_of(random_weight(200, 128), HUFFMAN), 200, 128, PALETTE),
    ]:
        with pytest.raises(_native.FormatError):
            _native.Matrix(*arguments)


@both_forms
def test_a_damaged_payload_is_refused_or_runs(form):
    payload, random = payload_of(random_weight(60, 64), form), np.random.default_rng(0)
    ran = 0
    for _ in range(300):
        damaged = payload.copy()
        damaged[random.integers(payload.size, size=3)] = random.integers(256, size=3)
        with contextlib.suppress(_native.FormatError):
            multiply(_native.Matrix(damaged, 60, 64, form), torch.ones(1, 64))
            ran += 1
    assert 0 < ran < 300


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("kernel", [1, 2])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_values_that_are_not_finite_or_normal_follow_ieee(kernel, dtype):
    weight, x = random_weight(13, 70), torch.randn(6, 70).to(dtype)
    weight[0, 69], weight[1, 69], weight[2, 3], weight[3, 0] = 0, 1e-39, torch.inf, torch.nan
    x[0, 69], x[1, 69], x[2, 5], x[3, 3], x[4, 3] = torch.inf, -torch.inf, torch.nan, 0, 1e-39
    expected = (x.double()[:, None] * weight.double()).sum(-1).to(dtype)
    found = multiply(matrix_of(weight), x, kernel=kernel)
    torch.testing.assert_close(found, expected, equal_nan=True)


@both_forms
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_any_number_of_threads_gives_the_same_bits(form, tokens):
    matrix, x = matrix_of(random_weight(700, 600), form), torch.randn(tokens, 600)
    alone = multiply(matrix, x, threads=1)
    assert all(torch.equal(multiply(matrix, x, threads=n), alone) for n in (2, 3, 7))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("tokens", [1, 7, 8, 13, 16, 17, 24, 33, 48, 100, 120, 250, 273, 530])
def test_panels_of_every_tiling_match_dense_and_treat_tokens_alike(tokens):
    weight, x = uneven_weight(205, 333), torch.randn(tokens, 333)
    x[-1] = x[0]
    found = multiply(matrix_of(weight), x, kernel=2)
    torch.testing.assert_close(found, x @ weight.float().T)
    assert torch.equal(found[0], found[-1])


@pytest.fixture(params=_native.Decoder)
def each_decoder(request, isa):
    _native.use_decoder(request.param)
    yield
    _native.use_decoder(_native.Decoder.BYTE_EXPAND)


def uneven_weight(rows, columns):
    """Rows of very different scales, so that a run can have any number of weights of any rank."""
    return random_weight(rows, columns) * 2 ** -(torch.arange(rows)[:, None] % 37 / 3).to(BF16)


@pytest.mark.usefixtures("each_decoder")
@pytest.mark.parametrize("kind", ["normal", "uneven", "every pattern", "constant"])
def test_huffman_resident_weights_are_exact(kind):
    weight = uneven_weight(300, 250) if kind == "uneven" else random_weight(300, 250)
    if kind == "every pattern":
        weight.view(torch.int16).ravel()[: 1 << 16] = torch.arange(1 << 16).to(torch.int16)
    if kind == "constant":
        weight.fill_(-1.5)
    out = torch.empty_like(weight)
    call(matrix_of(weight, HUFFMAN).decode, 0, out, 2)
    assert torch.equal(out.view(torch.int16), weight.view(torch.int16))


@pytest.mark.usefixtures("each_decoder")
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_both_forms_give_the_same_bits(dtype):
    for weight in random_weight(131, 1601), uneven_weight(203, 333):
        forms = matrix_of(weight), matrix_of(weight, HUFFMAN)
        for tokens in (1, 2, 3, 4, 5, 8, 16, 40):
            x = torch.randn(tokens, weight.shape[1]).to(dtype)
            assert torch.equal(*(multiply(form, x).view(torch.int16) for form in forms))


@pytest.mark.parametrize("shape", [(256, 1024), (2, 64), (1, 1)])
@pytest.mark.parametrize("span", [1, 4, 32, 1024, 2**40])
def test_huffman_residence_is_never_larger_than_the_palette(shape, span):
    scales = span ** -(torch.arange(shape[0])[:, None] % 11 / 10)
    weight, x = (random_weight(*shape) * scales).to(BF16), torch.randn(2, shape[1])
    plain, coded = backends.pack(weight), backends.pack(weight, "huffman")
    assert coded.resident == "huffman" and coded.nbytes <= plain.nbytes
    assert torch.equal(backends.decode(coded).view(torch.int16), weight.view(torch.int16))
    assert torch.equal(*(multiply(backends.cpu.native_matrix(w), x) for w in (plain, coded)))


def test_each_expert_is_coded_if_that_makes_it_smaller():
    stack = torch.stack([random_weight(96, 512), uneven_weight(96, 512)])
    plain, coded = backends.pack(stack), backends.pack(stack, "huffman")
    assert coded.payloads[0].nbytes < 0.92 * plain.payloads[0].nbytes
    assert coded.payloads[1].nbytes == plain.payloads[1].nbytes
    assert torch.equal(backends.decode(coded).view(torch.int16), stack.view(torch.int16))


@pytest.mark.usefixtures("each_decoder")
def test_up_may_begin_in_the_middle_of_a_panel():
    gate_up, down = uneven_weight(2 * 70, 128), random_weight(128, 70)
    x, routes, outs = torch.randn(1, 128), torch.zeros(1, 1, dtype=torch.int64), []
    for form in (PALETTE, HUFFMAN):
        matrices = [matrix_of(gate_up, form)], matrix_of(down, form)
        outs.append(torch.empty_like(x))
        experts = _native.Experts(1, 128, 70, lambda _, matrices=matrices: matrices)
        call(experts.run, x, routes, torch.ones(1, 1), outs[-1], 1)
    assert torch.equal(outs[0].view(torch.int32), outs[1].view(torch.int32))


def test_swiglu_matches_dense_and_checks_its_matrices():
    weights = random_weight(48, 64, 1), random_weight(48, 64, 2), random_weight(64, 48, 3)
    gate, up, down = map(matrix_of, weights)
    x, out = torch.randn(3, 64), torch.empty(3, 64)
    call(_native.swiglu, gate, up, down, x, out, 2)
    torch.testing.assert_close(out, swiglu(*weights, x))
    with pytest.raises(ValueError, match="do not fit"):
        call(_native.swiglu, gate, down, up, x, out, 2)


class Mixture:
    """Four experts. The odd ones have gate and up as one matrix."""

    def __init__(self):
        shapes = (48, 64), (48, 64), (64, 48)
        self.weights = [
            [random_weight(*shape, 3 * expert + i) for i, shape in enumerate(shapes)]
            for expert in range(4)
        ]
        self.opened = []
        self.experts = _native.Experts(4, 64, 48, self.open)

    def open(self, expert):
        self.opened.append(expert)
        gate, up, down = self.weights[expert]
        parts = [torch.cat([gate, up])] if expert % 2 else [gate, up]
        return [matrix_of(part) for part in parts], matrix_of(down)

    def check(self, routes):
        routes = torch.tensor(routes)
        x, scales = torch.randn(len(routes), 64), torch.rand(routes.shape)
        out, expected = torch.empty_like(x), torch.zeros_like(x)
        call(self.experts.run, x, routes, scales, out, 2)
        for expert, weights in enumerate(self.weights):
            expected += (scales * (routes == expert)).sum(1, keepdim=True) * swiglu(*weights, x)
        torch.testing.assert_close(out, expected)


def test_experts_are_opened_once_and_only_when_routed_to():
    mixture = Mixture()
    mixture.check([[1, 2], [2, 4], [-1, 99]])
    mixture.check([[2, 1]])
    assert mixture.opened == [1, 2]


def test_many_threads_may_make_the_first_call():
    mixture, start = Mixture(), threading.Barrier(8)

    def first_call(_):
        start.wait()
        mixture.check([[0, 1], [2, 3]])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(first_call, range(8)))


def test_an_expert_that_fails_to_open_is_tried_again():
    mixture = Mixture()
    good = mixture.weights[0]
    mixture.weights[0] = good[::-1]
    with pytest.raises(ValueError, match="expert 0 has the wrong shape"):
        mixture.check([[0]])
    mixture.weights[0] = None
    with pytest.raises(TypeError, match="cannot unpack"):
        mixture.check([[0]])
    mixture.weights[0] = good
    mixture.check([[0]])
    for result in (None, ([None], None), ([], None)):
        mixture.experts = _native.Experts(4, 64, 48, lambda _, result=result: result)
        with pytest.raises((TypeError, ValueError)):
            mixture.check([[0]])


def test_experts_in_a_reference_cycle_are_collected():
    alive = weakref.ref(Mixture())
    gc.collect()
    assert alive() is None
