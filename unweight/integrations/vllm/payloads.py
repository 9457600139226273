"""Where a packed weight's bytes lie in a vLLM engine, and how an update replaces them."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.device_allocator import get_mem_allocator_instance
from vllm.forward_context import is_forward_context_available

from unweight.codec.chunks import digest
from unweight.errors import UnweightError
from unweight.torch import backends
from unweight.torch.packed import PackedWeight
from unweight.torch.weight.store import Store

NO_RELOAD = (
    "--quantization unweight cannot replace the weights of a running model this way; "
    "use the weight-transfer backend unweight"
)
# Only a payload's rare values vary in number, and they take less than this share of it.
_ROOM_SHARE = 1 / 128
_MIN_ROOM_BYTES = 256


def pack(dense: Tensor, device: torch.device, parts: int, is_updated: bool) -> PackedWeight:
    """`dense`, ready to run on `device`. One that `is_updated` has room to grow where it lies."""
    packed = _pack_on_host(dense, device, parts)
    if is_updated:
        return packed.with_payloads(lambda payload: _with_room(payload, device))
    return packed.to(device)


def _pack_on_host(dense: Tensor, device: torch.device, parts: int) -> PackedWeight:
    format = backends.format_for(device, "palette")
    return backends.repack(backends.cpu.pack(dense.cpu(), parts), format)


def _with_room(payload: Tensor, device: torch.device) -> Tensor:
    size = len(payload) + max(int(_ROOM_SHARE * len(payload)), _MIN_ROOM_BYTES)
    return torch.empty(size, dtype=torch.uint8, device=device)[: len(payload)].copy_(payload)


def _overwrite(old: Tensor, new: Tensor) -> Tensor:
    """`new`, in the memory of `old` if it fits there."""
    if len(new) <= old.untyped_storage().nbytes():
        return old.as_strided(new.shape, (1,)).copy_(new)
    with _pool_of_weights():
        return _with_room(new, old.device)


def _pool_of_weights() -> AbstractContextManager[Any]:
    """Allocates memory that the engine gives up when it sleeps, if it can."""
    if get_current_vllm_config().model_config.enable_cumem_allocator:
        pool: AbstractContextManager[Any] = get_mem_allocator_instance().use_memory_pool("weights")
        return pool
    return nullcontext()


def _digests(packed: PackedWeight) -> list[str]:
    return [digest(payload.cpu().numpy()) for payload in packed.payloads]


class FixedStore(Store):
    """A store whose payloads stay where they are, since CUDA graphs hold their addresses."""

    _written: list[str] | None = None  # The digests of the payloads that `refill` last wrote.

    def replace(self, packed: PackedWeight) -> None:
        raise UnweightError(NO_RELOAD)

    def refill(self, dense: Tensor) -> None:
        """Pack new values over the old. vLLM's pool never reuses memory that is freed later."""
        old, self._written = self.packed, None
        assert old
        new = _pack_on_host(dense, old.device, old.parts)
        pairs = zip(old.payloads, new.payloads, strict=True)
        super().replace(dataclasses.replace(new, payloads=tuple(_overwrite(*p) for p in pairs)))
        self._written = _digests(new)

    def is_as_refilled(self) -> bool:
        """Whether it holds what `refill` wrote. vLLM wipes it to sleep, or to check an update."""
        return bool(self._written and self.packed and self._written == _digests(self.packed))

    def read(self) -> Tensor:
        """The dense values. A weight that a step asks for turns dense, or each would decode it."""
        packed = self.packed
        if packed and is_forward_context_available() and not _is_capturing(packed.device):
            # A graph that was captured before may still read a GPU's payloads.
            self._retired = None if packed.device.type == "cpu" else packed
            with torch.inference_mode(False):
                self.values = super().read()
            self.report("the model's own code reads it in each step")
        return super().read()


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
