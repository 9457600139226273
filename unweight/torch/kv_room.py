"""Lets the native decoder append to a transformers cache in place.

A dynamic cache copies itself for every token. Here its tensors become views of one larger buffer,
so all that transformers does with it still works.
"""

from typing import Any

import torch
from torch import Tensor


class Room:
    def __init__(self, shape: tuple[int, int, int, int], capacity: int) -> None:
        tensors, batch, heads, head_size = shape
        self.buffer = torch.empty(
            (tensors, batch, heads, capacity, head_size), dtype=torch.bfloat16, device="cpu"
        )
        self.capacity = capacity
        self._views: tuple[Tensor, ...] = ()

    def holds(self, tensors: list[Tensor]) -> bool:
        """Not if they were cropped or reordered, or if a copy of the cache has grown since."""
        return len(tensors) == len(self._views) and all(
            a is b for a, b in zip(tensors, self._views, strict=True)
        )

    def publish(self, cache: Any, length: int) -> None:
        self._views = self.buffer[:, :, :, :length].unbind()
        for layer, keys, values in zip(
            cache.layers, self._views[::2], self._views[1::2], strict=True
        ):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        cache._unweight_room = self


def make_room(
    cache: Any, layers: int, batch: int, heads: int, head_size: int, tokens: int
) -> tuple[Room, int] | None:
    """Room for more tokens after the cached ones, and their number. None for any unusual cache."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    shape = 2 * layers, batch, heads, head_size
    if cache is None:
        return Room(shape, tokens), 0
    if type(cache) is not DynamicCache or cache.offloading:
        return None
    if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.extend(DynamicLayer() for _ in range(layers))
    if len(cache.layers) != layers or any(
        type(layer) is not DynamicLayer for layer in cache.layers
    ):
        return None
    tensors: list[Any] = [t for layer in cache.layers for t in (layer.keys, layer.values)]  # type: ignore[union-attr]
    past, room = int(cache.get_seq_length()), getattr(cache, "_unweight_room", None)
    if (
        room
        and room.holds(tensors)
        and past + tokens <= room.capacity
        and room.buffer.shape[1] == batch
    ):
        return room, past
    room = Room(shape, (past + tokens) * 5 // 4 + 64)
    for tensor, place in zip(tensors, room.buffer[:, :, :, :past], strict=True) if past else ():
        if tensor is None or (tensor.shape, tensor.dtype) != (place.shape, place.dtype):
            return None
        place.copy_(tensor)
    return room, past
