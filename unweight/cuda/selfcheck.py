"""Runs every kernel of a backend against NumPy.

Usage: python -m unweight.cuda.selfcheck DEVICE BACKEND
It is a process of its own, since a kernel that hangs or faults takes its CUDA context with it.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unweight.cuda.driver import Allocation, Device
from unweight.cuda.launchers import LAUNCHERS, Launcher
from unweight.cuda.schedule import schedules
from unweight.cuda.tiles import Product, TiledMatrix, pack_bits
from unweight.cuda.variants import HOPPER_MATMULS, TRITON_MATMULS
from unweight.cuda.workspace import OwnWorkspace
from unweight.errors import UnweightError

Bits = NDArray[np.uint16]

# The exit status that blames the kernels. Any other error only means that no check was made.
FAILED = 3


class WrongAnswer(UnweightError):
    pass


def to_bits(values: NDArray[Any]) -> Bits:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def to_floats(bits: Bits) -> NDArray[np.float64]:
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


class Trial:
    """One matrix on a GPU, used with arrays on the host."""

    def __init__(self, launcher: Launcher, bits: Bits) -> None:
        self.launcher, self.bits, self._device = launcher, bits, launcher.device
        self.packed = Allocation.upload(self._device, pack_bits(bits))
        self._workspace = OwnWorkspace(self._device, 0)

    @property
    def matrix(self) -> TiledMatrix:
        return TiledMatrix(self.packed.address, *self.bits.shape)

    def multiply(
        self, x: Bits, bias: Bits | None = None, choice: Any = None, runs: int = 1
    ) -> Bits:
        """Runs after the first may start early, as they do in a model."""
        matrix = self.matrix
        padded = np.pad(x, ((0, 0), (0, matrix.input_stride - matrix.columns)))
        inputs = [Allocation.upload(self._device, a) for a in (padded, bias) if a is not None]
        outs = [self._poisoned(len(x), matrix.output_stride) for _ in range(runs)]
        for run, out in enumerate(outs):
            bias_address = 0 if bias is None else inputs[1].address
            product = Product(matrix, inputs[0].address, len(x), bias_address, out.address, run > 0)
            self.launcher.multiply(product, 0, self._workspace, choice)
        first, *others = (out.download().reshape(len(x), -1)[:, : matrix.rows] for out in outs)
        if not all(np.array_equal(first, other) for other in others):
            raise WrongAnswer("the same product came out differently twice")
        return first

    def decode(self, indices: NDArray[np.int64] | None = None) -> Bits:
        matrix = self.matrix
        count = matrix.rows if indices is None else len(indices)
        out = self._poisoned(count, matrix.dense_stride)
        if indices is None:
            self.launcher.decode(matrix, out.address, 0)
        else:
            wanted = Allocation.upload(self._device, indices)
            self.launcher.gather(matrix, wanted.address, count, out.address, 0)
        return out.download().reshape(count, -1)[:, : matrix.columns]

    def check_product(self, x: Bits, bias: Bits | None, choice: Any = None, runs: int = 1) -> None:
        """Right to within the rounding of the output and of an FP32 sum."""
        inputs, weights = to_floats(x), to_floats(self.bits).T
        expected = inputs @ weights + (0 if bias is None else to_floats(bias))
        slack = 2**-8 * np.abs(expected) + 2**-16 * (np.abs(inputs) @ np.abs(weights))
        right = np.abs(to_floats(self.multiply(x, bias, choice, runs)) - expected) <= slack
        if not right.all():
            raise WrongAnswer(f"{right.size - right.sum()} of {right.size} outputs are wrong")

    def _poisoned(self, rows: int, stride: int) -> Allocation:
        """All NaN, so that an output that is never written cannot pass."""
        return Allocation.upload(self._device, np.full((rows, stride), 0xFFFF, np.uint16))


def _choices(launcher: Launcher, rows: int, columns: int) -> Iterator[tuple[str, int, Any]]:
    """Each variant's name, a ragged count of tokens, and the choice that forces it."""
    if launcher.name == "triton":
        yield from ((variant.name, variant.tokens + 3, variant) for variant in TRITON_MATMULS)
        return
    for variant in HOPPER_MATMULS:
        tokens = variant.tokens - 3
        # The finest split has many blocks add up one tile. With no split, the ring wraps.
        finest, *_, whole = schedules(variant, rows, columns, tokens, launcher.device.sms)
        yield from ((variant.name, tokens, (variant, schedule)) for schedule in (finest, whole))


def check(launcher: Launcher) -> None:
    rng = np.random.default_rng(0)
    rows, columns = 201, 13 * 64 + 5
    values = rng.normal(0, 0.02, (rows, columns))
    values.flat[rng.integers(0, values.size, 300)] = 1e-12
    values[[0, 127, 128, -1], [0, 63, 64, -1]] = 3
    trial = Trial(launcher, to_bits(values))
    bias = to_bits(rng.normal(0, 1, rows))
    for name, tokens, choice in _choices(launcher, rows, columns):
        try:
            trial.check_product(to_bits(rng.normal(0, 1, (tokens, columns))), bias, choice, runs=2)
        except WrongAnswer as error:
            raise WrongAnswer(f"{name}: {error}") from None

    indices = np.array([200, 0, 77, 128])
    patterns = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    for decoding in (trial, Trial(launcher, patterns)):
        if not np.array_equal(decoding.decode(), decoding.bits):
            raise WrongAnswer("decode: the weights are wrong")
        if not np.array_equal(decoding.decode(indices), decoding.bits[indices]):
            raise WrongAnswer("gather: the weights are wrong")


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
