"""Importing this gives torch a GPU named "third", for the rest of the process.

Its tensors are plain ones on torch's PrivateUse1 device, whose memory is really the host's. Each
operator runs the CPU's kernel on that memory. As on a real device, mixing them with the CPU's
tensors fails, and so do FP64 and what Apple's or Intel's GPUs lack.
"""

import contextlib
import ctypes
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("third")
torch.accelerator.empty_cache = lambda: None  # It has no allocator of its own.
torch.accelerator.synchronize = lambda device=None: None  # Nor a queue.
DEVICE, aten = torch.device("third", 0), torch.ops.aten

_MISSING = {aten.take, aten.put_}
_MISSING_TYPES = {torch.float64, torch.uint16, torch.uint32, torch.uint64}
_TAKE_HOST_INDICES = {aten.index, aten.index_put_, aten._index_put_impl_}
_SCATTERS = {aten.index_copy_, aten.index_put_, aten._index_put_impl_, aten.scatter_}
_WAITS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten._unique2, aten.masked_select}
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_CPU, _DLPACK_OTHER = 1, 12


class Work(NamedTuple):
    traffic: list[int]  # For each operator, the bytes that it read and wrote.
    allocations: list[int]
    waits: list[str]  # What made the host wait, or copied from it.


_work = Work([], [], [])


@contextlib.contextmanager
def counting():
    global _work
    _work = counted = Work([], [], [])
    yield counted
    _work = Work([], [], [])


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(tensor, device_type):
    """A tensor that shares this one's memory, and says that it is on another device."""
    capsule = torch._C._to_dlpack(tensor)
    # A DLTensor begins with its address, and then its device's type and number.
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    device[:] = device_type, 0
    return torch._C._from_dlpack(capsule)


def _on_device(host):
    if host.dtype in _MISSING_TYPES:
        raise TypeError(f"the third device has no {host.dtype}")
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(host.untyped_storage())
    memory = memory if len(memory) else memory.new_empty(1)
    _work.allocations.append(len(memory))
    storage = _relabelled(memory, _DLPACK_OTHER).untyped_storage()
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _set(tensor, storage, host.storage_offset(), host.shape, host.stride())


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _set(*args):
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, *args)


def _run(op, *args, **kwargs):
    given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    if op.overloadpacket in _MISSING:
        raise NotImplementedError(f"{op} is not on the third device")
    if op.overloadpacket not in _TAKE_HOST_INDICES and any(t.is_cpu and t.ndim for t in given):
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")
    twins = {id(tensor): _on_host(tensor) for tensor in given}
    host_args, host_kwargs = tree_map_only(Tensor, lambda t: twins[id(t)], (args, kwargs))
    if not torch._C._should_allow_numbers_as_tensors(op._opname):  # They arrive unwrapped.
        kinds = (str(argument.type) for argument in op._schema.arguments)
        host_args = [
            torch.as_tensor(value, device="cpu") if kind == "Tensor" else value
            for value, kind in zip(host_args, kinds, strict=False)
        ]
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    outs = [t for t in kwargs.values() if isinstance(t, Tensor) and not t.numel()]
    for out in outs:  # It may be resized.
        twins[id(out)].set_(torch.empty(0, dtype=out.dtype, device="cpu"))
    result = op(*host_args, **host_kwargs)
    for out in outs:
        _take_place(out, _on_device(twins[id(out)]))
    if "empty" not in op.__name__:
        touched = host_args[1:] if op.overloadpacket in _SCATTERS else (host_args, result)
        _work.traffic.append(sum(t.nbytes for t in tree_leaves(touched) if isinstance(t, Tensor)))
    if op.overloadpacket in _WAITS:
        _work.waits.append(str(op))
    originals = {id(twins[id(tensor)]): tensor for tensor in given}
    return tree_map_only(
        Tensor, lambda t: originals[id(t)] if id(t) in originals else _on_device(t), result
    )


def _take_place(tensor, other):
    return _set(tensor, other.untyped_storage(), 0, other.shape, other.stride())


def _resize(tensor, size, memory_format=None):
    assert not tensor.numel(), "only an empty tensor is ever resized"
    return _take_place(tensor, torch.empty(size, dtype=tensor.dtype, device=DEVICE))


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    _work.traffic.append(source.nbytes + target.nbytes)
    if source.device != target.device:
        _work.waits.append(f"a copy to {target.device}")
    return target


_kernels, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")
_kernels.impl("resize_", _resize, "PrivateUse1")
# These change only sizes and strides, so the CPU's kernels serve as they are.
for _op in (
    *(aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.set_.source_Storage_storage_offset, aten.set_.source_Storage, aten.set_.source_Tensor),
):
    _kernels.impl(_op, lambda *a, op=_op, **k: op.redispatch(_CPU_KERNEL, *a, **k), "PrivateUse1")
