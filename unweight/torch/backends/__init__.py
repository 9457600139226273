"""One module for each kind of device, with the same few functions on a `PackedWeight`."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from unweight.errors import UnweightError
from unweight.plans import Choice, Hardware
from unweight.torch.backends import cpu, cuda
from unweight.torch.packed import CPU_PALETTE, Format, PackedWeight

__all__ = ["BACKENDS", "backend_for", "backend_of", "cpu", "format_for", "pack", "place", "repack"]


class Backend(Protocol):
    DEVICE_TYPE: str  # Of its formats.
    DEVICE: torch.device  # Where to decode its payloads if they lie somewhere else.

    def hardware(self, device: torch.device) -> Hardware:
        """What a plan for `device` is tuned on. It also does any set-up of the kernels."""

    def repack(self, weight: PackedWeight, resident: str) -> PackedWeight:
        """A weight in the CPU's palette format, in one of this backend's and still on the host."""

    def decode(self, weight: PackedWeight, experts: Iterable[int] | None = None) -> Tensor:
        """The dense values. Of a stack, all but `experts` may be left uninitialised."""

    def gather(self, weight: PackedWeight, indices: Tensor) -> Tensor:
        """The rows of a matrix with these indices."""

    def multiply(
        self, weight: PackedWeight, x: Tensor, bias: Tensor | None, choice: Choice
    ) -> Tensor | None:
        """`F.linear`, or None if it is better to decode.

        `x` is not empty, and `bias` is contiguous and of its type.
        """

    def swiglu(
        self, gate: PackedWeight, up: PackedWeight, down: PackedWeight, x: Tensor, /
    ) -> Tensor | None:
        """A whole SwiGLU MLP, or None if its products must be run apart."""

    def experts(
        self, gate_up: PackedWeight, down: PackedWeight, x: Tensor, chosen: Tensor, weights: Tensor
    ) -> Tensor | None:
        """The weighted sum of the chosen SwiGLU experts, or None if it is better to decode.

        A route to no expert adds nothing.
        """

    def choices(self, device: torch.device, resident: str, tokens: int) -> list[Choice]:
        """The fused ways to run a product that are worth timing, with the default first."""

    def scratch_bytes(
        self, rows: int, columns: int, resident: str, tokens: int, choice: Choice
    ) -> int:
        """The most that a fused product holds of weights in another form."""


BACKENDS: dict[str, Backend] = {"cpu": cpu, "cuda": cuda}  # By the type of the device.
_BY_FORMAT = {backend.DEVICE_TYPE: backend for backend in BACKENDS.values()}


def backend_for(device: torch.device) -> Backend:
    if device.type not in BACKENDS:
        raise UnweightError(f"compressed weights run on {' and '.join(BACKENDS)}, not on {device}")
    return BACKENDS[device.type]


def backend_of(weight: PackedWeight) -> Backend:
    return _BY_FORMAT[weight.format.device_type]


def format_for(device: torch.device, resident: str) -> Format:
    return Format(backend_for(device).DEVICE_TYPE, resident)


def can_run(weight: PackedWeight) -> bool:
    """Whether its format is that of the device where it lies."""
    return BACKENDS.get(weight.device_type) is _BY_FORMAT[weight.format.device_type]


def decode(weight: PackedWeight) -> Tensor:
    """The dense values, on the device where the payloads lie, whatever their format."""
    backend = backend_of(weight)
    if can_run(weight):
        return backend.decode(weight)
    return backend.decode(weight.to(backend.DEVICE)).to(weight.device)


def repack(weight: PackedWeight, format: Format) -> PackedWeight:
    """The weight in that format: itself if it has it, and else a new one on the host."""
    if weight.format == format:
        return weight
    if weight.format != CPU_PALETTE:
        weight = cpu.pack(decode(weight).cpu(), weight.parts)
    return _BY_FORMAT[format.device_type].repack(weight.to(cpu.DEVICE), format.resident)


def place(weight: PackedWeight, device: torch.device, resident: str) -> PackedWeight:
    """The weight on `device`, ready to run there in that resident form."""
    backend_for(device).hardware(device)
    return repack(weight, format_for(device, resident)).to(device)


def pack(dense: Tensor, resident: str = "palette", parts: int = 1) -> PackedWeight:
    """A BF16 matrix or stack, compressed and ready to run on its device."""
    if dense.dtype != torch.bfloat16:
        raise TypeError(
            f"only BF16 weights are compressed, not {dense.dtype}; converting would round them"
        )
    return place(cpu.pack(dense.cpu(), parts), dense.device, resident)
