"""Makes a term of a fitted product, with the rank and the precision that cost the least."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unweight.codec import ans
from unweight.codec.layout import Bytes, Layout
from unweight.codec.low_rank import MAX_EXPONENT, MAX_INTEGER, MIN_EXPONENT, Floats, Matrix, Term
from unweight.lowrank.pair import Indices, Pair
from unweight.lowrank.sweeps import Factor, orthogonalise

_RICE_SPREAD = 4.5  # A Rice code for a Gaussian takes the bits of about so many deviations.
_MAX_OCTAVES = 8  # From the noise to a step.


class Rounding(NamedTuple):
    """A term, and what it is worth."""

    term: Term
    expected_bytes: float  # Of the term, and of the whole matrix's delta against it.


def delta_bytes(sample: Pair, base: Bytes, matrix: Matrix) -> float:
    """The size of the whole matrix's delta, to judge by that of `sample` against `base`."""
    stored = ans.encode_delta(sample.source.ravel(), Layout.of(sample.dtype, ()), base.ravel())
    return ans.stack_bytes(stored) * matrix.rows * matrix.columns / math.prod(sample.shape)


def round_factors(
    left: Floats, right: Floats, sample: Pair, rows: Indices, matrix: Matrix, noise: float
) -> Rounding:
    """The best term for a product. `sample` has those `rows` of it, and errors of about `noise`."""
    moved, held, strengths = orthogonalise(Factor.of(left), Factor.of(right))
    strengths = np.maximum(strengths, 2.0**MIN_EXPONENT)

    def term(rank: int, octave: int, product_type: str, rows: Indices | slice) -> Term:
        # A step of one in any integer moves the product by about as much, in its norm.
        kept = strengths[:rank, None]
        wanted = np.maximum(noise * 2.0**octave, kept / MAX_INTEGER)
        exponents = np.rint(np.log2(wanted**2 / kept)).clip(MIN_EXPONENT, MAX_EXPONENT)
        scales = 2.0**exponents
        steps = np.sqrt(kept * scales)
        left = _integers(moved.values[:rank, rows] / steps) * scales.astype(np.float32)
        right = _integers(held.values[:rank] * (steps / scales))
        return Term(exponents.ravel().astype(np.int8), left, right, product_type, sample.sum_type)

    @functools.cache
    def cost(rank: int, octave: int, product_type: str) -> float:
        tried = term(rank, octave, product_type, rows)
        predicted = tried.predict(sample.dtype, 0, sample.base.ravel())
        spread = _RICE_SPREAD * strengths[:rank] / (noise * 2.0**octave)
        sides = (matrix.rows, left.shape[1]), (matrix.columns, right.shape[1])
        bits = sum(n * np.log2(2 + spread / math.sqrt(fitted)).sum() for n, fitted in sides)
        return delta_bytes(sample, predicted, matrix) + float(bits) / 8

    rank, octave = len(strengths), 1
    # PEFT's safe merge, and any merge of an adapter that is no wider than its base, rounds twice.
    dtype = min(("F32", sample.sum_type), key=functools.partial(cost, rank, octave))
    for end, change in ((-_MAX_OCTAVES, -1), (_MAX_OCTAVES, 1)):
        octave = _descend(lambda octave: cost(rank, octave, dtype), range(octave, end, change))
    rank = _descend(lambda rank: cost(rank, octave, dtype), range(rank, 0, -1))
    return Rounding(term(rank, octave, dtype, slice(None)), cost(rank, octave, dtype))


def _descend(cost: Callable[[int], float], choices: range) -> int:
    """The first choice that costs no more than the next."""
    return next((a for a, b in itertools.pairwise(choices) if cost(a) <= cost(b)), choices[-1])


def _integers(values: np.ndarray) -> Floats:
    return np.ascontiguousarray(np.rint(values).clip(-MAX_INTEGER, MAX_INTEGER), np.float32)
