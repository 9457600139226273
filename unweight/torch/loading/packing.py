"""Packs a weight: straight from its file if it is still there, with no dense copy."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from unweight.bundle.matrices import StoredMatrix, read_ahead
from unweight.codec.layout import Bytes
from unweight.torch import backends
from unweight.torch.loading.tensors import Joined, Matrix, StoredTensor, UnreadTensor
from unweight.torch.packed import CPU_PALETTE, PackedWeight
from unweight.torch.weight.lazy import LazyTensor


class Shard(NamedTuple):
    """The part of a weight that one rank keeps: the arguments of `Tensor.narrow`."""

    dimension: int
    start: int
    size: int


def pack(
    weight: Tensor, device: torch.device, resident: str, parts: int = 1, shard: Shard | None = None
) -> PackedWeight:
    """`weight`, or its shard, ready to run on `device`. A stack is sharded by its experts."""
    to_keep, experts = _runs_as_read(device, resident), _matrices_of(weight)
    if experts and weight.ndim == 2 and not shard:
        payload = torch.from_numpy(experts[0][0].read(to_keep))
        packed = PackedWeight(CPU_PALETTE, tuple(weight.shape), (payload,))
    elif experts and weight.ndim == 3 and len(experts[0]) in (1, parts):
        kept = experts[shard.start : shard.start + shard.size] if shard else experts
        packed = _stack(kept, weight.shape[1:], parts, to_keep)
    else:
        dense = weight.read() if isinstance(weight, LazyTensor) else weight.detach()
        packed = backends.cpu.pack((dense.narrow(*shard) if shard else dense).cpu(), parts)
    return backends.place(packed, device, resident)


def prepare(weights: Iterable[tuple[Tensor, torch.device, str]]) -> None:
    """Makes `pack` faster for these arguments, by reading together what it would read in turn."""
    at_once: dict[StoredMatrix, None] = {}
    in_turn: dict[StoredMatrix, None] = {}
    for weight, device, resident in weights:
        to_keep = _runs_as_read(device, resident)
        for matrix in (matrix for expert in _matrices_of(weight) for matrix in expert):
            if isinstance(matrix, StoredMatrix):
                is_cold = weight.ndim > 2 and matrix.is_palette  # Mapped experts stay cold.
                (at_once if to_keep and not is_cold else in_turn)[matrix] = None
    read_ahead(at_once, torch.get_num_threads(), in_turn)


def _runs_as_read(device: torch.device, resident: str) -> bool:
    return backends.format_for(device, resident) == CPU_PALETTE


def _matrices_of(weight: Tensor) -> list[list[Matrix]]:
    return _matrices(weight.source, weight.ndim) if isinstance(weight, UnreadTensor) else []


def _matrices(source: Callable[[], Tensor], dimensions: int) -> list[list[Matrix]]:
    """For each expert, its matrices from the top down. A plain matrix counts as one expert."""
    if isinstance(source, StoredTensor):
        return [[matrix] for matrix in source.matrices]
    if not isinstance(source, Joined) or dimensions != 3:
        return []
    is_stack = source.join is torch.stack
    parts = [_matrices(part, 2 if is_stack else 3) for part in source.sources]
    if all(parts) and is_stack and source.dim == 0:
        return [part[0] for part in parts]
    if all(parts) and not is_stack and source.dim == 1:
        experts = [[m for part in expert for m in part] for expert in zip(*parts, strict=True)]
        return experts if len({matrix.source_bytes for matrix in experts[0]}) == 1 else []
    return []


def _stack(
    experts: list[list[Matrix]], shape: torch.Size, parts: int, to_keep: bool
) -> PackedWeight:
    """A stack of experts. One that can be mapped is neither read nor checked until it is used."""
    payloads, unchecked = [], dict[int, Callable[[], None]]()
    for number, matrices in enumerate(experts):
        mappable = [m for m in matrices if isinstance(m, StoredMatrix) and m.is_palette]
        if to_keep and mappable == matrices:
            arrays = [matrix.map_unchecked() for matrix in mappable]
            unchecked[number] = partial(_check, mappable, arrays)
        else:
            arrays = [matrix.read(to_keep) for matrix in matrices]
        payloads += [torch.from_numpy(array) for array in arrays]
    return PackedWeight(CPU_PALETTE, (len(experts), *shape), tuple(payloads), parts, unchecked)


def _check(matrices: list[StoredMatrix], arrays: list[Bytes]) -> None:
    for matrix, array in zip(matrices, arrays, strict=True):
        matrix.check(array)
