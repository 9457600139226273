"""How a backend is told of a stack of experts."""

from typing import NamedTuple

from torch import Tensor


class Stack(NamedTuple):
    # For a GPU, a tall payload for each half. For the CPU, one table of every expert's payloads.
    tensors: list[Tensor]
    experts: int
    rows: int  # Of one half.
    columns: int
    is_huffman: bool
