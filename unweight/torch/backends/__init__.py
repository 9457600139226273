"""One module for each kind of device, with the same few functions on a matrix's payload."""

from typing import Protocol

import torch
from torch import Tensor

from unweight.errors import UnweightError
from unweight.torch.backends import cpu, cuda

__all__ = ["BACKENDS", "backend_of", "cpu", "move"]


class Backend(Protocol):
    # Each layout has a type of its own, so no kernel can be handed another's bytes.
    PAYLOAD_DTYPE: torch.dtype

    def from_host(self, payload: Tensor, rows: int, columns: int, device: torch.device) -> Tensor:
        """The CPU's payload, repacked for `device` and moved there."""

    def decode(self, payload: Tensor, rows: int, columns: int) -> Tensor: ...
    def gather(self, payload: Tensor, rows: int, columns: int, indices: Tensor) -> Tensor: ...

    def multiply(
        self, payload: Tensor, rows: int, columns: int, x: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        """None if it is better to decode. `x` is not empty; `bias` is contiguous, of its type."""


BACKENDS: dict[str, Backend] = {"cpu": cpu, "cuda": cuda}
_BY_DTYPE = {backend.PAYLOAD_DTYPE: backend for backend in BACKENDS.values()}


def backend_of(payload: Tensor) -> Backend:
    backend = _BY_DTYPE[payload.dtype]
    if backend is cpu and not payload.is_cpu:
        raise UnweightError(
            f"weights packed for the CPU are on {payload.device}; move their module with .to()"
        )
    return backend


def move(payload: Tensor, rows: int, columns: int, device: torch.device) -> Tensor:
    """The payload on `device`, in that device's layout."""
    if device.type == "meta" or payload.is_meta:
        return payload.to(device)
    if device.type not in BACKENDS:
        raise UnweightError(f"compressed weights run on {' and '.join(BACKENDS)}, not on {device}")
    source, target = _BY_DTYPE[payload.dtype], BACKENDS[device.type]
    if source is target:
        return payload.to(device)
    host = payload.cpu() if source is cpu else cpu.pack(source.decode(payload, rows, columns).cpu())
    return target.from_host(host, rows, columns, device)
