"""The self-check of Hopper's gated and grouped matmuls."""

import numpy as np
from numpy.typing import NDArray

from unweight.cuda import grouped
from unweight.cuda.driver import Allocation
from unweight.cuda.hopper import Hopper
from unweight.cuda.tiles import TILE_ROWS, Product
from unweight.cuda.trial import Bits, Trial, WrongAnswer, to_bits, to_floats
from unweight.cuda.variants import HOPPER_GATED_MATMULS
from unweight.cuda.workspace import OwnWorkspace

EXPERTS, SIZE = 3, 72  # Each matrix is square, and ragged both ways.


def check_fused(launcher: Hopper) -> None:
    rng, device = np.random.default_rng(0), launcher.device
    stacks = rng.normal(0, 0.1, (3, EXPERTS * TILE_ROWS, SIZE))
    stacks.flat[rng.integers(0, stacks.size, 300)] = 1e-12
    trials, workspace = (
        [Trial(launcher, to_bits(stack)) for stack in stacks],
        OwnWorkspace(device, 0),
    )
    gate, up, down = (to_floats(t.bits).reshape(EXPERTS, -1, SIZE)[:, :SIZE] for t in trials)
    matrices = tuple(trial.matrix for trial in trials)

    def gated(x: Bits, experts: NDArray[np.int64]) -> NDArray[np.float64]:
        a, b = (np.einsum("tc,trc->tr", to_floats(x), m[experts]) for m in (gate, up))
        return np.asarray(a / (1 + np.exp(-a)) * b)

    def zeros(rows: int) -> Allocation:
        return Allocation.upload(device, np.zeros((rows, SIZE), np.uint16))

    def compare(name: str, out: Allocation, expected: NDArray[np.float64]) -> None:
        errors = np.abs(to_floats(out.download().reshape(expected.shape)) - expected)
        if not np.all(errors <= 2**-6 * np.abs(expected).max(1, keepdims=True)):
            raise WrongAnswer(f"{name}: the outputs are wrong")

    first_gate, first_up = (Trial(launcher, trial.bits[:SIZE]) for trial in trials[:2])
    for variant in HOPPER_GATED_MATMULS:
        x = to_bits(rng.normal(0, 1, (variant.tokens - 3, SIZE)))
        given, out = Allocation.upload(device, x), zeros(len(x))
        product = Product(
            first_gate.matrix,
            given.address,
            len(x),
            0,
            out.address,
            False,
            variant.tokens,
            first_up.matrix,
        )
        launcher.multiply(product, 0, workspace)
        compare(variant.name, out, gated(x, np.zeros(len(x), np.int64)))

    for tokens in (1, 5, 20, 70):  # One of each size of group, with expert 1 left empty.
        x, scales = to_bits(rng.normal(0, 1, (tokens, SIZE))), rng.random(2 * tokens, np.float32)
        chosen = rng.permuted(np.tile(np.array([0, 2], np.int64), (tokens, 1)), axis=1).ravel()
        held = [Allocation.upload(device, array) for array in (chosen, scales)]
        routing = grouped.Routing(held[0].address, held[1].address, tokens, 2, EXPERTS)
        scratch, rows = Allocation(device, routing.scratch_bytes), x
        if tokens > 1:
            grouped.sort_routes(launcher, routing, scratch.address, 0)
            rows = x.take(scratch.download().view(np.uint32)[-routing.routes :], 0, mode="clip")
        given, between, out = Allocation.upload(device, rows), zeros(2 * tokens), zeros(2 * tokens)
        for stage, source, target in ((matrices[:2], given, between), (matrices[2:], between, out)):
            grouped.multiply(
                launcher,
                routing,
                scratch.address,
                stage,
                SIZE,
                source.address,
                target.address,
                0,
                workspace,
            )
        results = np.einsum("tc,trc->tr", gated(x.repeat(2, 0), chosen), down[chosen])
        compare(f"experts for {tokens} tokens", out, scales[:, None] * results)
