import numpy as np
import pytest
import torch

import unweight

from samples import gaussian, with_every_pattern


@pytest.mark.parametrize(
    "bits",
    [with_every_pattern(), gaussian(), gaussian(0, 5), gaussian(4, 5, 6).T, gaussian(999)[::2]],
    ids=lambda bits: str(bits.shape),
)
def test_round_trip_keeps_bits_and_shape(bits):
    decoded = unweight.decode(unweight.encode(np.asarray(bits)))
    assert decoded.dtype == np.uint16
    assert np.array_equal(decoded, bits)


def test_tensor_and_thread_count_give_the_same_bytes():
    bits = gaussian(1500, 1000)
    blob = unweight.encode(bits, threads=1)
    assert unweight.encode(torch.from_numpy(bits).view(torch.bfloat16), threads=3) == blob
    assert len(blob) < 0.67 * bits.nbytes


def test_decodes_into_out():
    bits, out = gaussian(50, 60), np.empty((50, 60), np.uint16)
    assert unweight.decode(unweight.encode(bits), out=out) is out
    assert np.array_equal(out, bits)
    for wrong in (out[:49], out.astype(np.int16), np.empty((60, 50), np.uint16).T):
        with pytest.raises(ValueError, match="out must be"):
            unweight.decode(unweight.encode(bits), out=wrong)


@pytest.mark.parametrize("value", [np.zeros(3, np.float16), torch.zeros(3), [1, 2]])
def test_other_types_are_refused(value):
    with pytest.raises(TypeError, match="uint16 array or a BF16 tensor"):
        unweight.encode(value)


def test_every_flipped_byte_and_cut_is_refused():
    blob = unweight.encode(gaussian(20, 40))
    for i in range(len(blob)):
        for damaged in (blob[:i], blob[:i] + bytes([blob[i] ^ 0x40]) + blob[i + 1 :]):
            with pytest.raises(unweight.UnweightError):
                unweight.decode(damaged)
