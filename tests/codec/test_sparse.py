"""Sparse chunks on each instruction set, against their slow twin."""

import numpy as np
import pytest

from unweight import _native
from unweight.codec import ans
from unweight.codec.chunks import encode_against
from unweight.codec.layout import Layout
from unweight.codec.reference import decode_chunk

from samples import as_bytes, gaussian, stepped, to_bf16

RNG = np.random.default_rng(0)
COUNT = 100_003  # The last round is not whole.
MASTERS = RNG.normal(0, 0.1, COUNT)
UPDATED = MASTERS + RNG.normal(0, 5e-7, COUNT)
ODD_PATTERNS = np.arange(0, 1 << 16, 64, np.uint16)  # Both zeros, infinities and NaNs among them.
BF16 = Layout.of("BF16", ())


def replaced(bits, places):
    """With any patterns at all in those places."""
    bits, places = bits.copy(), np.arange(bits.size)[places]
    bits[places] ^= RNG.integers(1, 1 << 8 * bits.itemsize, places.size).astype(bits.dtype)
    return bits


def few_changed(dtype, bits):
    return dtype, replaced(bits, slice(None, None, 701)), bits


# A type, the weights, and a base for them.
CASES = {
    "a training step": ("BF16", to_bf16(UPDATED), to_bf16(MASTERS)),
    "F32 from BF16": ("F32", *(to_bf16(v).astype(np.uint32) << 16 for v in (UPDATED, MASTERS))),
    "BF16": few_changed("BF16", to_bf16(MASTERS)),
    "F16": few_changed("F16", MASTERS.astype(np.float16).view(np.uint16)),
    "F32": few_changed("F32", MASTERS.astype(np.float32).view(np.uint32)),
    "bytes": few_changed("U8", RNG.integers(0, 256, COUNT, np.uint8)),
    "zeros": few_changed("BF16", np.zeros(COUNT, np.uint16)),
    "the first": ("BF16", replaced(gaussian(COUNT), [0]), gaussian(COUNT)),
    "the last": ("BF16", replaced(gaussian(COUNT), [-1]), gaussian(COUNT)),
    "a late row": ("BF16", replaced(gaussian(COUNT), slice(-300, None)), gaussian(COUNT)),
    "odd patterns": few_changed("BF16", np.append(gaussian(COUNT), ODD_PATTERNS)),
}


def decode(stored, base):
    ans.decode_sparse(stored, out := np.empty_like(base), base)
    return out.tobytes()


@pytest.mark.parametrize("case", CASES)
def test_every_instruction_set_writes_and_reads_what_the_twin_reads(case):
    dtype, *pair = CASES[case]
    (source, base), chunks = map(as_bytes, pair), set()
    for isa in reversed(_native.available_isas()):  # It ends on the default.
        _native.use_isa(isa)
        updated, in_place = base.copy(), base.copy()
        stored = ans.encode_sparse(source, Layout.of(dtype, ()), updated, update=True)
        ans.decode_sparse(stored, in_place, in_place)
        assert decode(stored, base) == updated.tobytes() == in_place.tobytes() == source.tobytes()
        chunks.add(stored.tobytes())
    (chunk,) = chunks
    assert decode_chunk("sparse", chunk, source.size, base.tobytes()) == source.tobytes()


@pytest.mark.parametrize(("share", "encoding"), [(0, "same"), (0.003, "sparse"), (0.02, "delta")])
def test_it_is_chosen_only_where_it_is_no_larger(share, encoding):
    bits = gaussian(512, 1024)
    source, base = as_bytes(stepped(bits, share)), as_bytes(bits)
    chunk, stored = encode_against(source, BF16, ("ans", "huffman"), base)
    assert chunk.encoding == encoding and stored.size <= ans.encode_delta(source, BF16, base).size


@pytest.mark.parametrize("share", [0.02, 0.04, 0.9])
def test_a_base_is_not_updated_without_a_chunk(share):
    base = as_bytes(gaussian(COUNT)).copy()
    assert ans.encode_sparse(as_bytes(stepped(gaussian(COUNT), share)), BF16, base, True) is None
    assert np.array_equal(base, as_bytes(gaussian(COUNT)))


def test_damage_behind_the_checksum_is_refused_or_harmless(isa):
    source, base = map(as_bytes, CASES["a training step"][1:])
    good, refused = ans.encode_sparse(source, BF16, base), 0
    for at in range(good.size):
        stored = good.copy()
        stored[at] ^= 0x81
        try:
            decode(stored, base)
        except _native.FormatError:
            refused += 1
    assert refused > good.size / 2
    for size in range(0, good.size - 64, 7):
        with pytest.raises(_native.FormatError, match=r"cut short|damaged"):
            decode(good[:size].copy(), base)
    with pytest.raises(_native.FormatError, match="does not fit its base"):
        decode(good, base[:-2000])
