"""A cheap test that turns away a matrix whose difference from its base is not of low rank."""

from typing import NamedTuple

import numpy as np

from unweight.codec.casts import WIDTHS
from unweight.codec.low_rank import Floats, Matrix
from unweight.lowrank.pair import StoredPair

# With fewer changes than this, as after a training step, a plain delta is about as small.
_MIN_CHANGED_SHARE = 0.07
_PROBES, _PROBE_ROWS = 3, 4  # A fused matrix may have an adapter on only one of its parts.
_TEST_ROWS, _MIN_TEST_ROWS = 24, 4
_COLUMNS_PER_ROW = 1.5
_RIDGE = 1e-4  # Far above FP32's rounding, so that a Gram matrix is positive definite.


class Guess(NamedTuple):
    """What a sample says of a difference that is of low rank."""

    rank: int  # Often too few.
    changed_share: float  # Of the weights.
    first_row: int  # Of the sample.


def useful_rank(matrix: Matrix) -> int:
    """The greatest rank whose factors have at most a third as many values as the matrix."""
    return min(matrix.max_rank, matrix.rows * matrix.columns // (matrix.rows + matrix.columns) // 3)


def guess_rank(stored: StoredPair) -> Guess | None:
    """None unless a sample of the difference is of low rank, but for its rounding."""
    matrix = stored.matrix
    if not useful_rank(matrix):
        return None
    count = min(matrix.rows, matrix.columns, useful_rank(matrix) + _TEST_ROWS)
    for probe in stored.spread_rows(_PROBES * _PROBE_ROWS, _PROBES):
        if (share := _changed_share(stored, probe)) >= _MIN_CHANGED_SHARE:
            first = probe.start * (matrix.rows - count) // max(1, matrix.rows - len(probe))
            pair = stored.read([range(first, first + count)], int(_COLUMNS_PER_ROW * count / share))
            return _guess(pair.differences(), first)
    return None


def _changed_share(stored: StoredPair, rows: range) -> float:
    span = rows.start * stored.matrix.row_bytes, len(rows) * stored.matrix.row_bytes
    bits = f"u{WIDTHS[stored.matrix.dtype]}"
    changes = stored.read_source(*span).view(bits) != stored.read_base(*span).view(bits)
    return int(np.count_nonzero(changes)) / int(changes.size)


def _guess(sample: Floats, first_row: int) -> Guess | None:
    """In a matrix of low rank, the last rows of a sample follow from those before them.

    The pivots of a Cholesky factorisation say how much of each row does not.
    """
    # A few large columns would pass for components.
    norms = np.sqrt(np.einsum("ij,ij->j", sample, sample))
    columns = int(np.count_nonzero(norms))
    norms[norms == 0] = 1
    sample = sample[: 3 * columns // 4]
    sample /= norms
    gram = sample @ sample.T
    if (rows := np.flatnonzero(gram.diagonal() > 1e-20)).size < 2 * _MIN_TEST_ROWS:
        return None
    if rows.size < len(gram):
        gram = gram[np.ix_(rows, rows)]
    squares = gram.diagonal().copy()
    np.fill_diagonal(gram, squares * (1 + _RIDGE))
    try:
        pivots = np.linalg.cholesky(gram).diagonal() ** 2 / squares
    except np.linalg.LinAlgError:
        return None
    pivots /= 1 - np.arange(rows.size) / columns  # Even random rows have so much in common.
    unexplained = float(pivots[-min(_TEST_ROWS, rows.size // 4) :].mean())
    changes = sample[rows[::8]] != 0
    share = int(np.count_nonzero(changes)) / (len(changes) * columns)
    if unexplained > _rounding_share(share):
        return None
    return Guess(max(1, int(np.argmax(pivots < np.sqrt(unexplained)))), share, first_row)


def _rounding_share(changed_share: float) -> float:
    """The most of a difference that rounding can make up. The fewer weights moved, the more.

    The bounds are empirical: a merge that is rounded twice passes, and training does not.
    """
    return min(1 - 0.6 * changed_share, 1.6 * (1 - changed_share) + 0.004)
