"""Runs kernels on a GPU with arrays from the host, and compares the results with NumPy's."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unweight.cuda.driver import Device
from unweight.cuda.launchers import Launcher
from unweight.cuda.matmul import Matmul
from unweight.cuda.memory import Allocation
from unweight.cuda.tiles import INPUT_ALIGNMENT, TiledMatrix, pack_bits
from unweight.errors import UnweightError

Bits = NDArray[np.uint16]
Floats = NDArray[np.float64]
# The arguments of a launcher's `prepare_variant` after the matmul. Empty leaves it the choice.
Forced = tuple[Any, ...]


class WrongAnswer(UnweightError):
    pass


def to_bits(values: NDArray[Any]) -> Bits:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def to_floats(bits: Bits) -> Floats:
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def poisoned(device: Device, rows: int, stride: int) -> Allocation:
    """BF16 rows that are all NaN, so that an output that is never written cannot pass."""
    return Allocation.upload(device, np.full((rows, stride), 0xFFFF, np.uint16))


def expect_close(out: Bits, expected: Floats, slack: Floats) -> None:
    is_right = np.abs(to_floats(out) - expected) <= slack
    if not is_right.all():
        raise WrongAnswer(f"{is_right.size - is_right.sum()} of {is_right.size} outputs are wrong")


class Trial:
    """One matrix on a GPU, used with arrays on the host.

    With `decoded_tile` it is Huffman-resident, and is decoded to that kind of tile for matmuls.
    """

    def __init__(self, launcher: Launcher, bits: Bits, decoded_tile: str | None = None) -> None:
        self.launcher = launcher
        self.bits = bits
        resident = "huffman" if decoded_tile else "palette"
        self.packed = Allocation.upload(launcher.device, pack_bits(bits, resident))
        self.matrix = TiledMatrix(self.packed.address, len(bits), bits.shape[1], resident)
        self._decoded_tile = decoded_tile

    @functools.cached_property
    def tiled(self) -> TiledMatrix:
        """The matrix as a matmul takes it."""
        if not (tile := self._decoded_tile):
            return self.matrix
        self._high_parts = poisoned(self.launcher.device, 1, self.matrix.high_part_bytes(tile) // 2)
        self.launcher.huffman.decode(self.matrix, tile, self._high_parts.address, 0, sms=2)
        return self.matrix.with_high_parts(tile, self._high_parts.address)

    def multiply(self, x: Bits, forced: Forced = ()) -> Bits:
        return multiply([self], x, forced=forced)[0]

    def check_product(self, x: Bits, bias: Bits | None, forced: Forced = (), runs: int = 1) -> None:
        check_products([self], x, [bias], forced, runs)

    def decode(self, indices: NDArray[np.int64] | None = None) -> Bits:
        """The whole matrix, or those rows."""
        matrix, launcher = self.matrix, self.launcher
        count = matrix.rows if indices is None else len(indices)
        out = poisoned(launcher.device, count, matrix.dense_stride)
        if indices is not None:
            wanted = Allocation.upload(launcher.device, indices)
            decoder = launcher.huffman if matrix.needs_decoding else launcher
            decoder.gather(matrix, wanted.address, count, out.address, 0)
        elif matrix.needs_decoding:
            launcher.huffman.decode(matrix, "dense", out.address, 0)
        else:
            launcher.decode(matrix, out.address, 0)
        return out.download().reshape(count, -1)[:, : matrix.columns]


def multiply(
    trials: Sequence[Trial],
    x: Bits,
    biases: Sequence[Bits | None] = (),
    forced: Forced = (),
    runs: int = 1,
    is_gated: bool = False,
) -> list[Bits]:
    """The outputs of one matmul over all `trials`. Runs after the first start early."""
    launcher: Any = trials[0].launcher
    device, matrices = launcher.device, tuple(trial.tiled for trial in trials)
    padded = Allocation.upload(device, np.pad(x, ((0, 0), (0, -x.shape[1] % INPUT_ALIGNMENT))))
    held = [None if bias is None else Allocation.upload(device, bias) for bias in biases]
    matmul = Matmul(matrices, len(x), tuple(b.address if b else 0 for b in held), is_gated=is_gated)
    run = launcher.prepare_variant(matmul, *forced) if forced else launcher.prepare(matmul)

    outputs = matrices[:1] if is_gated else matrices
    all_outs = [[poisoned(device, len(x), m.output_stride) for m in outputs] for _ in range(runs)]
    for number, outs in enumerate(all_outs):
        run(padded.address, [out.address for out in outs], 0, early=number > 0)

    results = []
    for matrix, repeats in zip(outputs, zip(*all_outs, strict=True), strict=True):
        first, *others = (out.download().reshape(len(x), -1)[:, : matrix.rows] for out in repeats)
        if not all(np.array_equal(first, other) for other in others):
            raise WrongAnswer("the same product came out differently twice")
        results.append(first)
    return results


def check_products(
    trials: Sequence[Trial],
    x: Bits,
    biases: Sequence[Bits | None],
    forced: Forced = (),
    runs: int = 1,
) -> None:
    """Raises unless each output is right to within its own rounding and that of an FP32 sum."""
    outs = multiply(trials, x, biases, forced, runs)
    for trial, bias, out in zip(trials, biases, outs, strict=True):
        inputs, weights = to_floats(x), to_floats(trial.bits).T
        expected = inputs @ weights + (0 if bias is None else to_floats(bias))
        slack = 2**-8 * np.abs(expected) + 2**-16 * (np.abs(inputs) @ np.abs(weights))
        expect_close(out, expected, slack)
