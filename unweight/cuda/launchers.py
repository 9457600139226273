"""The GPU backends, each with the same operations."""

from collections.abc import Callable, Collection
from typing import Protocol

from unweight.cuda.driver import Device
from unweight.cuda.grouped import GroupedMatmul, Router
from unweight.cuda.hopper import Hopper
from unweight.cuda.huffman import HuffmanDecoder
from unweight.cuda.matmul import Matmul, PreparedMatmul
from unweight.cuda.tiles import TiledMatrix
from unweight.cuda.triton_launch import Triton
from unweight.cuda.variants import Variant
from unweight.cuda.workspace import Allocate, Workspaces


class Launcher(Protocol):
    """A backend's kernels on one GPU. Nothing may be empty, and calls only queue work on `stream`.

    `decode` and `gather` are for palette-resident matrices, and `huffman` has theirs for the rest.
    """

    name: str
    device: Device
    variants: tuple[Variant, ...]  # Those that it may use.
    max_fused_tokens: int  # Beyond this, decoding the matrix for cuBLAS is expected to win.
    max_gated_tokens: int  # Beyond this, gate and up run apart. Zero if it cannot gate.
    group_sizes: tuple[int, ...]  # Of its grouped matmuls. Empty if it cannot run experts.
    tiles: tuple[str, ...]  # The kinds that its matmuls read.
    huffman: HuffmanDecoder
    router: Router
    workspaces: Workspaces

    @property
    def prepare(self) -> Callable[[Matmul], PreparedMatmul]:
        """Chooses the variant and packs the parameters. Equal requests share one cached result."""

    def kernels_to_tune(self, tokens: int) -> list[str]:
        """The values of `Matmul.kernel`, besides "auto", that could win at this many tokens."""

    def multiply_experts(
        self,
        request: GroupedMatmul,
        x: int,
        out: int,
        stream: int,
        allocate: Allocate | None = None,
    ) -> None: ...
    def decode(self, weights: TiledMatrix, out: int, stream: int) -> None: ...
    def gather(
        self, weights: TiledMatrix, indices: int, count: int, out: int, stream: int
    ) -> None: ...


# Each takes the device, the variants to load, and the limit on a wait in milliseconds, or zero.
LAUNCHERS: dict[str, Callable[[Device, Collection[Variant], int], Launcher]] = {
    "hopper": Hopper,
    "triton": Triton,
}
