"""The GPU backends, each with the same three operations."""

from collections.abc import Callable
from typing import Any, Protocol

from unweight.cuda.decoder import Decoder
from unweight.cuda.driver import Device
from unweight.cuda.hopper import Hopper
from unweight.cuda.tiles import Product, TiledMatrix
from unweight.cuda.triton_launch import Triton
from unweight.cuda.workspace import Workspace


class Launcher(Protocol):
    """Nothing may be empty. Every call only queues work on `stream`.

    `decode` and `gather` are for palette-resident matrices, and `huffman` has theirs for the rest.
    """

    name: str
    most_fused_tokens: int
    tiles: tuple[str, ...]  # The kinds that `multiply` reads.
    tile_tokens: tuple[int, ...]  # The widths of its variants.
    device: Device
    huffman: Decoder

    def multiply(
        self, product: Product, stream: int, workspace: Workspace, choice: Any = None
    ) -> None: ...
    def decode(self, weights: TiledMatrix, out: int, stream: int) -> None: ...
    def gather(
        self, weights: TiledMatrix, indices: int, count: int, out: int, stream: int
    ) -> None: ...


LAUNCHERS: dict[str, Callable[[Device], Launcher]] = {"hopper": Hopper, "triton": Triton}
