"""Keeps those who share a model's memory, a state dict or a process, from seeing half a change.

A write to a dense tensor reaches all who share its memory. One to a compressed matrix does not
reach another process, nor a state dict from before it was compressed.
"""

from collections.abc import Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from unweight.torch import internals
from unweight.torch.tables import adapter_modules, tables_of
from unweight.torch.weight.parameter import CompressedParameter, packed_of

_SENDING = "_unweight_sending"


def unshare(model: nn.Module, but: Iterable[Tensor] = ()) -> None:
    """Give each tensor of `model` memory of its own, so that others keep all of the old model.

    Tensors of the model that overlap stay as they are, as their layer may rely on that.
    """
    skipped = {*map(id, but), *_overlapping(model)}
    for tensor in (*model.parameters(), *model.buffers()):
        if isinstance(tensor, CompressedParameter) and (packed := tensor.packed):
            tensor.become(CompressedParameter.of(packed, tensor.store.name, tensor.dtype))
        elif (
            _has_memory(tensor) and id(tensor) not in skipped and internals.has_other_users(tensor)
        ):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()


def _has_memory(value: Any) -> TypeGuard[Tensor]:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    return is_plain and not value.is_meta and not value.is_nested and value.numel() > 0


def _overlapping(model: nn.Module) -> Iterator[int]:
    """The ids of the tensors and tensor attributes of `model` that share memory with another."""
    tables = (vars(module) | module._parameters | module._buffers for module in model.modules())
    tensors = {id(t): t for table in tables for t in table.values() if _has_memory(t)}
    reach, farthest = ("", 0), 0  # The highest end so far, and whose it is.
    for tensor in sorted(tensors.values(), key=lambda t: (str(t.device), t.data_ptr())):
        device, start = str(tensor.device), tensor.data_ptr()
        if (device, start) < reach:
            yield from (farthest, id(tensor))
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        if (end := (device, start + (last + 1) * tensor.itemsize)) > reach:
            reach, farthest = end, id(tensor)


def leave_other_processes(model: nn.Module) -> None:
    """Unshare `model` if another process may hold its compressed weights."""
    if any(weight.store.is_shared or weight.store.was_sent for weight in _weights(model)):
        unshare(model)


def watch_sharing(model: nn.Module) -> None:
    """Bring up to date what `model` does when it is loaded into or sent to a process."""
    for module in model.modules():
        vars(module).pop(_SENDING, None)
        hooks = module._load_state_dict_pre_hooks
        for key in [k for k, hook in hooks.items() if getattr(hook, "hook", None) is _before_load]:
            del hooks[key]
        if any(map(packed_of, module.parameters())):
            module.register_load_state_dict_pre_hook(_before_load)
    if _weights(model):
        vars(model)[_SENDING] = _Sending(tables_of(model))


def _weights(model: nn.Module) -> list[CompressedParameter]:
    weights: list[Any] = list(filter(packed_of, model.parameters()))
    return weights


def _before_load(model: nn.Module, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
    """Runs before `load_state_dict` has written any tensor of `model`."""
    if metadata.get("assign_to_params_buffers"):  # An assignment writes to no memory.
        return
    named: Any = model.named_parameters(prefix[:-1], remove_duplicate=False)
    stores = [weight.store for name, weight in named if name in state and packed_of(weight)]
    for store in stores:
        store.refuse_if_shared()
    if any(store.was_sent for store in stores):
        unshare(model)


class _Sending:
    """An attribute of a model, which notices when multiprocessing sends the model."""

    def __init__(self, tables: nn.Module) -> None:
        self.tables = tables


def _arrive(tables: nn.Module) -> _Sending:
    """Make a model that has arrived this process's own, unless `share_memory` was called on it."""
    if not any(weight.store.is_shared for weight in _weights(tables)):
        adapters = (p for module in adapter_modules(tables) for p in module.parameters())
        unshare(tables, but=adapters)
    return _Sending(tables)


ForkingPickler.register(_Sending, lambda sending: (_arrive, (sending.tables,)))
