"""The short list of kernels that are built."""

from collections.abc import Collection
from typing import NamedTuple

from unweight import _native
from unweight.codec.layout import padded
from unweight.cuda.tiles import HIGH_PART_BYTES, TILE_COLUMNS

HOPPER_ARCH = "sm_90a"
MAX_MATRICES = 3  # In one launch. Enough for q, k and v.
MIN_OVERLAPPED_TOKENS = 128  # Below this, memory and not the tensor cores sets the pace.
TRITON_BUFFERS = 2  # In shared memory: one is being filled while the other is multiplied.


class HopperVariant(NamedTuple):
    tokens: int
    stages: int
    tile: str = "palette"
    matrices: int = 1  # Two for gate and up in one pass.
    is_grouped: bool = False
    overlaps: bool = False  # Whether a wgmma stays in flight while the next tile is rebuilt.

    @property
    def is_alternative(self) -> bool:
        """Whether it is wide enough to overlap and does not. Only a GPU can say which is faster."""
        return self.tokens >= MIN_OVERLAPPED_TOKENS and not self.overlaps

    @property
    def name(self) -> str:
        kind = "grouped_" * self.is_grouped + ("gated" if self.matrices == 2 else self.tile)
        return f"{kind}_t{self.tokens}_s{self.stages}" + "_wait" * self.is_alternative

    @property
    def kernel(self) -> str:
        """Its name in a plan."""
        return f"t{self.tokens}" + "-wait" * self.is_alternative

    @property
    def threads(self) -> int:
        """Two consumer warpgroups and the producer, as matmul.cu explains."""
        return 2 * 128 + (128 if self.matrices * self.tokens == 256 else 32)

    @property
    def blocks_per_sm(self) -> int:
        """Narrow variants leave room for the next kernel to start beside them."""
        return 2 if self.matrices * self.tokens <= 64 else 1

    @property
    def shared_bytes(self) -> int:
        """As ring.cuh lays it out. The kernel asserts that this is enough."""
        weights = _native.TILE_LOW_BYTES + HIGH_PART_BYTES[self.tile]
        if self.tile == "palette":
            weights += _native.TILE_MAX_SIDE_BYTES
        return 1024 + self.stages * (2 * self.tokens * TILE_COLUMNS + padded(weights + 24, 128))


class TritonVariant(NamedTuple):
    """A program multiplies `slabs` x 16 rows, and `steps` x 64 columns at a time."""

    tokens: int
    slabs: int
    steps: int
    warps: int
    matrices: int = 1  # Two for an expert's gate and up in one pass.
    is_grouped: bool = False

    @property
    def name(self) -> str:
        kind = "grouped" + "_gated" * (self.matrices == 2) if self.is_grouped else "matmul"
        return f"triton_{kind}_t{self.tokens}"

    @property
    def kernel(self) -> str:
        """Its name in a plan."""
        return f"t{self.tokens}"

    @property
    def wrapping_columns(self) -> int:
        """Enough for the loop to fill a buffer a second time, and to end on a part of a turn."""
        return (TRITON_BUFFERS * self.steps + 1) * TILE_COLUMNS


class Helper(NamedTuple):
    """A Triton kernel with only one form."""

    name: str


class CudaHelper(NamedTuple):
    """The kernels of one CUDA C++ file that has only one form."""

    name: str
    threads: int
    shared_bytes: int


Variant = HopperVariant | TritonVariant | Helper | CudaHelper

HOPPER_MATMULS = tuple(
    HopperVariant(tokens, stages, overlaps=tokens >= MIN_OVERLAPPED_TOKENS)
    for tokens, stages in [(8, 6), (16, 6), (32, 5), (64, 4), (128, 6), (256, 4)]
)
HOPPER_WAITING_MATMULS = tuple(v._replace(overlaps=False) for v in HOPPER_MATMULS if v.overlaps)
HOPPER_EXPONENT_MATMULS = tuple(v._replace(tile="exponent") for v in HOPPER_MATMULS)
HOPPER_GATED_MATMULS = tuple(v._replace(matrices=2) for v in HOPPER_MATMULS[:-1])
HOPPER_GROUPED_MATMULS = tuple(
    v._replace(matrices=matrices, is_grouped=True)
    for v in HOPPER_MATMULS
    if v.tokens in (8, 32, 128)
    for matrices in (2, 1)
)
ALL_HOPPER_MATMULS = (
    *HOPPER_MATMULS,
    *HOPPER_WAITING_MATMULS,
    *HOPPER_EXPONENT_MATMULS,
    *HOPPER_GATED_MATMULS,
    *HOPPER_GROUPED_MATMULS,
)
MAX_EXPERTS = 4095
ROUTER = CudaHelper("route", 256, 2 * 4 * (MAX_EXPERTS + 1))
HOPPER_DECODE = CudaHelper("decode", 256, 0)
HUFFMAN_DECODER = CudaHelper("huffman", 512, 4096)

# With few tokens a program takes one slab and its warps share the columns, so that even a short
# matrix gives every SM some work.
TRITON_MATMULS = (
    TritonVariant(16, 1, 4, 4),
    TritonVariant(64, 4, 1, 4),
    TritonVariant(128, 8, 1, 8),
)
TRITON_GROUPED_MATMULS = tuple(
    v._replace(matrices=matrices, is_grouped=True)
    for v in TRITON_MATMULS[:2]
    for matrices in (2, 1)
)
TRITON_DECODE = Helper("triton_decode")
TRITON_GATHER = Helper("triton_gather")
TRITON_DECODE_STEPS = 4

# In the order of the self-check, where a kernel comes after those that its check relies on.
VARIANTS: dict[str, tuple[Variant, ...]] = {
    "hopper": (HOPPER_DECODE, HUFFMAN_DECODER, ROUTER, *ALL_HOPPER_MATMULS),
    "triton": (
        TRITON_DECODE,
        TRITON_GATHER,
        HUFFMAN_DECODER,
        ROUTER,
        *TRITON_MATMULS,
        *TRITON_GROUPED_MATMULS,
    ),
}
# A backend can run only if it has one variant from each of these.
REQUIRED: dict[str, tuple[tuple[Variant, ...], ...]] = {
    "hopper": ((HOPPER_DECODE,), HOPPER_MATMULS),
    "triton": ((TRITON_DECODE,), (TRITON_GATHER,), TRITON_MATMULS),
}


def group_sizes(variants: Collection[Variant]) -> tuple[int, ...]:
    """The sizes of group that these can run: each needs the router, a gated matmul and down's."""
    sizes = [
        v.tokens for v in variants if isinstance(v, HopperVariant | TritonVariant) and v.is_grouped
    ]
    return tuple(sorted({s for s in sizes if sizes.count(s) == 2})) if ROUTER in variants else ()
