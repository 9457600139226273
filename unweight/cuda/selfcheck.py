"""Runs every kernel of a backend against NumPy.

Usage: python -m unweight.cuda.selfcheck DEVICE BACKEND
It is a process of its own, since a kernel that hangs or faults takes its CUDA context with it.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from unweight.cuda.driver import Device
from unweight.cuda.fused_check import check_fused
from unweight.cuda.hopper import Hopper
from unweight.cuda.launchers import LAUNCHERS, Launcher
from unweight.cuda.schedule import schedules
from unweight.cuda.trial import Bits, Trial, WrongAnswer, to_bits
from unweight.cuda.variants import HOPPER_EXPONENT_MATMULS, HOPPER_MATMULS, TRITON_MATMULS
from unweight.errors import UnweightError

# The exit status that blames the kernels. Any other error only means that no check was made.
FAILED = 3


def _cases(launcher: Launcher, bits: Bits) -> Iterator[tuple[str, Trial, int, Any, int]]:
    """A name, a trial, a ragged count of tokens, the choice that forces a variant, and the runs."""
    direct = Trial(launcher, bits)
    decoded = {tile: Trial(launcher, bits, tile) for tile in launcher.tiles}
    if launcher.name == "triton":
        yield from ((v.name, direct, v.tokens + 3, v, 2) for v in TRITON_MATMULS)
    else:
        for variant, exponent in zip(HOPPER_MATMULS, HOPPER_EXPONENT_MATMULS, strict=True):
            tokens = variant.tokens - 3
            # The finest split has many blocks add up one tile. With no split, the ring wraps.
            finest, *_, whole = schedules(
                variant, len(bits), bits.shape[1], tokens, launcher.device.sms
            )
            yield from ((variant.name, direct, tokens, (variant, s), 2) for s in (finest, whole))
            yield exponent.name, decoded["exponent"], tokens, (exponent, whole), 1
    yield "transcode", decoded["palette"], 3, None, 1


def check(launcher: Launcher) -> None:
    rng = np.random.default_rng(0)
    rows, columns = 201, 13 * 64 + 5
    values = rng.normal(0, 0.02, (rows, columns))
    values.flat[rng.integers(0, values.size, 300)] = 1e-12
    values[[0, 127, 128, -1], [0, 63, 64, -1]] = 3
    bits, bias = to_bits(values), to_bits(rng.normal(0, 1, rows))
    for name, trial, tokens, choice, runs in _cases(launcher, bits):
        try:
            trial.check_product(to_bits(rng.normal(0, 1, (tokens, columns))), bias, choice, runs)
        except WrongAnswer as error:
            raise WrongAnswer(f"{name}: {error}") from None

    indices = np.array([200, 0, 77, 128])
    patterns = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    for weights, tile in itertools.product((bits, patterns), (None, "palette")):
        trial, form = Trial(launcher, weights, tile), "Huffman " if tile else ""
        if not np.array_equal(trial.decode(), weights):
            raise WrongAnswer(f"{form}decode: the weights are wrong")
        if not np.array_equal(trial.decode(indices), weights[indices]):
            raise WrongAnswer(f"{form}gather: the weights are wrong")
    if isinstance(launcher, Hopper):
        check_fused(launcher)


def main(ordinal: str, backend: str) -> int:
    status = 1  # Until the kernels are built and loaded.
    try:
        launcher = LAUNCHERS[backend](Device(int(ordinal)))
        status = FAILED
        check(launcher)
    except UnweightError as error:
        print(error, file=sys.stderr)
        return 1 if "OUT_OF_MEMORY" in str(error) else status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
