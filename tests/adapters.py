"""Weights with a low-rank update, for tests."""

import numpy as np

from unweight.codec.casts import WIDTHS, cast
from unweight.codec.low_rank import Term

from samples import as_bytes, widened


def rounded(values, dtype):
    """The bit patterns of the nearest values of a float type."""
    data = cast(as_bytes(np.asarray(values, np.float32)), "F32", dtype)
    return data.view(f"u{WIDTHS[dtype]}").reshape(values.shape)


def adapter(shape, rank, size=0.002, seed=0):
    """An update of that rank for each matrix, whose values have a deviation of `size`."""
    *stack, rows, columns = shape
    rng = np.random.default_rng([seed, rank, *shape])
    left, right = rng.normal(size=(*stack, rows, rank)), rng.normal(size=(*stack, rank, columns))
    return (size / rank**0.5 * left @ right).astype(np.float32)


def merged(bits, rank, size=0.002, seed=0):
    """BF16 weights with an adapter merged into them."""
    return rounded(widened(bits) + adapter(bits.shape, rank, size, seed), "BF16")


def random_term(matrix, rank, exponent, largest=100, types=("F32", "F32")):
    rng = np.random.default_rng(rank)
    exponents = np.maximum(exponent - rng.integers(0, 8, rank), -100).astype(np.int8)
    left, right = (
        rng.integers(-largest, largest + 1, (rank, length)).astype(np.float32)
        for length in (matrix.rows, matrix.columns)
    )
    return Term(exponents, np.ldexp(left, exponents[:, None]), right, *types)
