"""Launches the Hopper kernels."""

import struct

from unweight.cuda import compiler, driver
from unweight.cuda.decoder import Decoder
from unweight.cuda.schedule import Schedule, choose
from unweight.cuda.tiles import TILE_ROWS, TILE_WARPS, Product, TiledMatrix
from unweight.cuda.variants import (
    HOPPER_ARCH,
    HOPPER_DECODE,
    HOPPER_EXPONENT_MATMULS,
    HOPPER_MATMULS,
    HopperVariant,
)
from unweight.cuda.workspace import Workspace

# The Arguments of matmul.cu and of decode.cu.
_MATMUL = struct.Struct("<5Q2I4Q2I5I4x")
_DECODE = struct.Struct("<5Q2I2Q2I")


class Hopper:
    name = "hopper"
    # By arithmetic, decoding the whole matrix for cuBLAS costs less than a fifth beyond this.
    most_fused_tokens = 2048
    tiles: tuple[str, ...] = ("palette", "exponent")
    tile_tokens = tuple(variant.tokens for variant in HOPPER_MATMULS)

    def __init__(
        self,
        device: driver.Device,
        variants: tuple[HopperVariant, ...] = (*HOPPER_MATMULS, *HOPPER_EXPONENT_MATMULS),
    ) -> None:
        """Everything is loaded now, since loading synchronises and cannot be captured."""
        self.device, self.huffman = device, Decoder(device)
        self._matmuls = {
            v: driver.Kernel(device, compiler.binary(v, HOPPER_ARCH), "matmul") for v in variants
        }
        decoder = compiler.binary(HOPPER_DECODE, HOPPER_ARCH)
        self._decode, self._gather = (
            driver.Kernel(device, decoder, e) for e in ("decode", "gather")
        )

    def multiply(
        self,
        product: Product,
        stream: int,
        workspace: Workspace,
        choice: tuple[HopperVariant, Schedule] | None = None,
    ) -> None:
        weights, sms = product.weights, self.device.sms
        variant, schedule = choice or choose(
            weights.rows, weights.columns, product.tokens, sms, product.tile_tokens
        )
        sums = arrivals = 0
        if schedule.split_steps:
            arrivals = workspace.arrivals(4 * TILE_WARPS * sms)  # Fewer tiles than SMs are split.
            sums = workspace.partial_sums(
                2 * schedule.split_blocks * 4 * TILE_ROWS * variant.tokens
            )
        x = driver.tensor_map(
            self.device, product.x, product.tokens, weights.input_stride, variant.tokens
        )
        arguments = _MATMUL.pack(
            *weights.parts(),
            *(product.bias, product.out, sums, arrivals, product.tokens, weights.output_stride),
            *schedule,
        )
        self._matmuls[variant._replace(tile=weights.tile)].launch(
            schedule.blocks(sms), (x, arguments), stream, early=product.weights_are_settled
        )

    def decode(self, weights: TiledMatrix, out: int, stream: int) -> None:
        at = weights.offsets
        arguments = _DECODE.pack(*weights.parts(), 0, out, weights.columns, weights.dense_stride)
        self._decode.launch(at.row_tiles * at.steps, (arguments,), stream)

    def gather(self, weights: TiledMatrix, indices: int, count: int, out: int, stream: int) -> None:
        arguments = _DECODE.pack(
            *weights.parts(), indices, out, weights.columns, weights.dense_stride
        )
        self._gather.launch(count, (arguments,), stream)
