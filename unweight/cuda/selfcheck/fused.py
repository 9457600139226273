"""The checks of the router, and of the gated and grouped matmuls."""

import numpy as np
from numpy.typing import NDArray

from unweight.cuda.grouped import GroupedMatmul, Routing
from unweight.cuda.launchers import Launcher
from unweight.cuda.memory import Allocation
from unweight.cuda.schedule import Schedule
from unweight.cuda.selfcheck import trial
from unweight.cuda.selfcheck.trial import Bits, Floats, Trial, WrongAnswer, to_bits, to_floats
from unweight.cuda.tiles import TILE_ROWS
from unweight.cuda.variants import HopperVariant, TritonVariant

EXPERTS = 3
SIZE = 72  # An expert is ragged both ways.


def _weights(rng: np.random.Generator, rows: int, columns: int) -> Bits:
    values = rng.normal(0, 0.1, (rows, columns))
    values.flat[rng.integers(0, values.size, 100)] = 1e-12
    return to_bits(values)


def _swiglu(gate: Floats, up: Floats) -> Floats:
    return np.asarray(gate / (1 + np.exp(-gate)) * up)


def _expect_close(out: Bits, expected: Floats) -> None:
    trial.expect_close(out, expected, 2**-7 * np.abs(expected).max(1, keepdims=True))


def check_gated(launcher: Launcher, variant: HopperVariant) -> None:
    """One tile is whole, which wraps the ring, and the other is split."""
    rng, steps = np.random.default_rng(0), 4
    trials = [Trial(launcher, _weights(rng, 201, 64 * steps - 3)) for _ in range(2)]
    x = to_bits(rng.normal(0, 1, (variant.tokens - 3, 64 * steps - 3)))
    forced = variant, Schedule(steps, 1, 1, steps, 2)
    (out,) = trial.multiply(trials, x, forced=forced, is_gated=True)
    _expect_close(out, _swiglu(*(to_floats(x) @ to_floats(t.bits).T for t in trials)))


class _Routes:
    """Each token goes to experts 0 and 2, which leaves expert 1 empty."""

    def __init__(self, launcher: Launcher, tokens: int, group_size: int) -> None:
        rng, device = np.random.default_rng(0), launcher.device
        self.chosen = rng.permuted(np.tile(np.array([0, 2], np.int64), (tokens, 1)), axis=1).ravel()
        self.scales = rng.random(2 * tokens, np.float32)
        self._held = [Allocation.upload(device, array) for array in (self.chosen, self.scales)]
        addresses = self._held[0].address, self._held[1].address
        self.routing = Routing(*addresses, tokens, 2, EXPERTS, (group_size,))
        self.scratch = trial.poisoned(device, 1, self.routing.scratch_bytes // 2)
        self.order: NDArray[np.int64] = np.arange(2)
        if tokens > 1:
            launcher.router.sort(self.routing, self.scratch.address, 0)
            words = self.scratch.download().view(np.uint32).astype(np.int64)
            self.groups = words[: -4 * tokens].reshape(-1, 4)[:, :3]
            self.order, self.tokens = words[-4 * tokens :].reshape(2, -1)


def check_router(launcher: Launcher) -> None:
    routes = _Routes(launcher, 11, 8)
    is_right = (
        sorted(routes.order) == list(range(22))
        and routes.chosen[routes.order].tolist() == [0] * 11 + [2] * 11
        and np.array_equal(routes.tokens, routes.order // 2)
        and routes.groups[:4].tolist() == [[0, 0, 8], [0, 8, 3], [2, 11, 8], [2, 19, 3]]
        and not routes.groups[4:, 2].any()
    )
    if not is_right:
        raise WrongAnswer("the routes are sorted wrongly")


def check_grouped(launcher: Launcher, variant: HopperVariant | TritonVariant) -> None:
    """A single token, which is not sorted, and then nearly a group for each expert."""
    rng, device, is_gated = np.random.default_rng(0), launcher.device, variant.matrices == 2
    columns = variant.wrapping_columns - 8 if isinstance(variant, TritonVariant) else SIZE
    trials = [
        Trial(launcher, _weights(rng, EXPERTS * TILE_ROWS, columns))
        for _ in range(variant.matrices)
    ]
    experts = [to_floats(t.bits).reshape(EXPERTS, -1, columns)[:, :SIZE] for t in trials]
    matrices = tuple(t.matrix for t in trials)
    for tokens in (1, variant.tokens - 3):
        routes = _Routes(launcher, tokens, variant.tokens)
        request = GroupedMatmul(routes.routing, routes.scratch.address, matrices, SIZE)
        x = to_bits(rng.normal(0, 1, (1 if request.shares_input else 2 * tokens, columns)))
        given, out = Allocation.upload(device, x), trial.poisoned(device, 2 * tokens, SIZE)
        launcher.multiply_experts(request, given.address, out.address, 0)
        inputs = np.broadcast_to(to_floats(x), (2 * tokens, columns))
        chosen = routes.chosen[routes.order]
        sums = [np.einsum("tc,trc->tr", inputs, weights[chosen]) for weights in experts]
        found = out.download().reshape(-1, SIZE)
        if is_gated:
            _expect_close(found, _swiglu(*sums))
        else:
            _expect_close(found[routes.order], routes.scales[routes.order, None] * sums[0])
