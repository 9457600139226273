"""Launches the Triton kernels."""

import struct

from unweight.codec.layout import SLAB_ROWS, ceil_div
from unweight.cuda import compiler, driver
from unweight.cuda.decoder import Decoder
from unweight.cuda.tiles import INPUT_ALIGNMENT, Product, TiledMatrix
from unweight.cuda.variants import (
    TRITON_DECODE,
    TRITON_DECODE_STEPS,
    TRITON_GATHER,
    TRITON_MATMULS,
    TritonVariant,
    Variant,
)
from unweight.cuda.workspace import Workspace


class Triton:
    name = "triton"
    # These kernels rebuild a tile for every 128 tokens, so cuBLAS is expected to win sooner.
    most_fused_tokens = 512
    tiles: tuple[str, ...] = ("palette",)
    tile_tokens = tuple(variant.tokens for variant in TRITON_MATMULS)

    def __init__(self, device: driver.Device) -> None:
        self.device, self.huffman = device, Decoder(device)
        self._matmuls = {variant: self._load(variant, "matmul") for variant in TRITON_MATMULS}
        self._decode = self._load(TRITON_DECODE, "decode")
        self._gather = self._load(TRITON_GATHER, "decode")

    def _load(self, variant: Variant, entry: str) -> driver.Kernel:
        arch = compiler.arch_name(self.device.capability)
        return driver.Kernel(self.device, compiler.binary(variant, arch), entry)

    def multiply(
        self,
        product: Product,
        stream: int,
        workspace: Workspace,
        choice: TritonVariant | None = None,
    ) -> None:
        weights, tokens = product.weights, product.tokens
        width = product.tile_tokens or tokens
        variant = choice or next(
            (v for v in TRITON_MATMULS if v.tokens >= width), TRITON_MATMULS[-1]
        )
        blocks = ceil_div(weights.rows, variant.slabs * SLAB_ROWS) * ceil_div(
            tokens, variant.tokens
        )
        sizes = tokens, weights.input_stride // INPUT_ALIGNMENT, weights.output_stride
        values = (*weights.parts(), product.x, product.bias, product.out, *sizes, product.bias != 0)
        _launch(self._matmuls[variant], blocks, "QQQQQIIQQQIIII", values, stream)

    def decode(self, weights: TiledMatrix, out: int, stream: int) -> None:
        _launch_decode(self._decode, weights, 0, ceil_div(weights.rows, SLAB_ROWS), out, stream)

    def gather(self, weights: TiledMatrix, indices: int, count: int, out: int, stream: int) -> None:
        _launch_decode(self._gather, weights, indices, count, out, stream)


def _launch_decode(
    kernel: driver.Kernel, weights: TiledMatrix, indices: int, items: int, out: int, stream: int
) -> None:
    groups = ceil_div(weights.offsets.steps, TRITON_DECODE_STEPS)
    values = (*weights.parts(), indices, out, weights.columns, weights.dense_stride)
    _launch(kernel, items * groups, "QQQQQIIQQII", values, stream)


def _launch(
    kernel: driver.Kernel, blocks: int, types: str, values: tuple[int, ...], stream: int
) -> None:
    parameters = [struct.pack(code, value) for code, value in zip(types, values, strict=True)]
    # Triton appends pointers to scratch memory, which these kernels do not use.
    parameters += [bytes(8)] * (kernel.parameter_count - len(parameters))
    kernel.launch(blocks, parameters, stream)
