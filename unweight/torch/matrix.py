"""The compressed form of one weight matrix."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from unweight.torch import backends, ops
from unweight.torch.lazy import Lazy, LazyTensor


class Packed(nn.Module):
    """Calling it gives the dense values.

    It is a module of its own so that tied layers can hold the same one, and stay tied when they
    are moved, copied or loaded.
    """

    prototype: Tensor
    payload: Tensor  # The first.

    def __init__(self, shape: tuple[int, ...], payloads: list[Tensor]) -> None:
        super().__init__()
        self.shape, self.rows, self.columns = shape, shape[-2], shape[-1]
        # Payloads are integers, so `.to(dtype)` cannot harm them. It converts this instead.
        prototype = payloads[0].new_empty(0, dtype=torch.bfloat16)
        self.register_buffer("prototype", prototype, persistent=False)
        self._set_payloads(payloads)

    def _set_payloads(self, payloads: list[Tensor]) -> None:
        names = ["payload", *(f"payload_{i}" for i in range(1, len(payloads)))]
        self._buffers = {"prototype": self.prototype, **dict(zip(names, payloads, strict=True))}
        self._non_persistent_buffers_set = set(self._buffers)

    @property
    def payloads(self) -> list[Tensor]:
        return [t for name, t in self._buffers.items() if t is not None and name != "prototype"]

    @property
    def resident(self) -> str:
        return backends.resident_of(self.payload)

    def repacked(self, backend: backends.Backend, resident: str) -> list[Tensor]:
        """The payloads in another layout, and then on the host; or else themselves."""
        raise NotImplementedError

    def like(self, weight: Tensor) -> "Packed":
        """Other BF16 values, packed as these are."""
        raise NotImplementedError

    def place(self, device: torch.device, resident: str) -> Self:
        payloads = self.payloads
        if device.type != "meta" and not self.prototype.is_meta:
            backend = backends.backend_for(device)
            backend.hardware(device)
            payloads = self.repacked(backend, resident)
        self._set_payloads([payload.to(device) for payload in payloads])
        self.prototype = self.prototype.to(device)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `.to()` and `.cuda()`. Each kind of device has a layout of its own."""
        prototype = fn(self.prototype)
        self.place(prototype.device, self.resident).prototype = prototype
        return self

    def take_values(self, other: "Packed") -> None:
        vars(self).update(vars(other.snapshot()))

    def snapshot(self) -> Self:
        """The same values, whatever is later loaded into this one. The payloads are shared."""
        twin = object.__new__(type(self))
        vars(twin).update(
            {k: copy.copy(v) if type(v) is dict else v for k, v in vars(self).items()}
        )
        return twin

    def lazy(self, kind: type[Lazy]) -> Lazy:
        return kind(self, self.shape, self.prototype.dtype, self.prototype.device)

    def extra_repr(self) -> str:
        bits = 8 * sum(p.nbytes for p in self.payloads) / max(1, torch.Size(self.shape).numel())
        return f"{self.resident}, {bits:.2f} bits per weight"


class PackedMatrix(Packed):
    def __init__(self, payload: Tensor, rows: int, columns: int) -> None:
        super().__init__((rows, columns), [payload])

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

    def like(self, weight: Tensor) -> Packed:
        return self.from_dense(weight, self.resident)

    def repacked(self, backend: backends.Backend, resident: str) -> list[Tensor]:
        return [backends.repack(self.payload, self.rows, self.columns, backend, resident)]

    def forward(self) -> Tensor:
        return ops.decode(self.payload, self.rows, self.columns).to(self.prototype.dtype)
