"""The values behind a compressed parameter and all its aliases."""

import logging
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from unweight.torch import backends
from unweight.torch.packed import PackedWeight
from unweight.torch.weight import ops

logger = logging.getLogger(__name__)

lock = threading.RLock()  # Held while a weight turns dense.


class Store:
    """It holds a `PackedWeight` until the first write, and dense memory from then on."""

    def __init__(self, values: PackedWeight | Tensor, dtype: torch.dtype, name: str) -> None:
        self.values = values
        self.dtype = dtype  # That of the dense values, which are BF16 ones converted.
        self.name = name  # For messages.
        self._held: weakref.ref[Tensor] | None = None

    @property
    def packed(self) -> PackedWeight | None:
        values = self.values
        return values if isinstance(values, PackedWeight) else None

    def runnable(self) -> PackedWeight | None:
        """`packed`, repacked for the device where it lies if a move left it in another format."""
        packed = self.values
        if type(packed) is not PackedWeight:
            return None
        if not backends.can_run(packed):
            packed = self.values = backends.place(packed, packed.device, packed.resident)
        return packed

    def read(self) -> Tensor:
        values, held = self.values, self._held() if self._held else None
        if isinstance(values, Tensor):
            return values
        return ops.decode(values).to(self.dtype) if held is None else held

    def hold(self) -> Tensor:
        """Like `read`, and later reads share the result for as long as the caller keeps it."""
        with lock, torch.inference_mode(False), torch.no_grad():
            dense = self.read()
            self._held = weakref.ref(dense)
        return dense

    def replace(self, packed: PackedWeight) -> None:
        self.values, self._held = packed, None

    def make_dense(self, reason: str | None) -> Tensor:
        """Turn it dense for good, and log why unless `reason` is None."""
        with lock:
            if isinstance(self.values, Tensor):
                return self.values
            dense = self.values = self.hold()
        self.report(reason)
        return dense

    def report(self, reason: str | None) -> None:
        if reason:
            logger.warning(f"{self.name}: is dense from now on, as {reason}")

    def __deepcopy__(self, memo: Any) -> "Store":
        return Store(self.packed or self.read().clone(), self.dtype, self.name)

    def __reduce__(self) -> Any:
        # The machine that loads it may have no GPU to decode a GPU's format.
        packed = self.packed
        if packed is None:
            return Store, (self.values, self.dtype, self.name)
        format = backends.format_for(packed.device, packed.resident)
        return Store, (backends.repack(packed, format).to(packed.device), self.dtype, self.name)
