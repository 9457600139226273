"""Launches the Hopper kernels."""

import functools
import itertools
import struct
from collections.abc import Collection, Sequence

from unweight.cuda.build import compiler
from unweight.cuda.driver import Device
from unweight.cuda.grouped import GroupedMatmul, Groups, Router
from unweight.cuda.huffman import HuffmanDecoder
from unweight.cuda.kernel import MAX_PREPARED, TENSOR_MAP_BYTES, Kernel, Launch, tensor_map
from unweight.cuda.matmul import Matmul, PreparedMatmul
from unweight.cuda.schedule import Schedule, choose, kernels_to_tune, split
from unweight.cuda.tiles import TILE_ROWS, TiledMatrix
from unweight.cuda.variants import (
    HOPPER_ARCH,
    HOPPER_DECODE,
    HOPPER_GROUPED_MATMULS,
    HUFFMAN_DECODER,
    MAX_MATRICES,
    ROUTER,
    VARIANTS,
    HopperVariant,
    Variant,
    group_sizes,
)
from unweight.cuda.workspace import Allocate, Workspaces

# The parameters of matmul.cu: those that change with each call, each Operand, and the rest.
_CHANGING = f"{TENSOR_MAP_BYTES}s2Q{MAX_MATRICES}Q"
_OPERAND = struct.Struct("<5Q2IQ2I")
_REST = struct.Struct("<4Q2I2I5I")
_NO_OPERAND = _OPERAND.pack(*[0] * 9, 0xFFFFFFFF)  # Its first row tile is never reached.
_DECODE = struct.Struct("<2I5Q2I")


