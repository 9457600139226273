"""A product of two thin factors, as it is fitted to the difference of a matrix from its base."""

import math

import numpy as np

from unweight.codec.low_rank import Floats
from unweight.lowrank.pair import Loss, Pair
from unweight.lowrank.sweeps import Factor, Map, orthogonalise, step

_SAMPLE_WEIGHTS, _MIN_SAMPLE_ROWS = 1 << 16, 24
# A loss's softness is so many times the noise, by whether it is hinged. It is then raised until
# each line's weights add up to so much for each of its unknowns.
_SOFTNESS_PER_NOISE = {False: 1.5, True: 2.5}
_WEIGHT_PER_UNKNOWN = 8
_MIN_SOFTNESS = 2.0**-60
_SOFTNESS_TRIES = 8
_NOISE_MARGIN = 1.3  # A component is so much stronger than any that noise makes.
_LEAST_STRENGTH = 1e-6  # As a share of the greatest. Below it, FP32 sees nothing.
_OUTLIER_RATIO = 1024  # To a large difference.
_SPARE_COMPONENTS = 2
_SETTLED = 2  # So many times the softness is a small movement.
_MAX_SWEEPS = 16


class Product:
    """The factors so far, for the rows of `pair`. A sample of those sets each step's loss."""

    def __init__(self, pair: Pair, width: int, map_blocks: Map) -> None:
        self._map_blocks = map_blocks
        self._random = np.random.default_rng(0)
        self.right = Factor.of(self._random.standard_normal((width, pair.shape[1]), np.float32))
        self._take_sample(pair)
        sizes = np.abs(self.sample.differences()[:, :: 1 + pair.shape[1] // 256])
        large = float(np.quantile(sizes[sizes > 0], 0.99)) if sizes.any() else math.inf
        self._even_loss = Loss(max_error=min(Loss().max_error, _OUTLIER_RATIO * large))
        softness = max(_MIN_SOFTNESS, float(sizes.clip(0, large).mean()))
        self.loss = self._even_loss._replace(softness=softness)
        self.start(pair)
        self._step(by_rows=False, loss=self._even_loss)

    @property
    def width(self) -> int:
        return len(self.right.values)

    def start(self, pair: Pair) -> None:
        """Turn to other rows of the matrix, and find a first left factor for them."""
        self._take_sample(pair)
        self.right = Factor.of(self.right.values).orthonormal()
        self.left = self._project(pair, self.right.values)

    def settle(self, max_rank: int, rank: int = 0) -> int:
        """Sweep until the product stays put and no more components stand out. Count those.

        `rank` is the count so far.
        """
        for _ in range(_MAX_SWEEPS):
            self._improve(by_rows=False)
            before = self._sampled_products()
            self._improve(by_rows=True)
            movement = np.median(np.abs(self._sampled_products() - before).mean(axis=1))
            known, rank = rank, self._count_components()
            if rank == self.width < max_rank:
                self._widen(min(max_rank, rank + rank // 2 + 2 * _SPARE_COMPONENTS))
            elif movement <= _SETTLED * self.loss.softness and rank <= known:
                break
            else:
                self._keep(rank + rank // 8 + _SPARE_COMPONENTS)
        self._keep(rank + _SPARE_COMPONENTS)
        return rank

    def finish(self) -> int:
        """Sweep once with the hinged loss, and drop the spare components. Count the others."""
        self._improve(by_rows=False, is_hinged=True)
        self._improve(by_rows=True, is_hinged=True)
        self._keep(self._count_components(is_hinged=True))
        if self.width:
            self.left, self.right, _ = orthogonalise(self.left, Factor.of(self.right.values))
        return self.width

    def left_for(self, pair: Pair) -> Floats:
        """The left factor for more rows, to go with the finished right one."""
        right = self.right.values
        left = self._project(pair, right)
        for is_hinged in (False, False, True):
            loss = self.loss._replace(is_hinged=is_hinged)
            left = step(pair, True, left.values, right, loss, self._map_blocks)
        return left.values

    def _project(self, pair: Pair, right: Floats) -> Factor:
        zeros = np.zeros((len(right), pair.shape[0]), np.float32)
        return step(pair, True, zeros, right, self._even_loss, self._map_blocks)

    def _take_sample(self, pair: Pair) -> None:
        rows, columns = pair.shape
        count = min(rows, max(_MIN_SAMPLE_ROWS, _SAMPLE_WEIGHTS // columns))
        self.pair, self.sampled_rows = pair, np.linspace(0, rows - 1, count).astype(np.intp)
        self.sample = pair.block(self.sampled_rows)
        # An adapter may touch only one part of a fused matrix. The other lines have no noise.
        changes = self.sample.differences() != 0
        self._is_changed = changes.any(axis=1)
        changed_rows = rows * int(np.count_nonzero(self._is_changed)) // count
        self._changed_shape = (
            max(1, changed_rows),
            max(1, int(np.count_nonzero(changes.any(axis=0)))),
        )

    def _sampled_products(self) -> Floats:
        return self.left.values[:, self.sampled_rows].T @ self.right.values

    def _improve(self, by_rows: bool, is_hinged: bool = False) -> None:
        self._adapt_loss(by_rows, is_hinged)
        self._step(by_rows, self.loss)

    def _step(self, by_rows: bool, loss: Loss) -> None:
        moved, held = (self.left, self.right) if by_rows else (self.right, self.left)
        moved, held, _ = orthogonalise(moved, held)
        moved = step(self.pair, by_rows, moved.values, held.values, loss, self._map_blocks)
        self.left, self.right = (moved, held) if by_rows else (held, moved)

    def _adapt_loss(self, by_rows: bool, is_hinged: bool) -> float:
        """Suit the loss to the sample's noise, which depends on it in turn.

        Returns the strength of the strongest component that such noise makes.
        """
        products, (rows, columns) = self._sampled_products(), self.pair.shape
        least_weight = min(0.5, _WEIGHT_PER_UNKNOWN * self.width / self._changed_shape[by_rows])
        for _ in range(_SOFTNESS_TRIES):
            loss = self.loss._replace(is_hinged=is_hinged)
            residuals, weights = self.sample.compare(products.copy(), loss)
            squares, totals = np.einsum("ij,ij->i", residuals, residuals), weights.sum(axis=1)
            noisy = self._is_changed & (totals > 0)
            noise = math.sqrt(np.median(squares[noisy] / totals[noisy])) if noisy.any() else 0
            weight = max(float(totals.mean()) / columns, 1 / weights.size)
            wanted = _SOFTNESS_PER_NOISE[is_hinged] * noise, loss.softness * least_weight / weight
            self.loss = loss._replace(softness=max(_MIN_SOFTNESS, *wanted))
            if abs(self.loss.softness / loss.softness - 1) < 0.1:
                break
        energy = float(squares.mean()) * rows
        return sum(math.sqrt(energy / lines) for lines in self._changed_shape) / weight

    def _count_components(self, is_hinged: bool = False) -> int:
        """Put the strongest components first, and count those that noise would not explain."""
        spurious = self._adapt_loss(True, is_hinged)
        self.left, self.right, strengths = orthogonalise(self.left, self.right)
        return int(
            np.count_nonzero(
                strengths > max(_NOISE_MARGIN * spurious, _LEAST_STRENGTH * strengths[0])
            )
        )

    def _keep(self, width: int) -> None:
        self.left = self.left._replace(values=self.left.values[:width])
        self.right = self.right._replace(values=self.right.values[:width])

    def _widen(self, width: int) -> None:
        more = width - self.width
        guesses = self._random.standard_normal((more, self.pair.shape[1]), np.float32)
        self.right = self.right._replace(values=np.vstack([self.right.values, guesses]))
        self.left = self.left._replace(values=np.pad(self.left.values, ((0, more), (0, 0))))
        self._step(by_rows=True, loss=self.loss)
