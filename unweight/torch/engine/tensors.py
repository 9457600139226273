"""Hands torch's tensors to the engine."""

from typing import Any

import torch
from torch import Tensor, nn

from unweight.torch.engine.spec import Unsupported
from unweight.torch.internals import to_dlpack

_FLOATS = (torch.bfloat16, torch.float32)


def check_tensor(tensor: Any, name: str, dtypes: tuple[torch.dtype, ...] = _FLOATS) -> Tensor:
    """Return `tensor` if it is an ordinary one in the CPU's memory, of one of these types."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        raise Unsupported(f"{name} is not a plain tensor")
    if not tensor.is_cpu:
        raise Unsupported(f"{name} is on {tensor.device}")
    if tensor.dtype not in dtypes:
        raise Unsupported(f"{name} is {tensor.dtype}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise Unsupported("autograd is recording")
    result: Tensor = tensor
    return result


def check_shareable(tensor: Any, name: str, dtypes: tuple[torch.dtype, ...] = _FLOATS) -> Tensor:
    """Return `tensor` if native code can use its memory as it lies, which from now on stays put.

    As after `Tensor.numpy`, resizing the storage raises, since that would free it under the engine.
    """
    checked = check_tensor(tensor, name, dtypes)
    if not checked.is_contiguous() or checked.is_neg():
        raise Unsupported(f"{name} is not contiguous")
    end = checked.storage_offset() * checked.itemsize + checked.nbytes
    storage = checked.untyped_storage()
    if storage.resizable():
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    if not checked.nbytes or storage.nbytes() < end:
        raise Unsupported(f"{name} has no memory")
    if checked.data_ptr() % checked.itemsize:
        raise Unsupported(f"{name} is not aligned")
    return checked


def share(tensor: Tensor) -> Any:
    """A DLPack capsule that keeps the tensor's present storage alive, whatever `.data` becomes."""
    return to_dlpack(tensor.detach())
