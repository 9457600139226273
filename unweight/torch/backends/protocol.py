"""What every backend offers. A backend is a module with these names."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from unweight.plans import Choice, Hardware
from unweight.torch.packed import PackedWeight


class Backend(Hashable, Protocol):
    LAYOUT: str  # Of its formats. Several backends may read one layout.
    DEVICE: torch.device  # Where to decode its payloads if they lie somewhere else.
    SKIPS_EXPERTS: bool  # Whether `decode` saves enough by `experts` to wait for their numbers.
    PREFETCHES: bool  # Whether it decodes Huffman-resident layers ahead of their use.

    def obstacle(self, device: torch.device) -> str | None:
        """Why it does not support `device`, or None. It runs nothing there."""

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

    def multiply_together(
        self, weights: Sequence[PackedWeight], x: Tensor, biases: Sequence[Tensor | None], /
    ) -> list[Tensor] | None:
        """The products of up to three matrices with one input, or None to run them apart."""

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
