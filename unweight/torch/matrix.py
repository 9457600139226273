"""The compressed form of one weight matrix."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from unweight.torch import backends, ops
from unweight.torch.lazy import Lazy, LazyTensor


class PackedMatrix(nn.Module):
    """Calling it gives the dense matrix.

    It is a module of its own so that tied layers can hold the same one, and stay tied when they
    are moved, copied or loaded.
    """

    payload: Tensor
    prototype: Tensor

    def __init__(self, payload: Tensor, rows: int, columns: int) -> None:
        super().__init__()
        self.rows, self.columns = rows, columns
        # Integers, so `.to(dtype)` cannot harm them. It converts the empty prototype instead.
        self.register_buffer("payload", payload, persistent=False)
        prototype = payload.new_empty(0, dtype=torch.bfloat16)
        self.register_buffer("prototype", prototype, persistent=False)

    @classmethod
    def from_dense(cls, weight: Tensor, resident: str = "palette") -> "PackedMatrix":
        if weight.dtype != torch.bfloat16:
            raise TypeError(
                f"only BF16 weights are compressed, not {weight.dtype}; converting would round them"
            )
        if weight.ndim != 2:
            raise ValueError(f"a weight must be a matrix, not of shape {tuple(weight.shape)}")
        dense = weight.source() if isinstance(weight, LazyTensor) else weight
        return cls(backends.cpu.pack(dense.cpu()), *weight.shape).place(weight.device, resident)

    @property
    def resident(self) -> str:
        return backends.resident_of(self.payload)

    def place(self, device: torch.device, resident: str) -> Self:
        self.payload = backends.move(self.payload, self.rows, self.columns, device, resident)
        self.prototype = self.prototype.to(device)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `.to()` and `.cuda()`. Each kind of device has a layout of its own."""
        prototype = fn(self.prototype)
        self.place(prototype.device, self.resident).prototype = prototype
        return self

    def forward(self) -> Tensor:
        return ops.decode(self.payload, self.rows, self.columns).to(self.prototype.dtype)

    def snapshot(self) -> "PackedMatrix":
        """The same values, whatever is later loaded into this one. The payload is shared."""
        copy = PackedMatrix(self.payload, self.rows, self.columns)
        copy.prototype = self.prototype
        return copy

    def lazy(self, kind: type[Lazy]) -> Lazy:
        shape = (self.rows, self.columns)
        return kind(self, shape, self.prototype.dtype, self.payload.device)

    def extra_repr(self) -> str:
        bits = 8 * self.payload.nbytes / max(1, self.rows * self.columns)
        return f"{self.resident}, {bits:.2f} bits per weight"
