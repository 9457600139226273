"""Describes a trainer's tensors as safetensors does, and reads ranges of their bytes."""

import re
from typing import Any

import torch
from torch import Tensor

from unweight.checkpoint.header import Tensor as TensorEntry
from unweight.codec.layout import Bytes, ceil_div
from unweight.errors import UnweightError
from unweight.torch.loading.tensors import DTYPES
from unweight.torch.weight.lazy import LazyTensor, is_foreign

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SURROGATE = re.compile("[\ud800-\udfff]")  # UTF-8 has none, and JSON would join a pair.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def describe(name: Any, tensor: Any, home: str) -> TensorEntry:
    """The tensor's entry in a header. `home` names the sender's folder in an error."""
    if fault := _fault(name, tensor):
        raise UnweightError(f"{home}: cannot send {name!r}, as {fault}")
    dtype, shape = _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
    # torch keeps two 4-bit values in each element.
    return TensorEntry(name, dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape)


def _fault(name: Any, tensor: Any) -> str | None:
    if not isinstance(name, str) or name == "__metadata__" or _SURROGATE.search(name):
        return "safetensors allows no such name"
    if not isinstance(tensor, Tensor):
        return f"it is a {type(tensor).__name__} and not a tensor"
    if hasattr(tensor, "full_tensor"):  # Gathering it is a collective, which all ranks must join.
        return "it is sharded; give its full_tensor()"
    if is_foreign(tensor):
        return f"it is a {type(tensor).__name__}, whose memory need not be its values"
    if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
        return "it has no dense values"
    if tensor.dtype not in _DTYPE_NAMES or (_DTYPE_NAMES[tensor.dtype] == "F4" and not tensor.ndim):
        return f"safetensors cannot hold its {tensor.dtype}"
    return None


def as_integers(tensor: Tensor) -> Tensor:
    """A view of the tensor's bits, which torch can copy whatever their type."""
    plain = tensor.read() if isinstance(tensor, LazyTensor) else tensor
    return plain.detach().resolve_conj().resolve_neg().view(_INTEGERS[tensor.itemsize])


def host_bytes(integers: Tensor, span: slice) -> Bytes:
    """A range of a tensor's bytes in C order, on the host. It may be the tensor's own memory."""
    width = integers.itemsize
    part = _elements(integers, span.start // width, span.stop // width).view(torch.uint8)
    return part.cpu().numpy()


def _elements(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A range of the flattened tensor. Of a strided one, only the rows that hold it are copied."""
    if tensor.is_contiguous():
        return tensor.as_strided((tensor.numel(),), (1,))[start:stop]
    row = tensor.numel() // len(tensor)
    first, end = start // row, ceil_div(stop, row)
    rows = tensor[first] if end == first + 1 else tensor[first:end].contiguous()
    return _elements(rows, start - first * row, stop - first * row)
