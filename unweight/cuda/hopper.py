"""Launches the Hopper kernels."""

import struct
from typing import NamedTuple

from unweight.codec.layout import padded
from unweight.cuda import compiler, driver
from unweight.cuda.decoder import Decoder
from unweight.cuda.schedule import Schedule, choose
from unweight.cuda.tiles import OUTPUT_ALIGNMENT, TILE_ROWS, TILE_WARPS, Product, TiledMatrix
from unweight.cuda.variants import (
    ALL_HOPPER_MATMULS,
    HOPPER_ARCH,
    HOPPER_DECODE,
    HOPPER_MATMULS,
    HOPPER_ROUTER,
    HopperVariant,
)
from unweight.cuda.workspace import Workspace

# The Arguments of matmul.cu and of decode.cu.
_MATMUL = struct.Struct("<5Q2I5Q2I4Q4Q2I3I5I")
_DECODE = struct.Struct("<5Q2I2Q2I")


class Groups(NamedTuple):
    """The struct of groups.cuh."""

    sorted: int = 0
    order: int = 0
    chosen_experts: int = 0
    scales: int = 0
    experts: int = 0
    x_rows_per_route: int = 0


class Hopper:
    name = "hopper"
    # By arithmetic, decoding the whole matrix for cuBLAS costs less than a fifth beyond this.
    most_fused_tokens = 2048
    tiles: tuple[str, ...] = ("palette", "exponent")
    tile_tokens = tuple(variant.tokens for variant in HOPPER_MATMULS)

    def __init__(
        self,
        device: driver.Device,
        variants: tuple[HopperVariant, ...] = ALL_HOPPER_MATMULS,
    ) -> None:
        """Everything is loaded now, since loading synchronises and cannot be captured."""
        self.device, self.huffman = device, Decoder(device)
        self._matmuls = {
            v: driver.Kernel(device, compiler.binary(v, HOPPER_ARCH), "matmul") for v in variants
        }
        self.router = driver.Kernel(device, compiler.binary(HOPPER_ROUTER, HOPPER_ARCH), "route")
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
        rows, columns = product.weights.rows, product.weights.columns
        variant, schedule = choice or choose(
            rows, columns, product.tokens, self.device.sms, product.tile_tokens, bool(product.up)
        )
        self.launch(
            variant._replace(tile=product.weights.tile), schedule, product, stream, workspace
        )

    def launch(
        self,
        variant: HopperVariant,
        schedule: Schedule,
        product: Product,
        stream: int,
        workspace: Workspace,
        groups: Groups | None = None,
        rows: int = 0,
    ) -> None:
        """With `groups`, the weights are a stack of experts of `rows` each."""
        weights, sms, rows = product.weights, self.device.sms, rows or product.weights.rows
        sums = arrivals = 0
        if schedule.split_steps:
            arrivals = workspace.arrivals(4 * TILE_WARPS * sms)  # Fewer tiles than SMs are split.
            slot_bytes = 4 * TILE_ROWS * variant.tokens * variant.matrices
            sums = workspace.partial_sums(2 * schedule.split_blocks * slot_bytes)
        x = driver.tensor_map(
            self.device, product.x, product.tokens, weights.input_stride, variant.tokens
        )
        arguments = _MATMUL.pack(
            *weights.parts(),
            *(product.up or weights).parts(),
            *(product.bias, product.out, sums, arrivals),
            *(groups or Groups()),
            *(rows, product.tokens, padded(rows, OUTPUT_ALIGNMENT)),
            *schedule,
        )
        self._matmuls[variant].launch(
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