class Hopper:
    """It loads `variants` at once, since loading cannot be captured, and uses no others.

    With `wait_limit_ms`, a matmul traps if one of its barriers keeps it waiting for longer.
    """

    name = "hopper"
    # By arithmetic, decoding the whole matrix for cuBLAS costs less than a fifth beyond this.
    max_fused_tokens = 2048

    def __init__(
        self,
        device: Device,
        variants: Collection[Variant] = VARIANTS["hopper"],
        wait_limit_ms: int = 0,
    ) -> None:
        self.device = device
        self.variants = tuple(variants)
        self.workspaces = Workspaces(device)
        self.huffman = HuffmanDecoder(device, HUFFMAN_DECODER in variants, shares_sm=True)
        self.router = Router(device, ROUTER in variants)
        self._wait_limit_ms = wait_limit_ms

        def load(variant: Variant, entry: str) -> Kernel:
            binary = compiler.binary(variant, HOPPER_ARCH)
            return Kernel(device, binary, entry, shares_sm=entry == "matmul")

        self._matmuls = {v: load(v, "matmul") for v in variants if isinstance(v, HopperVariant)}
        if HOPPER_DECODE in variants:
            self._decode = load(HOPPER_DECODE, "decode")
            self._gather = load(HOPPER_DECODE, "gather")

        self.tiles = tuple(tile for tile in ("palette", "exponent") if self._offered(tile))
        # Beyond one tile of tokens, gating would rebuild every weight twice as often.
        self.max_gated_tokens = max((v.tokens for v in self._offered("palette", 2)), default=0)
        self.group_sizes = group_sizes(variants)
        self.prepare = functools.lru_cache(MAX_PREPARED)(self._prepare)
        self.prepare_variant = functools.lru_cache(MAX_PREPARED)(self._prepare_variant)
        self._dense_launch = functools.lru_cache(MAX_PREPARED)(self._prepare_dense)

    def _offered(self, tile: str, matrices: int = 1) -> tuple[HopperVariant, ...]:
        kind = tile, matrices, False
        return tuple(v for v in self._matmuls if (v.tile, v.matrices, v.is_grouped) == kind)

    def kernels_to_tune(self, tokens: int) -> list[str]:
        return kernels_to_tune(self._offered("palette"), tokens)

    def _prepare(self, matmul: Matmul) -> PreparedMatmul:
        matmul.check()
        first = matmul.matrices[0]
        offered = self._offered(first.tile, 2 if matmul.is_gated else 1)
        if not offered:
            kind = "gated" if matmul.is_gated else first.tile
            raise ValueError(f"no {kind} matmul is loaded for {self.device.name}")
        outputs = matmul.matrices[:1] if matmul.is_gated else matmul.matrices
        rows = TILE_ROWS * sum(matrix.offsets.row_tiles for matrix in outputs)
        choice = choose(offered, rows, first.columns, matmul.tokens, self.device.sms, matmul.kernel)
        return self._prepare_variant(matmul, *choice)

    def _prepare_variant(
        self,
        matmul: Matmul,
        variant: HopperVariant,
        schedule: Schedule,
        groups: Groups | None = None,
        expert_rows: int = 0,
    ) -> PreparedMatmul:
        """With `groups`, each matrix is experts of `expert_rows`, concatenated."""
        matrices, device = matmul.matrices, self.device
        first_row_tiles = itertools.accumulate((m.offsets.row_tiles for m in matrices), initial=0)
        biases = matmul.biases or (0,) * len(matrices)
        operands = [
            _OPERAND.pack(*matrix.parts(), bias, expert_rows or matrix.rows, first_row_tile)
            for matrix, bias, first_row_tile in zip(matrices, biases, first_row_tiles, strict=False)
        ]
        operands += [_NO_OPERAND] * (MAX_MATRICES - len(operands))
        rest = _REST.pack(*(groups or Groups()), matmul.tokens, self._wait_limit_ms, *schedule)
        fixed = b"".join([*operands, rest])
        launch = Launch(self._matmuls[variant], schedule.blocks(device.sms), _CHANGING, fixed)

        box = matmul.tokens, matrices[0].input_stride, variant.tokens
        no_outs = (0,) * (MAX_MATRICES - (1 if matmul.is_gated else len(matrices)))
        sums_bytes, take = schedule.partial_sums_bytes(variant), self.workspaces.take

        def run(
            x: int,
            outs: Sequence[int],
            stream: int,
            early: bool = False,
            allocate: Allocate | None = None,
        ) -> None:
            sums, counters, _held = take(stream, sums_bytes, allocate) if sums_bytes else (0, 0, 0)
            launch(stream, early, tensor_map(device, x, *box), sums, counters, *outs, *no_outs)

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
        kind = routing.group_size, len(matrices)
        variant = next(v for v in HOPPER_GROUPED_MATMULS if (v.tokens, v.matrices) == kind)
        splits = _splits(rows, matrices[0].columns, routing.max_groups, self.device.sms)
        # One token's groups are all there, so they can be split evenly. Those of more may be empty.
        schedule = splits[0] if routing.tokens == 1 else splits[-1]
        tokens = 1 if request.shares_input else routing.routes
        matmul = Matmul(matrices, tokens, is_gated=request.is_gated)
        run = self.prepare_variant(matmul, variant, schedule, request.groups, rows)
        run(x, (out,), stream, False, allocate)

    def decode(self, weights: TiledMatrix, out: int, stream: int) -> None:
        self._dense_launch(weights, 0)(stream, False, 0, out)

    def gather(self, weights: TiledMatrix, indices: int, count: int, out: int, stream: int) -> None:
        self._dense_launch(weights, count)(stream, False, indices, out)

    def _prepare_dense(self, weights: TiledMatrix, indices: int) -> Launch:
        """Of that many chosen rows, or with zero of the whole matrix."""
        fixed = _DECODE.pack(weights.columns, weights.dense_stride, *weights.parts())
        if indices:
            return Launch(self._gather, indices, "2Q", fixed)
        return Launch(self._decode, weights.offsets.row_tiles * weights.offsets.steps, "2Q", fixed)


@functools.lru_cache(MAX_PREPARED)
def _splits(rows: int, columns: int, groups: int, sms: int) -> tuple[Schedule, ...]:
    return tuple(split(rows, columns, groups, sms))
