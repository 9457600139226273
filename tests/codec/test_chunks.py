import contextlib
import struct

import numpy as np
import pytest

from unweight import _native
from unweight.codec import huffman, palette, reference
from unweight.codec.chunks import ENCODINGS, encode_chunk
from unweight.codec.layout import Layout

from samples import EVERY_BF16, as_bytes, gaussian, with_every_pattern, with_outliers

BF16 = Layout.of("BF16", ())


def fibonacci_exponents():
    """Unlimited, the Huffman code of these would reach 21 bits."""
    counts = [1, 1]
    while len(counts) < 22:
        counts.append(counts[-1] + counts[-2])
    exponents = np.random.default_rng(0).permutation(np.repeat(np.arange(100, 122), counts))
    return (exponents << 7).astype(np.uint16)


def assert_decodes(encoding, stored, source):
    out = np.full(source.size + 64, 0xA5, np.uint8)
    ENCODINGS[encoding].decode(stored, out[: source.size])
    assert np.array_equal(out[: source.size], source)
    assert np.all(out[source.size :] == 0xA5)
    assert reference.decode_chunk(encoding, stored.tobytes(), source.size) == source.tobytes()
    assert stored.size % 64 == 0


@pytest.mark.parametrize(
    "bits",
    [
        *(gaussian(n) for n in (1, 31, 700, 4095, 4096, 4097, 16384, 16385, 70001)),
        with_every_pattern(),
        EVERY_BF16,
        np.zeros(20000, np.uint16),
        np.resize(np.array([0x3F80, 0x4000], np.uint16), 20000),
        fibonacci_exponents(),
        np.sort(fibonacci_exponents()),  # The longest codes come one after another.
    ],
    ids=lambda bits: str(bits.size),
)
def test_huffman_round_trip(isa, bits):
    assert_decodes("huffman", huffman.encode(as_bytes(bits), BF16), as_bytes(bits))


@pytest.mark.parametrize(
    ("dtype", "convert", "largest_share"),
    [
        ("BF16", lambda x: (x.view(np.uint32) >> 16).astype(np.uint16), 0.67),
        ("F16", lambda x: x.astype(np.float16), 0.88),
        ("F32", lambda x: x, 0.84),
        ("F32", lambda x: x.view(np.uint32) & 0xFFFF0000, 0.34),
        ("I64", lambda x: (x * 500).astype(np.int64), 0.25),
        ("I8", lambda x: (x * 500).astype(np.int8), 0.70),
    ],
)
def test_huffman_shrinks_each_width(isa, dtype, convert, largest_share):
    source = as_bytes(convert(np.random.default_rng(0).normal(0, 0.02, 99999).astype(np.float32)))
    stored = huffman.encode(source, Layout.of(dtype, ()))
    assert_decodes("huffman", stored, source)
    assert stored.size < largest_share * source.size


@pytest.mark.parametrize(
    "bits",
    [
        *(with_outliers(*s) for s in [(1, 1), (3, 63), (5, 64), (17, 65), (64, 200), (40, 4096)]),
        with_every_pattern(),
        EVERY_BF16.reshape(256, 256),
        np.zeros((16, 128), np.uint16),
    ],
    ids=lambda bits: str(bits.shape),
)
def test_palette_round_trip(isa, bits):
    assert_decodes("palette", palette.encode_rows(as_bytes(bits), bits.shape[1]), as_bytes(bits))


def test_only_runs_with_a_rare_exponent_are_verbatim(isa):
    bits = np.resize(np.arange(0x38, 0x40, dtype=np.uint16) << 8, (4, 100))
    bits[:, ::3] |= 0x8000
    bits[0, 63] = bits[3, 64] = 0x0100
    stored = palette.encode_rows(as_bytes(bits), 100)
    assert struct.unpack_from("<III", stored) == (4, 100, 2)
    assert struct.unpack_from("<II", stored, 64 + 8 * 96 + 2 * 64) == (0, 7)


@pytest.mark.parametrize("encoding", ["huffman", "palette"])
def test_bytes_do_not_depend_on_the_instruction_set(isa, encoding):
    source, layout = as_bytes(with_every_pattern(2000, 250)), Layout.of("BF16", (2000, 250))
    chunk, _ = encode_chunk(source, layout, [encoding])
    _native.use_isa("portable")
    assert chunk.encoding == encoding
    assert encode_chunk(source, layout, [encoding])[0] == chunk


def test_what_would_not_shrink_is_raw():
    source = np.random.default_rng(0).integers(0, 256, 2 * 99 * 70, np.uint8)
    chunk, stored = encode_chunk(source, Layout.of("BF16", (99, 70)), ["palette", "huffman"])
    assert chunk.encoding == "raw"
    assert_decodes("raw", stored, source)


@pytest.mark.parametrize("encoding", ["huffman", "palette"])
def test_damage_without_a_checksum_stays_in_bounds(isa, encoding):
    source = as_bytes(with_outliers(150, 128))
    stored = ENCODINGS[encoding].encode(source, Layout.of("BF16", (150, 128)))
    rng = np.random.default_rng(0)
    out = np.full(source.size + 64, 0xA5, np.uint8)
    hot_spots = np.r_[
        0:24, source.size // 2 : source.size // 2 + 200, stored.size - 300 : stored.size
    ]
    for _ in range(1500):
        damaged = stored.copy()
        damaged[rng.choice(hot_spots, 2)] = rng.integers(0, 256, 2)
        with contextlib.suppress(_native.FormatError):
            ENCODINGS[encoding].decode(damaged, out[: source.size])
    assert np.all(out[source.size :] == 0xA5)
    for size in range(0, stored.size - 64, 997):
        with pytest.raises(_native.FormatError):
            ENCODINGS[encoding].decode(stored[:size].copy(), out[: source.size])


def test_chunks_hold_whole_slabs_of_one_expert():
    matrix_bytes, row_bytes = 2 * 1000 * 960, 2 * 960
    spans = list(Layout.of("BF16", (3, 1000, 960)).cut(3 * matrix_bytes))
    assert [(span.stop - span.start) / row_bytes for span in spans] == [544, 456] * 3
    assert [span.start for span in spans[1:]] == [span.stop for span in spans[:-1]]
