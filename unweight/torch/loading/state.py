"""Loads a source's tensors into an existing module, as its own `load_state_dict` places them."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unweight.errors import UnweightError
from unweight.torch.loading.install import Installer, Job
from unweight.torch.loading.parameters import ModelParameter, Owner
from unweight.torch.loading.tensors import StoredTensor, WritableTensor, read_remaining
from unweight.torch.weight.frozen import is_meant_to_train, mark_replaced
from unweight.torch.weight.lazy import LazyTensor, is_foreign
from unweight.torch.weight.parameter import packed_of

# A module's own code gets a tensor up to this size as a plain one. Others are read when needed.
_SMALL_BYTES = 1 << 10


def load_state(
    model: nn.Module,
    folder: Path,
    tensors: Mapping[str, StoredTensor],
    installer: Installer,
    device: torch.device | str | None = None,
    strict: bool = True,
    dtype_of: Callable[[str], torch.dtype] | None = None,
) -> list[str]:
    """Give `model` these tensors of `folder`, and return the names that it has no place for.

    `dtype_of` converts the floating-point ones, by their names. An error changes nothing.
    """
    before = _state_of(model)
    _check_assignable(model, folder, before)
    _check_ties(model, folder, tensors, before)
    old = {owner.name: parameter.tensor() for parameter in before for owner in parameter.owners}
    jobs, dense = [], []
    with _undone_on_error(model):
        missing, extra = _assign(model, folder, tensors, before, dtype_of)
        missing -= _tie_again(before, old)
        _check_complete(model, folder, missing if strict else set(), extra if strict else [])
        for parameter in _state_of(model):
            value = parameter.tensor()
            current = old.get(parameter.name, value)
            if value is current and (parameter.name in missing or packed_of(value)):
                continue
            # The tensor that leaves says whether its successor is trained, and has others' notes.
            _put(parameter, current)
            target = torch.device(device or ("cpu" if current.is_meta else current.device))
            if parameter.obstacle(value):
                # A hook may have given one tensor to two parameters.
                value = value.read() if isinstance(value, LazyTensor) else value.detach().clone()
                dense.append((parameter, value.contiguous().to(target)))
            else:
                jobs.append(Job(parameter, target, value))
        packed = list(installer.pack(jobs))
        read_remaining(model)
    installer.install(packed)
    for parameter, value in dense:
        if isinstance(current := parameter.tensor(), nn.Parameter):
            value = nn.Parameter(value, is_meant_to_train(current) and value.is_floating_point())
            mark_replaced(current, parameter.name)
        for owner in parameter.owners:
            setattr(owner.module, owner.attribute, value)
    if device is not None:
        nn.Module.to(model, device)
    return extra


def _state_of(model: nn.Module) -> list[ModelParameter]:
    """The parameters and the buffers that are saved, under all their names."""
    owners: defaultdict[int, list[Owner]] = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                owners[id(tensor)].append(Owner(path, module, name))
    return [ModelParameter(shared) for shared in owners.values()]


def _put(parameter: ModelParameter, tensor: Tensor) -> None:
    """Give all owners this tensor, unseen by their `__setattr__`."""
    for _, module, name, _ in parameter.owners:
        table = module._parameters if name in module._parameters else module._buffers
        table[name] = tensor  # type: ignore[assignment]


@contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    """Puts back each module's attributes, tensors and extra state if the block raises."""
    tables = [
        table
        for module in model.modules()
        for table in (vars(module), module._modules, module._parameters, module._buffers)
    ]
    copies = [dict(table) for table in tables]
    extra_states = [
        (module, copy.deepcopy(module.get_extra_state()))
        for module in model.modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
        and type(module).set_extra_state is not nn.Module.set_extra_state
    ]
    try:
        yield
    except BaseException:
        for module, state in extra_states:
            module.set_extra_state(state)
        for table, contents in zip(tables, copies, strict=True):
            table.clear()
            table.update(contents)  # type: ignore[arg-type]
        raise


