"""The ANS coder on each instruction set, against its slow twin."""

import struct

import numpy as np
import pytest

from unweight import _native
from unweight.codec import ans, huffman
from unweight.codec.chunks import encode_against, encode_chunk
from unweight.codec.layout import Layout
from unweight.codec.reference_ans import decode_ans

from samples import (
    DISTRIBUTIONS,
    as_bytes,
    fine_tuned,
    gaussian,
    stepped,
    to_bf16,
    with_every_pattern,
)

RNG = np.random.default_rng(0)
VALUES = RNG.normal(0, 0.02, (70, 333)) * 2.0 ** RNG.integers(-2, 3, (70, 1))
ARCHIVE = ("ans", "huffman")


def spiked(bits):
    """With a hundredth of the elements replaced by any pattern at all."""
    noise = RNG.integers(0, 256, bits.nbytes, np.uint8).view(bits.dtype).reshape(bits.shape)
    return np.where(RNG.random(bits.shape) < 0.01, noise, bits)


def bits_of(dtype, values):
    if dtype == "BF16":
        return to_bf16(values)
    if dtype.startswith("F8"):
        return (values.astype(np.float16).view(np.uint16) >> 8).astype(np.uint8)
    return values.astype(f"f{int(dtype[1:]) // 8}").view(f"u{int(dtype[1:]) // 8}")


TYPES = ["BF16", "F16", "F32", "F8_E4M3", "F8_E5M2"]
# A type, the weights, and a base for them.
CASES = {
    **{f"{t}, few changed": (t, spiked(bits_of(t, VALUES)), bits_of(t, VALUES)) for t in TYPES},
    "a small step": ("BF16", stepped(gaussian(300, 231), 0.01), gaussian(300, 231)),
    "low bits cleared": (
        "F32",
        bits_of("F32", VALUES) & 0xFFFF0000,
        spiked(bits_of("F32", VALUES) & 0xFFFF0000) | (VALUES > 0.15),
    ),
    **{t: (t, spiked(bits_of(t, VALUES)), spiked(bits_of(t, VALUES + 0.001))) for t in TYPES},
    **{
        name: ("BF16", make(RNG, (40, 200)), make(RNG, (40, 200)))
        for name, make in DISTRIBUTIONS.items()
    },
    "every pattern": ("BF16", with_every_pattern(700), with_every_pattern(700)[::-1]),
    "F32 from BF16": ("F32", to_bf16(VALUES).astype(np.uint32) << 16, bits_of("F32", VALUES)),
    "F32 far apart": (
        "F32",
        *np.array([[2**31 - 1, 2**25 - 1, 0] * 99, [0, 0, 2**32 - 1] * 99], np.uint32),
    ),
    "zeros": ("F16", np.zeros((3, 64), np.uint16), np.full((3, 64), 0x8000, np.uint16)),
    "one weight": ("BF16", gaussian(1), gaussian(1, seed=1)),
    "short rows": ("BF16", gaussian(999, 3), gaussian(999, 3, seed=1)),
    "past a block": ("BF16", gaussian(4097), gaussian(4097, seed=1)),
}


def encode(dtype, bits, base=None):
    layout = Layout.of(dtype, bits.shape)
    if base is None:
        return ans.encode_rows(as_bytes(bits), layout)
    return ans.encode_delta(as_bytes(bits), layout, as_bytes(base))


def decode(stored, like, base=None):
    out = np.empty(like.nbytes, np.uint8)
    ans.decode(stored, out, None if base is None else as_bytes(base))
    return out.tobytes()


