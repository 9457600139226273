"""The backends, which run a `PackedWeight` on a device, and the moves between their formats."""

import torch
from torch import Tensor

from unweight.torch.backends import cpu, cuda, stock
from unweight.torch.backends.protocol import Backend
from unweight.torch.backends.selection import (
    BACKENDS,
    backend_for,
    backend_of,
    backend_reading,
    can_run,
)
from unweight.torch.packed import CPU_PALETTE, Format, PackedWeight

__all__ = ["BACKENDS", "backend_for", "backend_of", "can_run", "cpu", "cuda", "stock"]


def runs_on(device: torch.device, backend: Backend) -> bool:
    """Whether `backend`, which is one of our kernels', is the one that `device` gets."""
    return BACKENDS.get(device.type) is backend and backend_for(device) is backend


def format_for(device: torch.device, resident: str) -> Format:
    return Format(backend_for(device).LAYOUT, resident)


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
    return backend_reading(format.layout).repack(weight.to(cpu.DEVICE), format.resident)


def place(weight: PackedWeight, device: torch.device, resident: str) -> PackedWeight:
    """The weight on `device`, ready to run there in that resident form."""
    return repack(weight, format_for(device, resident)).to(device)


def pack(dense: Tensor, resident: str = "palette", parts: int = 1) -> PackedWeight:
    """A BF16 matrix or stack, compressed and ready to run on its device."""
    if dense.dtype != torch.bfloat16:
        raise TypeError(
            f"only BF16 weights are compressed, not {dense.dtype}; converting would round them"
        )
    return place(cpu.pack(dense.cpu(), parts), dense.device, resident)
