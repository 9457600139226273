"""A slow decoder that follows docs/format.md line by line and shares no code with the fast one.

It is for reading and for tests, and it trusts its input.
"""

import struct

import numpy as np
from numpy.typing import NDArray

from unweight.codec.reference_ans import decode_ans, decode_sparse

MAX_CODE_BITS = 11
STREAM_SYMBOLS = 4096
RUN_WEIGHTS = 64
RUN_BYTES = 96
FLOAT_BITS = {"BF16": (8, 7), "F16": (5, 10), "F32": (8, 23)}  # The exponent's and the mantissa's.


def decode_chunk(encoding: str, stored: bytes, source_bytes: int, base: bytes = b"") -> bytes:
    if encoding == "same":
        return base
    if encoding == "delta":
        return decode_ans(stored, base)
    if encoding == "sparse":
        return decode_sparse(stored, base)
    if encoding == "raw":
        return stored[:source_bytes]
    return {"huffman": decode_huffman, "palette": decode_palette, "ans": decode_ans}[encoding](
        stored
    )


def cast(data: bytes, source: str, target: str) -> bytes:
    """A base's tensor as another float type, by exact arithmetic on the fields."""
    (exponent_bits, mantissa_bits), (to_exponent_bits, to_bits) = map(
        FLOAT_BITS.__getitem__, (source, target)
    )
    sign_bit, to_sign_bit = exponent_bits + mantissa_bits, to_exponent_bits + to_bits
    elements = np.frombuffer(data, f"<u{(sign_bit + 1) // 8}").astype(np.int64)
    exponents, mantissas = np.divmod(elements % (1 << sign_bit), 1 << mantissa_bits)
    is_special = exponents == (1 << exponent_bits) - 1
    bias, to_bias = (1 << exponent_bits - 1) - 1, (1 << to_exponent_bits - 1) - 1
    significands = mantissas + (exponents > 0) * (1 << mantissa_bits)
    values = significands * 2.0 ** (np.maximum(exponents, 1) - bias - mantissa_bits)

    # Subnormal numbers have the spacing of the lowest binade. `rint` takes ties to even.
    binades = np.frexp(np.maximum(values, 2.0 ** (1 - to_bias)))[1].astype(np.int64) - 1
    steps = np.rint(values / 2.0 ** (binades - to_bits)).astype(np.int64)
    infinity = (1 << to_exponent_bits) - 1 << to_bits
    magnitudes = np.minimum((binades + to_bias - 1 << to_bits) + steps, infinity)
    results = np.where(is_special, infinity, magnitudes) | elements >> sign_bit << to_sign_bit
    results[is_special & (mantissas > 0)] = 0
    return bytes(results.astype(f"<u{(to_sign_bit + 1) // 8}").tobytes())


def decode_huffman(stored: bytes) -> bytes:
    count, width, rotation = struct.unpack_from("<IBB", stored)
    rest = np.frombuffer(stored, np.uint8, offset=8)
    planes = []
    for _ in range(width):
        mode, rest = rest[0], rest[1:]
        if mode == 0:
            plane, rest = rest[:count], rest[count:]
        elif mode == 1:
            plane, rest = np.full(count, rest[0]), rest[1:]
        else:
            plane, rest = _decode_coded_plane(rest, count)
        planes.append(plane)
    elements = np.stack(planes, axis=1).view(f"<u{width}")
    if rotation:
        elements = elements >> 1 | elements << (8 * width - 1)
    return elements.tobytes()


def _decode_coded_plane(
    data: NDArray[np.uint8], count: int
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The plane, and the bytes that follow it."""
    lengths = np.stack([data[:128] & 15, data[:128] >> 4], axis=1).ravel().astype(np.int64)
    streams = -(-count // STREAM_SYMBOLS)
    sizes = data[128 : 128 + 2 * streams].view("<u2").astype(np.int64)
    data = data[128 + 2 * streams :]

    # Canonical codes ascend by length and then by symbol, so each symbol owns the next
    # 2^(11 - length) of the 11-bit numbers: those that begin with its code.
    ranked = [symbol for symbol in np.argsort(lengths, kind="stable") if lengths[symbol]]
    symbol_at = np.repeat(ranked, 1 << (MAX_CODE_BITS - lengths[ranked]))
    bits = np.unpackbits(data[: sizes.sum()], bitorder="little")
    place_values = 1 << np.arange(MAX_CODE_BITS)[::-1]

    # All streams advance together. The last may run past its end, and that excess is dropped.
    cursors = 8 * (np.cumsum(sizes) - sizes)
    symbols = np.empty((streams, min(count, STREAM_SYMBOLS)), np.uint8)
    for i in range(symbols.shape[1]):
        windows = bits.take(cursors[:, None] + np.arange(MAX_CODE_BITS), mode="clip")
        symbols[:, i] = symbol_at[windows @ place_values]
        cursors += lengths[symbols[:, i]]
    return symbols.ravel()[:count], data[sizes.sum() :]


def decode_palette(stored: bytes) -> bytes:
    rows, columns, verbatim_runs = struct.unpack_from("<III", stored)
    data = np.frombuffer(stored, np.uint8)
    table = data[16:24]
    runs_end = 64 + rows * -(-columns // RUN_WEIGHTS) * RUN_BYTES
    verbatim_end = runs_end + verbatim_runs * RUN_WEIGHTS

    runs = data[64:runs_end].reshape(-1, RUN_BYTES)
    low, packed = runs[:, :RUN_WEIGHTS], runs[:, RUN_WEIGHTS:]
    codes = np.concatenate([packed & 15, packed >> 4], axis=1)
    high = table[codes & 7] | (codes & 8) << 4
    numbers = np.frombuffer(stored, "<u4", verbatim_runs, verbatim_end)
    high[numbers] = data[runs_end:verbatim_end].reshape(-1, RUN_WEIGHTS)
    return np.stack([low, high], axis=2).reshape(rows, -1, 2)[:, :columns].tobytes()
