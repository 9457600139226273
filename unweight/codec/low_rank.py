"""A matrix's low-rank term: its bytes, and what it predicts from the base."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unweight import _native
from unweight._native import FloatType, FormatError
from unweight.codec.casts import WIDTHS, cast
from unweight.codec.layout import CHUNK_ALIGNMENT, Bytes, aligned

Floats = NDArray[np.float32]

MAX_RANK = 256
MAX_FACTOR_VALUES = 1 << 24  # Of one matrix, so that its factors take 64 MiB at most.
MAX_INTEGER = (1 << 24) - 1
# Within these no product overflows FP32, or is small enough for a subnormal to matter.
MIN_EXPONENT, MAX_EXPONENT = -100, 64

_TYPES = ("BF16", "F16", "F32")


class Matrix(NamedTuple):
    """The type and the shape of a matrix, which may be an expert in a stack."""

    dtype: str
    rows: int
    columns: int

    @property
    def row_bytes(self) -> int:
        return self.columns * WIDTHS[self.dtype]

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    @property
    def max_rank(self) -> int:
        fitting = MAX_FACTOR_VALUES // (self.rows + self.columns)
        return min(MAX_RANK, self.rows, self.columns, fitting)

    def term_sizes(self, rank: int) -> range:
        """The bytes that a term of that rank can take. An integer takes from 1 to 26 bits."""
        most = 2 + rank + sum(_native.rice_bound(rank, n) for n in (self.rows, self.columns))
        least = 2 + 3 * rank + rank * (self.rows + self.columns) // 8
        return range(aligned(least), aligned(most) + 1, CHUNK_ALIGNMENT)


class Term(NamedTuple):
    """The sum, over components, of 2^exponent times the outer product of two rows of integers."""

    exponents: NDArray[np.int8]
    left: Floats  # Each component has an integer for each of the matrix's rows, times 2^exponent.
    right: Floats  # And one for each of its columns.
    product_type: str  # What the term is rounded to before it is added to the base.
    sum_type: str  # What the sum is rounded to, before it is given the matrix's own type.

    @property
    def rank(self) -> int:
        return self.exponents.size

    def predict(self, dtype: str, first: int, base: Bytes, base_type: str | None = None) -> Bytes:
        """Add the term to `base`, which is the matrix's elements from number `first` on.

        A base that has a `base_type` of its own keeps its precision until the sum is rounded.
        """
        if base_type:
            return cast(self.predict("F32", first, cast(base, base_type, "F32")), "F32", dtype)
        out, types = np.empty_like(base), (FloatType[self.product_type], FloatType[self.sum_type])
        _native.low_rank_predict(self.left, self.right, *types, FloatType[dtype], first, base, out)
        return out

    def to_bytes(self) -> Bytes:
        types = [_TYPES.index(self.product_type), _TYPES.index(self.sum_type)]
        parts = [np.array(types, np.uint8), self.exponents.view(np.uint8)]
        for integers in (np.ldexp(self.left, -self.exponents[:, None]), self.right):
            out = np.empty(_native.rice_bound(*integers.shape), np.uint8)
            parts.append(out[: _native.rice_encode(integers, out)])
        padding = np.zeros(-sum(map(len, parts)) % CHUNK_ALIGNMENT, np.uint8)
        return np.concatenate([*parts, padding])

    @classmethod
    def from_bytes(cls, data: Bytes, matrix: Matrix, rank: int) -> "Term":
        """Decode a term. `rank` must be within `max_rank`, and the size among `term_sizes`."""
        types, exponents, data = data[:2], data[2 : 2 + rank].view(np.int8), data[2 + rank :]
        if types.max() >= len(_TYPES):
            raise FormatError("rounds to an unknown type")
        if exponents.min() < MIN_EXPONENT or exponents.max() > MAX_EXPONENT:
            raise FormatError("has an exponent out of range")
        left, right = (np.empty((rank, n), np.float32) for n in (matrix.rows, matrix.columns))
        for integers in (left, right):
            data = data[_native.rice_decode(data, integers) :]
        if data.size >= CHUNK_ALIGNMENT:
            raise FormatError("has bytes left over")
        left *= np.ldexp(np.float32(1), exponents)[:, None]
        return cls(exponents.copy(), left, right, _TYPES[types[0]], _TYPES[types[1]])
