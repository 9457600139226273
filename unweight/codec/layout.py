"""What the encoders need to know of a tensor, and where it is cut into chunks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from unweight._native import MAX_CHUNK_SOURCE_BYTES
from unweight.system import private_memory

Bytes = NDArray[np.uint8]

CHUNK_BYTES = 1 << 20
CHUNK_ALIGNMENT = 64
# A GPU warp multiplies 16 rows, so a chunk of whole such slabs gives each warp one palette.
SLAB_ROWS = 16
# Below this, the matrices of a 3-d tensor are convolution taps and not experts.
MIN_EXPERT_BYTES = 16 << 10

# Element width in bytes, and the left rotation that brings an 8-bit exponent into the top byte.
_PLANES = {
    "BF16": (2, 1),
    "F32": (4, 1),
    "C64": (4, 1),
    **dict.fromkeys(("F16", "I16", "U16"), (2, 0)),
    **dict.fromkeys(("I32", "U32"), (4, 0)),
    **dict.fromkeys(("F64", "I64", "U64"), (8, 0)),
}
_MANTISSA_BITS = {
    "BF16": 7,
    "F16": 10,
    **dict.fromkeys(("F32", "C64"), 23),
    **dict.fromkeys(("F8_E4M3", "F8_E4M3FNUZ"), 3),
    **dict.fromkeys(("F8_E5M2", "F8_E5M2FNUZ"), 2),
}


@dataclass(frozen=True)
class Layout:
    """The default describes plain bytes. `rows` and `columns` are set for BF16 matrices only."""

    width: int = 1
    rotation: int = 0
    rows: int = 0
    columns: int = 0
    mantissa_bits: int = 0  # Zero for all but the floats that ANS codes.
    row_weights: int = 0  # Those that feed one output, whatever the type and the dimensions.
    first_column: int = 0  # Where in its row a chunk starts.

    @classmethod
    def of(cls, dtype: str, shape: Sequence[int]) -> "Layout":
        """`dtype` is a safetensors name. A stack of experts gives the layout of one of them."""
        width, rotation = _PLANES.get(dtype, (1, 0))
        is_stack = len(shape) == 3 and 2 * math.prod(shape[1:]) >= MIN_EXPERT_BYTES
        is_matrix = dtype == "BF16" and (len(shape) == 2 or is_stack)
        has_rows = is_matrix and 0 < 2 * shape[-1] <= MAX_CHUNK_SOURCE_BYTES
        rows, columns = shape[-2:] if has_rows else (0, 0)
        row_weights = math.prod(shape[2 if is_stack else 1 :])
        return cls(width, rotation, rows, columns, _MANTISSA_BITS.get(dtype, 0), row_weights)

    def at(self, start: int) -> "Layout":
        """The layout of a chunk that begins `start` bytes into the tensor."""
        return replace(self, first_column=start // self.width % max(self.row_weights, 1))

    def cut(self, size: int, chunk_bytes: int = CHUNK_BYTES) -> Iterator[slice]:
        """The byte range of each chunk. A matrix is cut between rows, and experts kept apart."""
        if size == 0:
            return
        matrix_bytes, step = size, chunk_bytes
        if self.columns:
            row_bytes = 2 * self.columns
            slabs = max(1, chunk_bytes // (SLAB_ROWS * row_bytes))
            matrix_bytes = self.rows * row_bytes
            step = min(slabs * SLAB_ROWS, MAX_CHUNK_SOURCE_BYTES // row_bytes) * row_bytes
        for matrix in range(0, size, matrix_bytes):
            for start in range(matrix, matrix + matrix_bytes, step):
                yield slice(start, min(start + step, matrix + matrix_bytes))


def reserve(size: int) -> Bytes:
    """Memory that costs nothing until it is touched, and goes back to the system when freed.

    The heap promises neither: what a worker thread frees there stays with the process.
    """
    return np.frombuffer(private_memory(size), np.uint8)


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def padded(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def aligned(size: int) -> int:
    return padded(size, CHUNK_ALIGNMENT)
