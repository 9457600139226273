"""Finds the low-rank term that makes a matrix's delta smaller, if there is one."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from unweight.codec.layout import ceil_div
from unweight.codec.low_rank import Matrix, Term
from unweight.lowrank.pair import Pair, StoredPair
from unweight.lowrank.product import Product
from unweight.lowrank.rounding import delta_bytes, round_factors
from unweight.lowrank.screen import Guess, useful_rank
from unweight.lowrank.sweeps import Map

# So much of a matrix is held and fitted, beside as much of its base. Its other rows are then read a
# piece at a time, and fitted to the right factor that those gave.
MAX_HELD_BYTES = 128 << 20
_HELD_RUNS = 8
_PIECE_BYTES = 32 << 20
# The rank is first sought in a few rows, so many for each component.
_LINES_PER_COMPONENT, _MIN_SEARCH_ROWS = 16, 256
_MIN_FORECAST_LINES = 384
_MAX_SHARE = 0.95  # Of the plain delta. The margin is for the error of a sample.
_ENTRY_BYTES = 128  # A term's entry in the manifest, and its padding.


def find_term(stored: StoredPair, guess: Guess, map_blocks: Map = map) -> Term | None:
    """Fit a term to the matrix. None if its delta would be no smaller with one."""
    matrix = stored.matrix
    runs = stored.spread_rows(max(1, MAX_HELD_BYTES // matrix.row_bytes), _HELD_RUNS)
    with _giving_up():
        if not (product := _fit(stored.read(runs), matrix, guess, map_blocks)):
            return None
        held = np.fromiter(itertools.chain(*runs), np.intp)
        left = np.empty((product.width, matrix.rows), np.float32)
        left[:, held] = product.left.values
        for piece in _other_rows(runs, matrix):
            left[:, piece.start : piece.stop] = product.left_for(stored.read([piece]))
        sample, rows = product.sample, held[product.sampled_rows]
        right, noise = product.right.values, product.loss.softness
        del product  # It holds the most memory, and rounding needs some.
        term, size = round_factors(left, right, sample, rows, matrix, noise)
        if size + _ENTRY_BYTES < _MAX_SHARE * delta_bytes(sample, sample.base, matrix):
            return term
    return None


def forecast_bytes(stored: StoredPair, guess: Guess) -> float:
    """About the size of the matrix's delta with a term, from a fit to a corner of it.

    It is infinite if no term is found.
    """
    matrix = stored.matrix
    lines = max(_MIN_FORECAST_LINES, _search_rows(guess) // 2)
    first = max(0, min(guess.first_row, matrix.rows - lines))
    pair = stored.read([range(first, min(first + lines, matrix.rows))], 2 * lines)
    with _giving_up():
        if product := _fit(pair, matrix, guess, map):
            factors = product.left.values, product.right.values
            sampled = product.sample, product.sampled_rows
            return round_factors(*factors, *sampled, matrix, product.loss.softness).expected_bytes
    return math.inf


@contextmanager
def _giving_up() -> Iterator[None]:
    """Weights can be any bits. A fit that they lead to a NaN ends, and nothing is lost."""
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        yield


def _first_width(guess: Guess) -> int:
    return guess.rank + guess.rank // 4 + 6


def _search_rows(guess: Guess) -> int:
    # In a faint update, only the small weights say anything.
    rows = _LINES_PER_COMPONENT * _first_width(guess) / min(1, 5 * guess.changed_share)
    return max(_MIN_SEARCH_ROWS, int(rows))


def _fit(pair: Pair, matrix: Matrix, guess: Guess, map_blocks: Map) -> Product | None:
    max_rank = min(useful_rank(matrix), *pair.shape)
    stride = max(1, pair.shape[0] // _search_rows(guess))
    few_rows = pair.block(slice(None, None, stride))
    product = Product(few_rows, min(max_rank, _first_width(guess)), map_blocks)
    if not (rank := product.settle(max_rank)):
        return None
    if stride > 1:
        product.start(pair)
        product.settle(max_rank, rank)
    return product if product.finish() else None


def _other_rows(runs: list[range], matrix: Matrix) -> Iterator[range]:
    count = ceil_div(_PIECE_BYTES, matrix.row_bytes)
    for run, stop in zip(runs, [*(run.start for run in runs[1:]), matrix.rows], strict=True):
        yield from (range(i, min(i + count, stop)) for i in range(run.stop, stop, count))
