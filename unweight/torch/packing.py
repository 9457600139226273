"""Packs a weight: straight from its bundle if it is still there, with no dense copy."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from unweight.bundle.payloads import StoredMatrix, read_ahead
from unweight.codec.layout import Bytes
from unweight.torch.expert_stack import PackedStack
from unweight.torch.lazy import Joined, LazyTensor
from unweight.torch.matrix import Packed, PackedMatrix
from unweight.torch.stored import StoredTensor


def pack(
    weight: Tensor,
    device: torch.device,
    resident: str,
    halves: int = 1,
    experts: slice | None = None,
) -> Packed:
    """`experts` keeps only those of a stack."""
    to_keep, found = _runs_as_read(device, resident), _stored(weight)
    packed: Packed
    if found and weight.ndim == 2:
        packed = PackedMatrix(torch.from_numpy(found[0][0].read(to_keep)), *weight.shape)
    elif found and len(found[0]) in (1, halves):
        packed = _stack(found[experts or slice(None)], weight.shape[1:], halves, to_keep)
    else:
        dense = (weight.source() if isinstance(weight, LazyTensor) else weight).cpu()
        if weight.ndim == 2:
            packed = PackedMatrix.from_dense(dense)
        else:
            packed = PackedStack.from_dense(dense[experts or slice(None)], halves)
    return packed.place(device, resident)


def prepare(weights: Iterable[tuple[Tensor, torch.device, str]]) -> None:
    """Makes `pack` faster for these arguments, by reading together what it would read in turn."""
    matrices = (
        matrix
        for weight, device, resident in weights
        if _runs_as_read(device, resident)
        for expert in _stored(weight) or ()
        for matrix in expert
        if weight.ndim == 2 or not matrix.is_palette  # Mapped experts stay cold.
    )
    read_ahead(dict.fromkeys(matrices), torch.get_num_threads())


def _runs_as_read(device: torch.device, resident: str) -> bool:
    return device.type == "cpu" and resident == "palette"


def _stored(weight: Tensor) -> list[list[StoredMatrix]] | None:
    return _matrices(weight.source, weight.ndim) if isinstance(weight, LazyTensor) else None


def _matrices(source: Callable[[], Tensor], dimensions: int) -> list[list[StoredMatrix]] | None:
    """For each expert, its matrices from the top down. A plain matrix counts as one expert."""
    if isinstance(source, StoredTensor):
        return [[matrix] for matrix in source.matrices or ()]
    if not isinstance(source, Joined) or dimensions != 3:
        return None
    is_stack = source.func is torch.ops.aten.stack.default
    parts = [_matrices(part, 2 if is_stack else 3) or [] for part in source.sources]
    if all(parts) and is_stack and source.dim == 0:
        return [part[0] for part in parts]
    if all(parts) and not is_stack and source.dim == 1:
        experts = [[m for half in halves for m in half] for halves in zip(*parts, strict=True)]
        return experts if len({matrix.source_bytes for matrix in experts[0]}) == 1 else None
    return None


def _stack(
    experts: list[list[StoredMatrix]], shape: torch.Size, halves: int, to_keep: bool
) -> PackedStack:
    """An expert that can be mapped costs no memory, and is not checked, until it is first used."""
    payloads, unchecked = [], dict[int, Callable[[], None]]()
    for number, matrices in enumerate(experts):
        is_mapped = to_keep and all(matrix.is_palette for matrix in matrices)
        arrays = [m.map_unchecked() if is_mapped else m.read(to_keep) for m in matrices]
        payloads += [torch.from_numpy(array) for array in arrays]
        if is_mapped:
            unchecked[number] = partial(_check, matrices, arrays)
    return PackedStack((len(experts), *shape), payloads, halves, unchecked)


def _check(matrices: list[StoredMatrix], arrays: list[Bytes]) -> None:
    for matrix, array in zip(matrices, arrays, strict=True):
        matrix.check(array)
