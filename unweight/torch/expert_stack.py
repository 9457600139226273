"""The compressed form of a stack of experts' matrices."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unweight.codec.layout import padded
from unweight.cuda.tiles import TILE_ROWS
from unweight.torch import backends
from unweight.torch.backends import cpu
from unweight.torch.matrix import Packed


class PackedStack(Packed):
    """Of shape (experts, rows, columns). With two `halves`, gate's rows are followed by up's.

    On the CPU each expert has a payload of its own, or one for each half, as its checkpoint had
    them. On a GPU each half is one tall matrix, with every expert's rows padded to whole tiles.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        payloads: list[Tensor],
        halves: int,
        unchecked: dict[int, Callable[[], None]] | None = None,
    ) -> None:
        self.experts, self.halves = shape[0], halves
        # For each expert that is mapped and that nothing has yet used: how to check it.
        self.unchecked = unchecked or {}
        self.is_checked = np.array(
            [e not in self.unchecked for e in range(self.experts)]
        )  # The same, for native code.
        super().__init__(shape, payloads)

    @classmethod
    def from_dense(cls, weight: Tensor, halves: int, resident: str = "palette") -> "PackedStack":
        payloads = [cpu.pack(expert.cpu()) for expert in weight.detach()]
        return cls(tuple(weight.shape), payloads, halves).place(weight.device, resident)

    def like(self, weight: Tensor) -> Packed:
        return self.from_dense(weight, self.halves, self.resident)

    def _set_payloads(self, payloads: list[Tensor]) -> None:
        super()._set_payloads(payloads)
        self._table: Tensor | None = None

    def __getstate__(self) -> Any:
        self.check(range(self.experts))
        self._table = None  # Its addresses mean nothing in a copy.
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def check(self, experts: Iterable[int]) -> None:
        for expert in experts:
            if check := self.unchecked.get(expert):
                check()
                self.is_checked[expert] = True
                self.unchecked.pop(expert, None)

    @property
    def is_tall(self) -> bool:
        return self.payload.dtype not in cpu.PAYLOAD_DTYPES.values()

    @property
    def tall_rows(self) -> int:
        return self.experts * padded(self.rows // self.halves, TILE_ROWS)

    def table(self) -> Tensor:
        """For each expert and half, the native code's ExpertMatrix."""
        if self._table is None:
            payloads = self.payloads
            rows, half_rows = self.rows * self.experts // len(payloads), self.rows // self.halves
            entries = [
                (p.data_ptr(), p.nbytes, rows, first)
                for p in payloads
                for first in range(0, rows, half_rows)
            ]
            self._table = torch.tensor(entries, dtype=torch.int64, device="cpu")
        return self._table

    def forward(self, wanted: Iterable[int] | None = None) -> Tensor:
        """The experts that are not `wanted` may be left as whatever the memory held."""
        payloads = self.payloads
        if self.is_tall:
            backend = backends.backend_of(payloads[0])
            halves = (backend.decode(p, self.tall_rows, self.columns) for p in payloads)
            views = [
                h.view(self.experts, -1, self.columns)[:, : self.rows // self.halves]
                for h in halves
            ]
            return torch.cat(views, 1).to(self.prototype.dtype)
        dense = torch.empty(self.shape, dtype=torch.bfloat16, device="cpu")
        for expert in range(self.experts) if wanted is None else wanted:
            self._decode_expert(payloads, expert, dense[expert])
        return dense.to(self.prototype.dtype)

    def _decode_expert(self, payloads: list[Tensor], expert: int, out: Tensor) -> Tensor:
        self.check([expert])
        parts = len(payloads) // self.experts
        for payload, part in zip(payloads[expert * parts :], out.chunk(parts), strict=False):
            backends.backend_of(payload)  # It refuses one that is not in the CPU's memory.
            cpu.decode_rows(payload, len(part), 0, part)
        return out

    def repacked(self, backend: backends.Backend, resident: str) -> list[Tensor]:
        payloads = self.payloads
        if payloads[0].dtype == backend.PAYLOAD_DTYPES[resident]:
            return payloads
        self.check(range(self.experts))
        if self.is_tall:
            stack = self.snapshot()
            stack.prototype = stack.prototype.bfloat16()
            host = [cpu.pack(expert) for expert in stack().cpu()]
            return PackedStack(self.shape, host, self.halves).repacked(backend, resident)
        if backend is cpu:
            rows = self.rows * self.experts // len(payloads)
            return [backends.repack(p, rows, self.columns, backend, resident) for p in payloads]
        half_rows = self.rows // self.halves
        # Repeated rows pad it, since zeros could crowd a real value out of a palette.
        rows_of_half = torch.arange(self.tall_rows // self.experts, device="cpu") % half_rows
        dense, pieces = torch.empty(self.shape[1:], dtype=torch.bfloat16, device="cpu"), []
        for expert in range(self.experts):
            halves = self._decode_expert(payloads, expert, dense).chunk(self.halves)
            pieces.append([cpu.pack(half[rows_of_half]) for half in halves])
        return [
            backend.repack(torch.cat(half), self.tall_rows, self.columns, resident)
            for half in zip(*pieces, strict=True)
        ]
