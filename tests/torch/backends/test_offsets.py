import numpy as np
import pytest
import torch

from unweight.plans import AUTO
from unweight.torch.backends import cpu, offsets, stock

from conformance import assert_close, bf16
from samples import DISTRIBUTIONS, gaussian, with_outliers
from tensors import assert_same_bits, normal


def pack(dense):
    return offsets.repack(cpu.pack(dense), "palette")


def test_the_words_are_as_the_layout_says():
    bits = np.full((4, 8), 0x3000, np.uint16)
    bits[:, 0] = 0x3000 + 0x400  # So each base is 0x2C01.
    bits[:, 1] = 0x2C01 + 0x123, 0x8000 + 0x2C01, 0x2C01 + 0x7FF, 0x8000 + 0x2C01 + 0x5A6
    form = offsets.offsets_of(pack(bf16(bits)))
    assert form.bases.flatten().tolist() == [0x2C012C01] * 4
    words = form.pairs.view(torch.uint16)[0, :, 1].tolist()
    assert words == [0x123 | 0x6 << 11, 0x8000 | 0xA << 11, 0x7FF | 0xD << 11]
    assert (form.positions.tolist(), form.values.tolist()) == ([31], [0x3000])


def test_a_matrix_is_packed_a_slice_at_a_time(monkeypatch):
    dense = bf16(with_outliers(50, 70))
    whole = pack(dense)
    monkeypatch.setattr(offsets, "_PACKED_AT_ONCE", 500)
    assert all(map(torch.equal, pack(dense).payloads, whole.payloads))


def test_an_outlier_is_the_only_exception_of_its_row():
    dense = bf16(gaussian(64, 512))
    before = len(offsets.offsets_of(pack(dense)).positions)
    dense[:, 9] = torch.nan
    assert 64 <= len(offsets.offsets_of(pack(dense)).positions) - before < 4 * 64


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_no_weights_take_much_more_than_dense_ones(name):
    packed = pack(bf16(DISTRIBUTIONS[name](np.random.default_rng(0), (64, 1024))))
    assert packed.bits_per_weight <= 16.05


def test_a_pruned_matrix_is_raw_and_still_runs():
    dense, x = bf16(DISTRIBUTIONS["half pruned"](np.random.default_rng(0), (30, 70))), normal(2, 70)
    packed = pack(dense)
    assert offsets.is_raw(packed)
    assert_close(stock.multiply(packed, x, None, AUTO), x.double() @ dense.double().T)
    assert_same_bits(stock.gather(packed, torch.tensor([[29, 3]])), dense[None, [29, 3]])
    stock.decode(packed).zero_()  # It is a copy.
    assert_same_bits(stock.decode(packed), dense)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
def test_an_empty_matrix(shape):
    assert stock.decode(pack(torch.zeros(shape).bfloat16())).shape == shape


@pytest.mark.parametrize("row", [-1, 30, 31, 32])
def test_a_row_of_padding_cannot_be_looked_up(row):
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)index"):
        stock.gather(pack(bf16(gaussian(30, 64))), torch.tensor([row]))
