"""What a launcher is asked to multiply, and the prepared launch that it answers with."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from unweight.cuda.tiles import TiledMatrix
from unweight.cuda.variants import MAX_MATRICES
from unweight.cuda.workspace import Allocate


class Matmul(NamedTuple):
    """out = x @ matrix.T + bias for each of up to three matrices that share x. All is BF16."""

    matrices: tuple[TiledMatrix, ...]
    tokens: int
    biases: tuple[int, ...] = ()  # An address for each matrix, or zero. Empty if none has one.
    kernel: str = "auto"  # A name from a plan. One that the launcher lacks means "auto".
    # Then the matrices are gate and up, and the one output is silu(x @ gate.T) * (x @ up.T).
    is_gated: bool = False

    def check(self) -> None:
        """Raises unless one launch can serve it. A kernel would read out of bounds instead."""
        matrices = self.matrices
        if not 1 <= len(matrices) <= MAX_MATRICES or len(self.biases) not in (0, len(matrices)):
            raise ValueError(f"a matmul takes 1 to {MAX_MATRICES} matrices, and a bias for each")
        if len({(matrix.columns, matrix.tile) for matrix in matrices}) > 1:
            raise ValueError("the matrices of one matmul must agree in columns and kind of tile")
        if self.tokens < 1 or not all(matrix.rows and matrix.columns for matrix in matrices):
            raise ValueError("a matmul cannot be empty")
        if any(matrix.needs_decoding and not matrix.high_parts for matrix in matrices):
            raise ValueError("a Huffman-resident matrix needs its high parts decoded first")
        if self.is_gated and ([m.rows for m in matrices[1:]] != [matrices[0].rows] or self.biases):
            raise ValueError("a gated matmul takes two matrices of one shape, and no bias")


class PreparedMatmul(Protocol):
    def __call__(
        self,
        x: int,
        outs: Sequence[int],
        stream: int,
        early: bool = False,
        allocate: Allocate | None = None,
    ) -> None:
        """Queue it on `stream`. Any thread may call it.

        `x` starts on 16 bytes, and its rows are padded with zeros to the matrices' `input_stride`.
        Each output's rows have its matrix's `output_stride`.

        With `early`, it may read the matrices while the previous kernel still runs, so no work that
        is still queued may write them. `allocate` is for partial sums, in a capture or if large.
        """
