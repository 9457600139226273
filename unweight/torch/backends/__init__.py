"""One module for each kind of device, with the same few functions on a matrix's payload."""

from typing import Protocol

from torch import Tensor

from unweight.errors import UnweightError
from unweight.torch.backends import cpu


class Backend(Protocol):
    def pack(self, weight: Tensor) -> Tensor: ...
    def decode(self, payload: Tensor, rows: int, columns: int) -> Tensor: ...
    def gather(self, payload: Tensor, rows: int, columns: int, indices: Tensor) -> Tensor: ...
    def multiply(
        self, payload: Tensor, rows: int, columns: int, x: Tensor, bias: Tensor | None
    ) -> Tensor: ...


BACKENDS: dict[str, Backend] = {"cpu": cpu}


def backend_for(tensor: Tensor) -> Backend:
    if tensor.is_cpu:  # Much cheaper than building `tensor.device`.
        return cpu
    if tensor.device.type not in BACKENDS:
        raise UnweightError(
            f"compressed weights run on {', '.join(BACKENDS)}, not on {tensor.device.type}"
        )
    return BACKENDS[tensor.device.type]