@pytest.mark.parametrize("is_delta", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_every_instruction_set_writes_and_reads_what_the_twin_reads(case, is_delta):
    dtype, bits, base = CASES[case]
    base, chunks = base if is_delta else None, set()
    for isa in reversed(_native.available_isas()):  # It ends on the default.
        _native.use_isa(isa)
        stored = encode(dtype, bits, base)
        assert decode(stored, bits, base) == bits.tobytes()
        chunks.add(stored.tobytes())
    (chunk,) = chunks
    assert decode_ans(chunk, base.tobytes() if is_delta else None) == bits.tobytes()


@pytest.mark.parametrize("case", CASES)
def test_a_delta_decodes_onto_its_base(isa, case):
    dtype, bits, base = CASES[case]
    memory = as_bytes(base).copy()
    ans.decode(encode(dtype, bits, base), memory, memory)
    assert memory.tobytes() == bits.tobytes()


def test_a_chunk_that_starts_inside_a_row_keeps_to_the_rows():
    bits = bits_of("F16", RNG.normal(0, 1, (200, 1000)) * 4.0 ** RNG.integers(-4, 4, (200, 1)))
    layout, source = Layout.of("F16", bits.shape), as_bytes(bits)[1000:]
    stored = ans.encode_rows(source, layout.at(1000))
    assert decode(stored, source) == source.tobytes() == decode_ans(stored.tobytes())
    assert stored.size < 0.95 * ans.encode_rows(source, layout).size


@pytest.mark.parametrize("dtype", ["I64", "I16", "U8", "F64", "UNKNOWN"])
def test_any_type_can_be_a_delta(dtype):
    base = as_bytes(RNG.integers(0, 1 << 62, 5000))
    source = base ^ (RNG.random(base.size) < 0.01).astype(np.uint8)
    chunk, stored = encode_against(source, Layout.of(dtype, ()), ARCHIVE, base)
    assert chunk.encoding == "delta" and stored.size < source.size / 5
    assert decode(stored, source, base) == source.tobytes()


def test_sizes_are_near_the_entropy():
    bits = to_bf16(RNG.normal(0, 0.02, (512, 1024)) * 2.0 ** RNG.integers(-9, 9, (512, 1)))
    assert encode("BF16", bits).size / bits.nbytes < 0.656
    bits = gaussian(512, 1024)
    assert encode("BF16", fine_tuned(bits), bits).size / bits.nbytes < 0.455
    assert encode("BF16", stepped(bits, 0.03), bits).size / bits.nbytes < 0.015


@pytest.mark.parametrize("case", CASES)
def test_no_chunk_is_larger_than_in_a_distribution_bundle(isa, case):
    dtype, bits, base = CASES[case]
    source, layout = as_bytes(bits), Layout.of(dtype, bits.shape)
    exact = huffman.encode(source, layout).size
    assert exact - 64 - source.size // 4096 <= huffman.min_bytes(source, layout) <= exact
    most = encode_chunk(source, layout, ["huffman"])[1].size
    assert encode_chunk(source, layout, ARCHIVE)[1].size <= most
    assert encode_against(source, layout, ARCHIVE, as_bytes(base))[1].size <= most


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_large_chunk_takes_the_smaller_encoding(name):
    bits = DISTRIBUTIONS[name](RNG, (300, 896))
    source, layout = as_bytes(bits), Layout.of("BF16", bits.shape)
    sizes = [source.size, huffman.encode(source, layout).size, encode("BF16", bits).size]
    assert encode_chunk(source, layout, ARCHIVE)[1].size <= min(sizes) + 128


def test_damage_to_a_delta_of_few_changes_is_refused_or_harmless(isa):
    base = gaussian(50, 100)
    bits = stepped(base, 0.01)
    good, refused = encode("BF16", bits, base), 0
    for at in range(good.size):
        stored = good.copy()
        stored[at] ^= 0x81
        try:
            decode(stored, bits, base)
        except _native.FormatError:
            refused += 1
    assert refused > good.size / 2


@pytest.mark.parametrize("is_delta", [False, True])
def test_damage_behind_the_checksum_is_refused_or_harmless(isa, is_delta):
    bits = gaussian(9, 100)
    base = fine_tuned(bits) if is_delta else None
    good, refused = encode("BF16", bits, base), 0
    for at in range(good.size):
        stored = good.copy()
        stored[at] ^= 0x81
        try:
            decode(stored, bits, base)
        except _native.FormatError:
            refused += 1
    assert refused > good.size / 3  # A flip in the extra bits changes one weight, and no more.
    (words,) = struct.unpack_from("<I", good, 12)
    for size in (0, 19, 20, 20 + 2 * words + 256, 20 + 2 * words + 258):
        with pytest.raises(_native.FormatError, match=r"cut short|damaged table"):
            decode(good[:size].copy(), bits, base)
    with pytest.raises(_native.FormatError, match="not in the encoding"):
        decode(good, bits, None if is_delta else bits)
    with pytest.raises(_native.FormatError, match="wrong number of weights"):
        decode(good, bits[1:], base[1:] if is_delta else None)
