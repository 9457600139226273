"""Runs one matrix on a GPU with arrays from the host, and checks the results against NumPy."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unweight.cuda.driver import Allocation
from unweight.cuda.launchers import Launcher
from unweight.cuda.tiles import Product, TiledMatrix, pack_bits
from unweight.cuda.workspace import OwnWorkspace
from unweight.errors import UnweightError

Bits = NDArray[np.uint16]


class WrongAnswer(UnweightError):
    pass


def to_bits(values: NDArray[Any]) -> Bits:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def to_floats(bits: Bits) -> NDArray[np.float64]:
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


class Trial:
    """One matrix on a GPU, used with arrays on the host.

    With `decoded_tile` it is Huffman-resident, and is decoded to that kind of tile for products.
    """

    def __init__(self, launcher: Launcher, bits: Bits, decoded_tile: str | None = None) -> None:
        self.launcher, self.bits, self._device = launcher, bits, launcher.device
        self.packed = Allocation.upload(self._device, pack_bits(bits, bool(decoded_tile)))
        self.matrix = TiledMatrix(self.packed.address, len(bits), bits.shape[1], bool(decoded_tile))
        self._decoded_tile = decoded_tile
        self._workspace = OwnWorkspace(self._device, 0)

    @functools.cached_property
    def tiled(self) -> TiledMatrix:
        """The matrix as a matmul takes it."""
        if not (tile := self._decoded_tile):
            return self.matrix
        self._uppers = self._poisoned(1, self.matrix.upper_bytes(tile) // 2)
        self.launcher.huffman.decode(self.matrix, tile, self._uppers.address, 0, sms=2)
        return self.matrix._replace(tile=tile, decoded_uppers=self._uppers.address)

    def multiply(
        self, x: Bits, bias: Bits | None = None, choice: Any = None, runs: int = 1
    ) -> Bits:
        """Runs after the first may start early, as they do in a model."""
        matrix = self.tiled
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
        if indices is not None:
            wanted = Allocation.upload(self._device, indices)
            source = self.launcher.huffman if matrix.is_huffman else self.launcher
            source.gather(matrix, wanted.address, count, out.address, 0)
        elif matrix.is_huffman:
            self.launcher.huffman.decode(matrix, "dense", out.address, 0)
        else:
            self.launcher.decode(matrix, out.address, 0)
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
