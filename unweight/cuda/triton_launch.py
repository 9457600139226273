"""Launches the Triton kernels."""

import functools
import itertools
import struct
from collections.abc import Collection, Sequence

from unweight.codec.layout import SLAB_ROWS, ceil_div
from unweight.cuda.build import compiler
from unweight.cuda.driver import Device
from unweight.cuda.grouped import GroupedMatmul, Router
from unweight.cuda.huffman import HuffmanDecoder
from unweight.cuda.kernel import MAX_PREPARED, Kernel, Launch
from unweight.cuda.matmul import Matmul, PreparedMatmul
from unweight.cuda.tiles import INPUT_ALIGNMENT, TiledMatrix
from unweight.cuda.variants import (
    HUFFMAN_DECODER,
    MAX_MATRICES,
    ROUTER,
    TRITON_DECODE,
    TRITON_DECODE_STEPS,
    TRITON_GATHER,
    TRITON_GROUPED_MATMULS,
    TRITON_MATMULS,
    VARIANTS,
    Helper,
    TritonVariant,
    Variant,
    group_sizes,
)
from unweight.cuda.workspace import Allocate, Workspaces

# The parameters of triton_kernels.py, after those that change with each call.
_MATRIX = "5Q2I"
_MATMUL = struct.Struct(f"<{_MATRIX * MAX_MATRICES}{MAX_MATRICES}Q{MAX_MATRICES}I2I")
_DECODE = struct.Struct(f"<{_MATRIX}2I")


class Triton:
    """It loads `variants` at once, since loading cannot be captured, and uses no others.

    Its kernels wait on no mbarrier, so `wait_limit_ms` has nothing to bound.
    """

    name = "triton"
    # These kernels rebuild a tile for every 128 tokens, so cuBLAS is expected to win sooner.
    max_fused_tokens = 512
    max_gated_tokens = 0
    tiles: tuple[str, ...] = ("palette",)

    def __init__(
        self,
        device: Device,
        variants: Collection[Variant] = VARIANTS["triton"],
        wait_limit_ms: int = 0,
    ) -> None:
        self.device = device
        self.variants = tuple(variants)
        self.workspaces = Workspaces(device)
        self.huffman = HuffmanDecoder(device, HUFFMAN_DECODER in variants)
        self.router = Router(device, ROUTER in variants)
        self.group_sizes = group_sizes(variants)
        self._matmuls = [variant for variant in TRITON_MATMULS if variant in variants]
        arch = compiler.arch_name(device.capability)
        self._kernels: dict[Variant, Kernel] = {
            v: Kernel(device, compiler.binary(v, arch), _entry(v))
            for v in variants
            if isinstance(v, TritonVariant | Helper)
        }
        self.prepare = functools.lru_cache(MAX_PREPARED)(self._prepare)
        self._grouped_launch = functools.lru_cache(MAX_PREPARED)(self._prepare_grouped)
        self._dense_launch = functools.lru_cache(MAX_PREPARED)(self._prepare_dense)

    def kernels_to_tune(self, tokens: int) -> list[str]:
        return [variant.kernel for variant in self._matmuls]

    def _prepare(self, matmul: Matmul) -> PreparedMatmul:
        matmul.check()
        if matmul.is_gated or matmul.matrices[0].tile not in self.tiles:
            raise ValueError("the triton backend multiplies only palette tiles, and does not gate")
        named = [v for v in self._matmuls if v.kernel == matmul.kernel]
        wide_enough = [v for v in self._matmuls if v.tokens >= matmul.tokens]
        return self.prepare_variant(matmul, (*named, *wide_enough, self._matmuls[-1])[0])

    def prepare_variant(self, matmul: Matmul, variant: TritonVariant) -> PreparedMatmul:
        """All the matrices share one launch, which never starts early."""
        matrices, tokens = matmul.matrices, matmul.tokens
        # A matrix that is absent has no rows, so no program reaches its first.
        absent = (0,) * (MAX_MATRICES - len(matrices))
        counts = [*(_row_tiles(matrix.rows, variant) for matrix in matrices), *absent]
        *first_row_tiles, row_tiles = itertools.accumulate(counts, initial=0)
        parts = [p for matrix in (*matrices, *matrices[:1] * len(absent)) for p in matrix.parts()]
        biases = *(matmul.biases or (0,) * len(matrices)), *absent
        octets = matrices[0].input_stride // INPUT_ALIGNMENT
        fixed = _MATMUL.pack(*parts, *biases, *first_row_tiles, tokens, octets)
        blocks = row_tiles * ceil_div(tokens, variant.tokens)
        launch = Launch(self._kernels[variant], blocks, f"Q{MAX_MATRICES}Q", fixed)

        def run(
            x: int,
            outs: Sequence[int],
            stream: int,
            early: bool = False,
            allocate: Allocate | None = None,
        ) -> None:
            launch(stream, False, x, *outs, *absent)

        return run

    def multiply_experts(
        self,
        request: GroupedMatmul,
        x: int,
        out: int,
        stream: int,
        allocate: Allocate | None = None,
    ) -> None:
        routing, _, matrices, rows = request
        launch = self._grouped_launch(matrices, rows, routing.group_size, routing.max_groups)
        launch(stream, False, x, out, *request.groups)

    def _prepare_grouped(
        self, matrices: tuple[TiledMatrix, ...], rows: int, group_size: int, groups: int
    ) -> Launch:
        kind = group_size, len(matrices)
        variant = next(v for v in TRITON_GROUPED_MATMULS if (v.tokens, v.matrices) == kind)
        parts = [part for matrix in matrices for part in matrix.parts()]
        octets = matrices[0].input_stride // INPUT_ALIGNMENT
        fixed = struct.pack(f"<{_MATRIX * len(matrices)}2I", *parts, rows, octets)
        return Launch(self._kernels[variant], groups * _row_tiles(rows, variant), "6Q2I", fixed)

    def decode(self, weights: TiledMatrix, out: int, stream: int) -> None:
        self._dense_launch(weights, 0)(stream, False, 0, out)

    def gather(self, weights: TiledMatrix, indices: int, count: int, out: int, stream: int) -> None:
        self._dense_launch(weights, count)(stream, False, indices, out)

    def _prepare_dense(self, weights: TiledMatrix, indices: int) -> Launch:
        """Of that many chosen rows, or with zero of the whole matrix."""
        kernel = self._kernels[TRITON_GATHER if indices else TRITON_DECODE]
        items = indices or ceil_div(weights.rows, SLAB_ROWS)
        blocks = items * ceil_div(weights.offsets.steps, TRITON_DECODE_STEPS)
        fixed = _DECODE.pack(*weights.parts(), weights.columns, weights.dense_stride)
        return Launch(kernel, blocks, "2Q", fixed)


def _row_tiles(rows: int, variant: TritonVariant) -> int:
    return ceil_div(rows, variant.slabs * SLAB_ROWS)


def _entry(variant: TritonVariant | Helper) -> str:
    if isinstance(variant, Helper):
        return "decode"
    return "grouped" if variant.is_grouped else "matmul"
