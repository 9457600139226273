"""A matrix beside its base: in their files, and some of their rows in memory."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unweight import _native
from unweight.codec.casts import WIDTHS, cast
from unweight.codec.layout import CHUNK_BYTES, Bytes, reserve
from unweight.codec.low_rank import Floats, Matrix

Read = Callable[[int, int], Bytes]  # From an offset in the matrix, so many bytes.
Indices = NDArray[np.intp]

# Half a unit in the last place: as a share of a value's power of two, and among the subnormals.
_SLACKS = {"BF16": (2.0**-8, 0.0), "F16": (2.0**-11, 2.0**-25), "F32": (2.0**-24, 0.0)}
_MAX_ERROR = 2.0**32  # Sums of such squares stay within FP32.


class Loss(NamedTuple):
    """What a product's error costs at each element. By default, its square.

    A product is right anywhere within an element's *slack*, which is half a unit in its last place.
    So small elements say more, and a squared error is weighted by 1 / (1 + (slack / softness)^2).
    A hinged loss counts only the error beyond the slack, and sets in over `softness` either side of
    that edge. It finds a closer product, but only from one that is already close.
    """

    softness: float = math.inf
    max_error: float = _MAX_ERROR  # An element that is further off is left out, as is a NaN.
    is_hinged: bool = False


class Pair(NamedTuple):
    """The same rows of a matrix and of its base, each as a row of bytes."""

    dtype: str
    sum_type: str  # The coarsest type that holds the matrix's values, so what they were rounded to.
    source: Bytes
    base: Bytes

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.source), self.source.shape[1] // WIDTHS[self.dtype]

    def block(self, rows: slice | Indices = slice(None), columns: slice = slice(None)) -> "Pair":
        first, end, _ = columns.indices(self.shape[1])
        span = slice(first * WIDTHS[self.dtype], end * WIDTHS[self.dtype])
        return self._replace(source=self.source[rows, span], base=self.base[rows, span])

    def differences(self) -> Floats:
        """The matrix less its base, with zeros where that is huge or is not finite."""
        return self.compare(np.zeros(self.shape, np.float32), Loss())[0]

    def compare(self, products: Floats, loss: Loss) -> tuple[Floats, Floats]:
        """Each element's weighted residual, which is written over `products`, and its weight."""
        weights, dtype = np.empty_like(products), _native.FloatType[self.dtype]
        settings = *_SLACKS[self.sum_type], *loss
        _native.low_rank_compare(self.source, self.base, dtype, *settings, products, weights)
        return products, weights


class StoredPair(NamedTuple):
    """A matrix and its base, where they lie. Both are read as the matrix's type."""

    matrix: Matrix
    read_source: Read
    read_base: Read

    def spread_rows(self, count: int, runs: int) -> list[range]:
        """About `count` rows, in runs that go from the first row to the last."""
        rows = self.matrix.rows
        if count >= rows:
            return [range(rows)]
        runs = min(runs, count)
        length, gaps = count // runs, max(1, runs - 1)
        starts = (run * (rows - length) // gaps for run in range(runs))
        return [range(start, start + length) for start in starts]

    def read(self, runs: Sequence[range], columns: int | None = None) -> Pair:
        """Those rows, or only their first `columns`."""
        dtype, row_bytes = self.matrix.dtype, self.matrix.row_bytes
        kept_bytes = min(row_bytes, columns * WIDTHS[dtype]) if columns else row_bytes
        size = 2 * sum(map(len, runs)) * kept_bytes
        memory = reserve(size) if size > 4 * CHUNK_BYTES else np.empty(size, np.uint8)
        source, base = memory.reshape(2, -1, kept_bytes)
        done, step = 0, max(1, CHUNK_BYTES // row_bytes)
        for run in runs:
            for first in run[::step]:
                count = min(step, run.stop - first)
                for out, read in ((source, self.read_source), (base, self.read_base)):
                    data = read(first * row_bytes, count * row_bytes)
                    out[done : done + count] = data.reshape(count, -1)[:, :kept_bytes]
                done += count
        return Pair(dtype, _coarsest_type(source, dtype), source, base)


def _coarsest_type(source: Bytes, dtype: str) -> str:
    if dtype == "BF16":
        return dtype
    elements = source.reshape(-1, WIDTHS[dtype])
    sample = elements[:: len(elements) // 1024 | 1].ravel()
    values = cast(sample, dtype, "F32")
    for coarser in ("BF16", "F16"):
        if np.array_equal(cast(cast(sample, dtype, coarser), coarser, "F32"), values):
            return coarser
    return dtype
