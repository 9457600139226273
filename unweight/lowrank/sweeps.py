"""Alternating least squares: a step for one factor, while the other is held.

A *line* is a row of the matrix for the left factor, and a column for the right one.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unweight.codec.low_rank import Floats
from unweight.lowrank.pair import Loss, Pair

Doubles = NDArray[np.floating[Any]]
Map = Callable[[Callable[[int], None], range], Iterable[None]]  # Like `map`, perhaps on threads.

_BLOCK_WEIGHTS = 1 << 18  # A block's arrays stay in the cache, and Python's share is small.
_BLOCK_LINES = 32  # A block has a multiple of so many.
_CONJUGATE_STEPS = 2
# A line with few elements near the edge of their slack would overshoot without it.
_DAMPING = 0.05


class Factor(NamedTuple):
    """One side of a product."""

    values: Floats  # For each component, a value for each line.
    line_weights: Floats  # The mean weight of each line's elements.

    @classmethod
    def of(cls, values: Floats) -> "Factor":
        return cls(values, np.ones(values.shape[1], np.float32))

    def gram_root(self) -> Doubles:
        """The Cholesky factor of its components' Gram matrix, with each line weighted."""
        weighted = self.values * np.sqrt(self.line_weights / self.line_weights.mean(), dtype=float)
        gram = weighted @ weighted.T
        return np.linalg.cholesky(gram + np.diag(1e-12 * gram.diagonal() + 1e-100))

    def orthonormal(self) -> "Factor":
        return self.mixed(np.linalg.inv(self.gram_root()))

    def mixed(self, mixing: Doubles) -> "Factor":
        return self._replace(values=(mixing @ self.values).astype(np.float32))


def orthogonalise(moved: Factor, held: Factor) -> tuple[Factor, Factor, Doubles]:
    """The same product from orthogonal components, the strongest first, and their strengths.

    Those of `held` have a norm of 1.
    """
    moved_root, held_root = moved.gram_root(), held.gram_root()
    _, strengths, turn = np.linalg.svd(moved_root.T @ held_root)
    return moved.mixed(turn @ held_root.T), held.mixed(turn @ np.linalg.inv(held_root)), strengths


def step(
    pair: Pair, by_rows: bool, moved: Floats, held: Floats, loss: Loss, map_blocks: Map
) -> Factor:
    """A Newton step for each line of `moved`. The components of `held` must be orthonormal."""
    lines, length = moved.shape[1], held.shape[1]
    count = max(1, _BLOCK_WEIGHTS // length // _BLOCK_LINES) * _BLOCK_LINES
    result = Factor.of(moved.copy())

    def solve(first: int) -> None:
        span = slice(first, first + count)
        block = pair.block(span) if by_rows else pair.block(columns=span)
        with np.errstate(all="ignore"):
            change, result.line_weights[span] = _solve(block, by_rows, moved[:, span], held, loss)
            result.values[:, span] += change

    list(map_blocks(solve, range(0, lines, count)))
    return result


def _solve(
    block: Pair, by_rows: bool, values: Floats, held: Floats, loss: Loss
) -> tuple[Floats, Floats]:
    """The change to each of a block's lines, by conjugate gradients, and their mean weights."""

    def spread(values: Floats, out: Floats | None = None) -> Floats:
        return np.matmul(values.T, held, out) if by_rows else np.matmul(held.T, values, out)

    def gather(elements: Floats) -> Floats:
        return held @ (elements.T if by_rows else elements)

    scratch, weights = block.compare(spread(values), loss)
    direction = residual = gather(scratch)
    if loss.softness == math.inf:  # With equal weights, the gradient is the whole way.
        return residual, np.ones(values.shape[1], np.float32)
    mean = np.full(held.shape[1], 1 / held.shape[1], np.float32)
    line_weights = weights @ mean if by_rows else mean @ weights
    damping = _DAMPING * line_weights.mean() * (1 - line_weights)
    change, norm = np.zeros_like(residual), _dots(residual, residual)
    for _ in range(_CONJUGATE_STEPS):
        curved = gather(np.multiply(spread(direction, scratch), weights, scratch))
        curved += damping * direction
        length = _ratios(norm, _dots(direction, curved))
        change += length * direction
        residual = residual - length * curved
        norm, before = _dots(residual, residual), norm
        direction = residual + _ratios(norm, before) * direction
    return change, line_weights


def _dots(a: Floats, b: Floats) -> Floats:
    dots: Floats = np.einsum("kl,kl->l", a, b)
    return dots


def _ratios(a: Floats, b: Floats) -> Floats:
    return np.where(b > 0, a / b, 0)
