"""Rounds a fitted product's factors to integers, as coarsely as makes the delta smallest."""

import functools
import math
from typing import NamedTuple

import numpy as np

from unweight.codec import ans
from unweight.codec.layout import Bytes, Layout
from unweight.codec.low_rank import MAX_EXPONENT, MAX_INTEGER, MIN_EXPONENT, Floats, Matrix, Term
from unweight.lowrank.pair import Indices, Pair
from unweight.lowrank.sweeps import Factor, orthogonalise

_STATE_BYTES = 276  # A chunk's header and states, which do not grow with it.
_RICE_SPREAD = 4.5  # A Rice code for a Gaussian takes the bits of about so many deviations.
_MAX_OCTAVES = 8  # From the noise to a step.


class Rounding(NamedTuple):
    """A term, and what it is worth."""

    term: Term
    expected_bytes: float  # Of the term, and of the whole matrix's delta against it.


def delta_bytes(sample: Pair, base: Bytes, matrix: Matrix) -> float:
    """The size of the whole matrix's delta, to judge by that of `sample` against `base`."""
    stored = ans.encode_delta(sample.source.ravel(), Layout.of(sample.dtype, ()), base.ravel())
    return (
        max(0, stored.size - _STATE_BYTES) * matrix.rows * matrix.columns / math.prod(sample.shape)
    )


def round_factors(
    left: Floats, right: Floats, sample: Pair, rows: Indices, matrix: Matrix, noise: float
) -> Rounding:
    """The best term for a product. `sample` has those `rows` of it, and errors of about `noise`."""
    moved, held, strengths = orthogonalise(Factor.of(left), Factor.of(right))
    strengths = np.maximum(strengths, 2.0**MIN_EXPONENT)

    def term(octave: int, product_type: str, rows: Indices | slice) -> Term:
        # A step of one in any integer moves the product by about as much, in its norm.
        wanted = np.maximum(noise * 2.0**octave, strengths / MAX_INTEGER)
        exponents = np.rint(np.log2(wanted**2 / strengths)).clip(MIN_EXPONENT, MAX_EXPONENT)
        scales = 2.0 ** exponents[:, None]
        steps = np.sqrt(strengths[:, None] * scales)
        left = _integers(moved.values[:, rows] / steps) * scales.astype(np.float32)
        right = _integers(held.values * (steps / scales))
        return Term(exponents.astype(np.int8), left, right, product_type, sample.sum_type)

    @functools.cache
    def cost(octave: int, product_type: str) -> float:
        predicted = term(octave, product_type, rows).predict(sample.dtype, 0, sample.base.ravel())
        spread = _RICE_SPREAD * strengths / (noise * 2.0**octave)
        sides = (matrix.rows, left.shape[1]), (matrix.columns, right.shape[1])
        bits = sum(n * np.log2(2 + spread / math.sqrt(fitted)).sum() for n, fitted in sides)
        return delta_bytes(sample, predicted, matrix) + float(bits) / 8

    # PEFT's safe merge, and any merge of an adapter that is no wider than its base, rounds twice.
    octave = 1
    product_type = min(("F32", sample.sum_type), key=lambda dtype: cost(octave, dtype))
    for change in (-1, 1):
        for _ in range(_MAX_OCTAVES):
            if cost(octave + change, product_type) >= cost(octave, product_type):
                break
            octave += change
    return Rounding(term(octave, product_type, slice(None)), cost(octave, product_type))


def _integers(values: np.ndarray) -> Floats:
    return np.rint(values).clip(-MAX_INTEGER, MAX_INTEGER).astype(np.float32, order="C")