def _check_assignable(model: nn.Module, folder: Path, state: list[ModelParameter]) -> None:
    """Refuse a model that would lose something if its tensors were replaced."""
    cure = "load it from dict(unweight.iter_tensors(...)), and then call compress_model"
    signature = inspect.signature(model.load_state_dict)
    try:
        signature.bind({}, strict=False, assign=True)
    except TypeError:
        raise UnweightError(
            f"{folder}: {type(model).__name__} has a load_state_dict that takes no `assign`; {cure}"
        ) from None
    for parameter in state:
        if is_foreign(tensor := parameter.tensor()) and not nn.parameter.is_lazy(tensor):
            raise UnweightError(
                f"{folder}: cannot fill {parameter.name}, a {type(tensor).__name__}; {cure}"
            )


def _check_ties(
    model: nn.Module, folder: Path, tensors: Mapping[str, StoredTensor], state: list[ModelParameter]
) -> None:
    """A checkpoint has a tied tensor under one of its names, or the same under several."""
    for parameter in state:
        found = [tensors[owner.name] for owner in parameter.owners if owner.name in tensors]
        for stored in found[1:]:
            if not stored.equals(found[0]):
                raise UnweightError(
                    f"{folder}: has different {found[0].entry.name} and "
                    f"{stored.entry.name}, which {type(model).__name__} ties"
                )


def _assign(
    model: nn.Module,
    folder: Path,
    tensors: Mapping[str, StoredTensor],
    state: list[ModelParameter],
    dtype_of: Callable[[str], torch.dtype] | None,
) -> tuple[set[str], list[str]]:
    """Have torch assign the tensors, still unread. Returns the missing and the extra names."""
    values = {name: _value(name, stored, dtype_of) for name, stored in tensors.items()}
    shapes = {}
    for parameter in state:
        current = parameter.tensor()
        for name in {owner.name for owner in parameter.owners} & values.keys():
            if not nn.parameter.is_lazy(current):
                shapes[name] = tuple(current.shape)
            if current.requires_grad and not values[name].is_floating_point():
                _put(parameter, nn.Parameter(current.detach(), False))  # Or torch would refuse it.
    results: list[Any] = []  # A class's own `load_state_dict` may return nothing.
    hook = model.register_load_state_dict_post_hook(lambda _, keys: results.append(keys))
    try:
        model.load_state_dict(values, strict=False, assign=True)
    except RuntimeError as error:
        kind = type(model).__name__
        for name, shape in shapes.items():
            if f"size mismatch for {name}:" in str(error):
                raise UnweightError(
                    f"{folder}: has {name} as {tensors[name].shape}, and {kind} needs {shape}"
                ) from None
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise UnweightError(f"{folder}: does not fit {kind}: {cause}") from error
    finally:
        hook.remove()
    missing, extra = results[-1] if results else ((), ())
    return set(missing), list(extra)


def _value(
    name: str, stored: StoredTensor, dtype_of: Callable[[str], torch.dtype] | None
) -> Tensor:
    if name.endswith("_extra_state"):
        return stored()
    dtype = dtype_of(name) if dtype_of and stored.dtype.is_floating_point else stored.dtype
    read = stored if dtype is stored.dtype else partial(_converted, stored, dtype)
    return read() if stored.size <= _SMALL_BYTES else WritableTensor.of(read, stored.shape, dtype)


def _converted(stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    return stored().to(dtype)


def _tie_again(state: list[ModelParameter], old: dict[str, Tensor]) -> set[str]:
    """Give the tensor that one owner was assigned to all, and return the names that have one."""
    filled = set()
    for parameter in state:
        held = [getattr(owner.module, owner.attribute, None) for owner in parameter.owners]
        if new := [t for t in held if t is not None and t is not old[parameter.name]]:
            _put(parameter, new[-1])
            filled |= {owner.name for owner in parameter.owners}
    return filled


def _check_complete(model: nn.Module, folder: Path, missing: set[str], extra: list[str]) -> None:
    """Refuse these names, and any tensor that is left with no values."""
    kind = type(model).__name__
    empty = [parameter.name for parameter in _state_of(model) if parameter.tensor().is_meta]
    if lacking := empty or sorted(missing):
        raise UnweightError(f"{folder}: has no {lacking[0]}, which {kind} needs")
    if extra:
        raise UnweightError(
            f"{folder}: has {min(extra)}, which {kind} has no place for; strict=False skips it"
        )
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise UnweightError(
                f"{folder}: cannot fill {name}, a buffer that is never saved; "
                "create it on a real device"
            )
