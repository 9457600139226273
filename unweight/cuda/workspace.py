"""Scratch memory for matmuls that split a tile between blocks."""

from typing import Protocol

from unweight.cuda.driver import Allocation, Device


class Workspace(Protocol):
    """It belongs to one stream, whose order keeps two kernels from using it at once."""

    def partial_sums(self, size: int) -> int:
        """The address of `size` bytes, valid for the next launch."""

    def arrivals(self, size: int) -> int:
        """The address of `size` zero bytes, which kernels leave zero. `size` never changes."""


class OwnWorkspace:
    """For callers that bring no allocator. It allocates on first use and when it must grow."""

    def __init__(self, device: Device, stream: int) -> None:
        self._device, self._stream = device, stream
        self._sums: list[Allocation] = []  # Outgrown ones are kept: a graph may still use them.
        self._arrivals: Allocation | None = None

    def partial_sums(self, size: int) -> int:
        if not self._sums or self._sums[-1].size < size:
            self._sums.append(Allocation(self._device, 1 << (size - 1).bit_length()))
        return self._sums[-1].address

    def arrivals(self, size: int) -> int:
        if self._arrivals is None:
            self._arrivals = Allocation(self._device, size)
            self._device.call("cuMemsetD8Async", self._arrivals.address, 0, size, self._stream)
        return self._arrivals.address
