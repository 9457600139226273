"""The check of each variant against NumPy."""

from typing import NamedTuple

import numpy as np

from unweight.codec.layout import SLAB_ROWS
from unweight.cuda.driver import Device, DriverError
from unweight.cuda.launchers import LAUNCHERS, Launcher
from unweight.cuda.schedule import Schedule, schedules
from unweight.cuda.selfcheck import fused
from unweight.cuda.selfcheck.trial import (
    Bits,
    Trial,
    WrongAnswer,
    check_products,
    poisoned,
    to_bits,
)
from unweight.cuda.variants import (
    HUFFMAN_DECODER,
    ROUTER,
    TRITON_DECODE,
    TRITON_GATHER,
    VARIANTS,
    HopperVariant,
    TritonVariant,
    Variant,
)
from unweight.errors import UnweightError

# Every wait in these checks should take microseconds.
WAIT_LIMIT_MS = 1000
MAX_SECONDS = 30  # For one check, in case a kernel hangs elsewhere than at a barrier.
STEPS = 7  # More than any ring has stages.
COLUMNS = 64 * (STEPS - 1) + 5


class Verdict(NamedTuple):
    passed: bool
    reason: str
    is_conclusive: bool = True  # If not, it says nothing about the kernel and is not cached.


def prerequisites(backend: str, variant: Variant) -> tuple[Variant, ...]:
    """The other variants that its check runs."""
    if variant == HUFFMAN_DECODER:
        return VARIANTS[backend][:1]
    if isinstance(variant, HopperVariant | TritonVariant) and variant.is_grouped:
        return (ROUTER,)
    if isinstance(variant, HopperVariant) and variant.tile == "exponent":
        return (HUFFMAN_DECODER,)
    return ()


def judge(
    device: Device, backend: str, variant: Variant, wait_limit_ms: int = WAIT_LIMIT_MS
) -> Verdict:
    """Loads and checks one variant. If it traps or faults, this process's CUDA context is lost."""
    try:
        variants = (*prerequisites(backend, variant), variant)
        launcher = LAUNCHERS[backend](device, variants, wait_limit_ms)
    except UnweightError as error:
        return Verdict(False, f"could not be loaded: {error}", is_conclusive=False)
    try:
        check(launcher, variant)
    except WrongAnswer as error:
        return Verdict(False, str(error))
    except DriverError as error:
        if "OUT_OF_MEMORY" in str(error):
            return Verdict(False, f"could not be checked: {error}", is_conclusive=False)
        if str(error).endswith(("LAUNCH_FAILED", "ILLEGAL_INSTRUCTION")):  # A trap is either.
            return Verdict(False, f"trapped, as when a wait never ends: {error}")
        return Verdict(False, str(error))
    return Verdict(True, "passed")


def check(launcher: Launcher, variant: Variant) -> None:
    if variant == ROUTER:
        fused.check_router(launcher)
    elif not isinstance(variant, HopperVariant | TritonVariant):
        _check_decoder(launcher, variant)
    elif variant.is_grouped:
        fused.check_grouped(launcher, variant)
    elif isinstance(variant, TritonVariant):
        _check_triton_matmul(launcher, variant)
    elif variant.matrices == 2:
        fused.check_gated(launcher, variant)
    else:
        _check_matmul(launcher, variant)


def _normal(*shape: int) -> Bits:
    return to_bits(np.random.default_rng(shape).normal(0, 1, shape))


def _weights(rows: int, columns: int = COLUMNS) -> Bits:
    """A ragged matrix, with rare exponents in its corners and here and there."""
    rng = np.random.default_rng(rows)
    values = rng.normal(0, 0.02, (rows, columns))
    values.flat[rng.integers(0, values.size, rows)] = 1e-12
    values[[0, 0, -1, -1], [0, 63, 64, -1]] = 3
    return to_bits(values)


def _check_matmul(launcher: Launcher, variant: HopperVariant) -> None:
    decoded_tile = None if variant.tile == "palette" else variant.tile
    x = _normal(variant.tokens - 3, COLUMNS)
    # Three matrices in one launch. The first block takes a whole tile, which wraps its ring, and
    # then part of one. The second block ends that tile and begins the next.
    trials = [Trial(launcher, _weights(rows), decoded_tile) for rows in (128, 73, 10)]
    forced = variant, Schedule(STEPS, 1, 1, 2 * STEPS, 3)
    check_products(trials, x, (_normal(128), _normal(73), None), forced, 1 if decoded_tile else 2)
    if not decoded_tile:  # The finest split has many blocks add up one tile.
        finest = next(schedules(variant, 201, COLUMNS, len(x), launcher.device.sms))
        Trial(launcher, _weights(201)).check_product(x, None, (variant, finest))


def _check_triton_matmul(launcher: Launcher, variant: TritonVariant) -> None:
    """Three matrices in one launch, over two tiles of tokens."""
    columns = variant.wrapping_columns - 3
    rows = SLAB_ROWS * variant.slabs + 9, 18, 10
    trials = [Trial(launcher, _weights(count, columns)) for count in rows]
    biases = _normal(rows[0]), None, _normal(rows[2])
    check_products(trials, _normal(variant.tokens + 3, columns), biases, (variant,), runs=2)


def _check_decoder(launcher: Launcher, variant: Variant) -> None:
    every_pattern = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    indices = np.array([200, 0, 77, 128])
    for bits in (_weights(201), every_pattern):
        trial = Trial(launcher, bits, "palette" if variant == HUFFMAN_DECODER else None)
        if variant != TRITON_GATHER and not np.array_equal(trial.decode(), bits):
            raise WrongAnswer("the decoded weights are wrong")
        if variant != TRITON_DECODE and not np.array_equal(trial.decode(indices), bits[indices]):
            raise WrongAnswer("the gathered weights are wrong")
        if variant == HUFFMAN_DECODER:
            out = poisoned(launcher.device, len(bits), trial.matrix.dense_stride)
            launcher.decode(trial.tiled, out.address, 0)
            if not np.array_equal(out.download().reshape(len(bits), -1)[:, : bits.shape[1]], bits):
                raise WrongAnswer("the transcoded weights are wrong")
