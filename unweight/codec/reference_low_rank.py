"""The slow twin of a low-rank term. Like reference.py, it follows docs/format.md line by line."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from unweight.codec.reference import cast

TYPES = ("BF16", "F16", "F32")


def predict(
    term: bytes, rank: int, shape: tuple[int, int], dtype: str, base: bytes, base_type: str = ""
) -> bytes:
    """What a whole matrix's chunks are against. `base` has `base_type` if it is not cast."""
    if base_type:
        return cast(predict(term, rank, shape, "F32", cast(base, base_type, "F32")), "F32", dtype)
    product_type, sum_type = TYPES[term[0]], TYPES[term[1]]
    exponents = np.frombuffer(term, np.int8, rank, 2).tolist()
    bits = (byte >> i & 1 for byte in term[2 + rank :] for i in range(8))
    left, right = ([_component(bits, length) for _ in range(rank)] for length in shape)

    total = np.zeros(shape, np.float64)
    for exponent, of_rows, of_columns in zip(exponents, left, right, strict=True):
        total += 2.0**exponent * np.outer(of_rows, of_columns)
    product = _round(total.astype(np.float32).ravel(), product_type)
    elements = np.frombuffer(base, "<u4" if dtype == "F32" else "<u2")
    infinity = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}[dtype]
    with np.errstate(all="ignore"):
        sums = np.frombuffer(cast(base, dtype, "F32"), "<f4") + product
    result = _round(_round(sums, sum_type), dtype)
    is_moved = (product != 0) & (elements & infinity != infinity) & np.isfinite(result)
    moved = np.frombuffer(cast(result.tobytes(), "F32", dtype), elements.dtype)
    return np.where(is_moved, moved, elements).tobytes()


def _round(values: NDArray[np.float32], dtype: str) -> NDArray[np.float32]:
    return np.frombuffer(cast(cast(values.tobytes(), "F32", dtype), dtype, "F32"), "<f4")


def _component(bits: Iterator[int], length: int) -> list[int]:
    def number(count: int) -> int:
        return sum(next(bits) << i for i in range(count))

    low_bits, integers, used_bits = number(8), [], 0
    for _ in range(length):
        zeros = 0
        while not next(bits):
            zeros += 1
        code = zeros << low_bits | number(low_bits)
        integers.append(-(code + 1) // 2 if code % 2 else code // 2)
        used_bits += zeros + 1 + low_bits
    number(-used_bits % 8)
    return integers
