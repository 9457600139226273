"""The values behind a compressed parameter and all its aliases."""

import logging
import threading
import weakref
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from unweight.codec.layout import padded
from unweight.errors import UnweightError
from unweight.torch import backends, internals
from unweight.torch.packed import PackedWeight, from_fields
from unweight.torch.weight import ops

logger = logging.getLogger(__name__)

lock = threading.RLock()  # Held while a weight turns dense.

_PAYLOAD_ALIGNMENT_BYTES = 64


class Store:
    """A weight's values: a `PackedWeight` until the first write, and dense memory from then on."""

    why_dense: str | None = None
    is_shared = False  # Whether `share_memory_` has promised that other processes see any change.
    was_sent = False  # Whether it has gone to another process, or come from one.

    def __init__(self, values: PackedWeight | Tensor, dtype: torch.dtype, name: str) -> None:
        self.values = values
        self.dtype = dtype  # That of the dense values. It holds the packed BF16 ones exactly.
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

    def decoded(self) -> Tensor | None:
        """The dense values if they are in memory: for good, or because someone holds them."""
        values, held = self.values, self._held
        return values if isinstance(values, Tensor) else held() if held else None

    def read(self) -> Tensor:
        """The dense values, which the caller must not change."""
        values, dense = self.values, self.decoded()
        return ops.decode(values).to(self.dtype) if dense is None else dense  # type: ignore[arg-type]

    def hold(self) -> Tensor:
        """Like `read`, and later reads share the result for as long as the caller keeps it."""
        with lock, torch.inference_mode(False), torch.no_grad():
            dense = self.read()
            self._held = weakref.ref(dense)
        return dense

    def replace(self, packed: PackedWeight) -> None:
        """Write new values, which stay compressed."""
        self.refuse_if_shared()
        self.values, self._held = packed, None

    def make_dense(self, reason: str | None) -> Tensor:
        """Turn it dense for good. `reason` is logged, and is None if the user asked for this."""
        with lock:
            if isinstance(self.values, Tensor):
                return self.values
            if reason:
                self.refuse_if_shared()
            # A tracer's mode would leave it a tensor with no values.
            with internals.without_modes():
                dense = self.values = self.hold()
            self.report(reason)
        return dense

    def report(self, reason: str | None) -> None:
        """Note why the weight is turning dense, and log it unless `reason` is None."""
        self.why_dense = reason
        if reason:
            logger.warning(f"{self.name}: is dense from now on, as {reason}")

    def refuse_if_shared(self) -> None:
        if self.is_shared:
            raise UnweightError(
                f"{self.name}: is compressed and shared, so other processes would miss a change; "
                "call unweight.decompress_model before share_memory"
            )

    def move_to_shared_memory(self) -> None:
        """Let other processes map the values. All payloads share one file descriptor."""
        with lock:
            values = self.values
            if isinstance(values, Tensor):
                values.share_memory_()
            elif not values.payloads[0].is_shared():
                self.values = _in_shared_memory(values)

    def __deepcopy__(self, memo: Any) -> "Store":
        twin = Store(self.packed or self.read().clone(), self.dtype, self.name)
        twin.why_dense = self.why_dense
        return twin

    def __reduce__(self) -> Any:
        # The machine that loads it may have no GPU to decode a GPU's format.
        values = self.values
        if isinstance(values, PackedWeight):
            format = backends.format_for(values.device, values.resident)
            values = backends.repack(values, format).to(values.device)
        return Store, (values, self.dtype, self.name), {"why_dense": self.why_dense}


def _in_shared_memory(weight: PackedWeight) -> PackedWeight:
    """A copy in shared memory. Moving the payloads would free what native objects point to."""
    weight.check()
    sizes = [padded(payload.nbytes, _PAYLOAD_ALIGNMENT_BYTES) for payload in weight.payloads]
    with torch.inference_mode(False):
        block = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu").share_memory_()
        places = zip(block.split(sizes), weight.payloads, strict=True)
        return replace(weight, payloads=tuple(to[: len(old)].copy_(old) for to, old in places))


def _reduce_for_process(store: Store) -> Any:
    """How multiprocessing pickles a store. Its tensors must outlive the pickling."""
    store.move_to_shared_memory()
    store.was_sent = True
    state = {"why_dense": store.why_dense, "is_shared": store.is_shared, "was_sent": True}
    return Store, (store.values, store.dtype, store.name), state


ForkingPickler.register(Store, _reduce_for_process)
ForkingPickler.register(PackedWeight, lambda weight: (from_fields, ops.fields_of(weight)))
