"""The compressed bytes of one weight, and the format that they are in."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unweight.codec.forms import RESIDENT_FORMS, ResidentForm


class Format(NamedTuple):
    """How payloads are laid out: for which backends, and for which resident form."""

    layout: str  # "cpu", "cuda" or "offset".
    resident: str


CPU_PALETTE = Format("cpu", "palette")


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A BF16 matrix, or a stack of experts' matrices, compressed. It never changes.

    A matrix has one payload. A stack for the CPU has one for each expert, or one for each part of
    each. A stack for CUDA has one for each part, in which the experts are concatenated. The offset
    layout has payloads of its own, which `backends/offsets.py` lists.
    """

    format: Format
    shape: tuple[int, ...]
    payloads: tuple[Tensor, ...]  # Of bytes. They may lie on a device that cannot run them.
    parts: int = 1  # Two if each expert has gate's rows followed by up's.
    # How to check each expert that is mapped from a file and that nothing has used yet.
    unchecked: dict[int, Callable[[], None]] = field(default_factory=dict)
    # What a backend has prepared to run these payloads.
    cache: dict[Any, Any] = field(default_factory=dict, init=False)
    # Matmuls with no bias that are checked and ready: by the input's shape, type and device, and
    # the choice, a function of the input.
    matmuls: dict[Any, Callable[[Tensor], Tensor]] = field(default_factory=dict, init=False)

    @cached_property
    def rows(self) -> int:
        return self.shape[-2]

    @cached_property
    def columns(self) -> int:
        return self.shape[-1]

    @cached_property
    def device(self) -> torch.device:
        return self.payloads[0].device

    @cached_property
    def device_type(self) -> str:
        """The type of the device where it lies, which may not run its format."""
        return self.device.type

    @property
    def resident(self) -> str:
        return self.format.resident

    @property
    def form(self) -> ResidentForm:
        return RESIDENT_FORMS[self.resident]

    @property
    def nbytes(self) -> int:
        return sum(payload.nbytes for payload in self.payloads)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(1, math.prod(self.shape))

    def check(self, experts: Iterable[int] | None = None) -> None:
        """Raise if any of these experts, or with None any at all, is damaged in its file."""
        for expert in list(self.unchecked) if experts is None else experts:
            if check := self.unchecked.get(expert):
                check()
                self.unchecked.pop(expert, None)

    def expert(self, number: int) -> list["PackedWeight"]:
        """The matrices of one expert of a stack for the CPU, from the top down."""
        self.check([number])
        count = len(self.payloads) // self.shape[0]
        shape = self.rows // count, self.columns
        payloads = self.payloads[number * count : (number + 1) * count]
        return [PackedWeight(self.format, shape, (payload,)) for payload in payloads]

    def with_payloads(self, move: Callable[[Tensor], Tensor]) -> "PackedWeight":
        """The same bytes, wherever `move` puts each payload."""
        self.check()
        return replace(self, payloads=tuple(map(move, self.payloads)))

    def to(self, device: torch.device, non_blocking: bool = False) -> "PackedWeight":
        """The same bytes on `device`. Their format stays."""
        if device.type == self.device.type and (device == self.device or device.type == "cpu"):
            return self
        return self.with_payloads(lambda payload: payload.to(device, non_blocking=non_blocking))

    def __reduce__(self) -> Any:
        self.check()
        # torch.save would write the whole of a buffer that several payloads lie in.
        payloads = [torch.from_numpy(p.numpy()) if p.is_cpu else p for p in self.payloads]
        return from_fields, (payloads, *self.format, self.shape, self.parts)

    def __repr__(self) -> str:
        return f"{self.resident}, {self.bits_per_weight:.2f} bits per weight"


def from_fields(
    payloads: Sequence[Tensor], layout: str, resident: str, shape: Sequence[int], parts: int
) -> PackedWeight:
    """A weight from the plain values that an operator or a pickle can hold."""
    return PackedWeight(Format(layout, resident), tuple(shape), tuple(payloads), parts)
