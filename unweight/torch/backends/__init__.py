"""One module for each kind of device, with the same few functions on a matrix's payload."""

from typing import Protocol

import torch
from torch import Tensor

from unweight.errors import UnweightError
from unweight.plans import Choice, Hardware
from unweight.torch.backends import cpu, cuda
from unweight.torch.backends.stacks import Stack

__all__ = ["BACKENDS", "backend_for", "backend_of", "cpu", "repack", "resident_of"]


class Backend(Protocol):
    # By resident form. Each layout has a type of its own, so no kernel gets another's bytes.
    PAYLOAD_DTYPES: dict[str, torch.dtype]

    def hardware(self, device: torch.device) -> Hardware:
        """It also does whatever set-up would otherwise fall in a forward pass."""

    def repack(self, payload: Tensor, rows: int, columns: int, resident: str) -> Tensor:
        """The CPU's palette payload in one of this backend's layouts, still on the host."""

    def decode(self, payload: Tensor, rows: int, columns: int) -> Tensor: ...
    def gather(self, payload: Tensor, rows: int, columns: int, indices: Tensor) -> Tensor: ...

    def multiply(
        self,
        payload: Tensor,
        rows: int,
        columns: int,
        x: Tensor,
        bias: Tensor | None,
        choice: Choice,
    ) -> Tensor | None:
        """None if it is better to decode. `x` is not empty; `bias` is contiguous, of its type."""

    def swiglu(self, matrices: list[tuple[Tensor, int, int]], x: Tensor) -> Tensor | None:
        """`matrices` are gate, up and down. None if they must be run apart."""

    def experts(
        self, gate_up: Stack, down: Stack, x: Tensor, chosen: Tensor, weights: Tensor
    ) -> Tensor | None:
        """None if it is better to decode. A route to no expert adds nothing."""

    def choices(self, device: torch.device, resident: str, tokens: int) -> list[Choice]:
        """The fused ways to run a product that are worth timing, with the default first."""

    def scratch_bytes(
        self, rows: int, columns: int, resident: str, tokens: int, choice: Choice
    ) -> int:
        """The most that a fused product holds of weights in another form."""


BACKENDS: dict[str, Backend] = {"cpu": cpu, "cuda": cuda}
_BY_DTYPE = {
    dtype: (backend, resident)
    for backend in BACKENDS.values()
    for resident, dtype in backend.PAYLOAD_DTYPES.items()
}


def backend_for(device: torch.device) -> Backend:
    if device.type not in BACKENDS:
        raise UnweightError(f"compressed weights run on {' and '.join(BACKENDS)}, not on {device}")
    return BACKENDS[device.type]


def backend_of(payload: Tensor) -> Backend:
    backend = _BY_DTYPE[payload.dtype][0]
    if backend is cpu and not payload.is_cpu:
        raise UnweightError(
            f"weights packed for the CPU are on {payload.device}; move their module with .to()"
        )
    return backend


def resident_of(payload: Tensor) -> str:
    return _BY_DTYPE[payload.dtype][1]


def repack(payload: Tensor, rows: int, columns: int, target: Backend, resident: str) -> Tensor:
    """The payload in another layout, and then on the host; or else itself."""
    dtype = target.PAYLOAD_DTYPES[resident]
    if payload.dtype == dtype:
        return payload
    if not rows * columns:
        return torch.empty(0, dtype=dtype, device="cpu")
    if payload.dtype != cpu.PAYLOAD_DTYPES["palette"]:
        payload = cpu.pack(backend_of(payload).decode(payload, rows, columns).cpu())
    return target.repack(payload.cpu(), rows, columns, resident)
