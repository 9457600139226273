"""Fills a user's own module from a bundle."""

import itertools
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unweight.errors import UnweightError
from unweight.plans import check_resident, read_plan
from unweight.torch import planning
from unweight.torch.convert import Model, Weight, connect_layers, obstacle, report_dense
from unweight.torch.lazy import FrozenWeight
from unweight.torch.matrix import Packed
from unweight.torch.modules import Compressed
from unweight.torch.packing import pack, prepare
from unweight.torch.sources import Source, reject_unknown
from unweight.torch.stored import StoredTensor


class _Slot(NamedTuple):
    """One place in the model that takes a tensor."""

    key: str
    module: nn.Module
    name: str
    current: Tensor

    @property
    def path(self) -> str:
        return self.key.rpartition(".")[0]

    def can_stay_compressed(self, stored: StoredTensor) -> bool:
        is_weight = self.name not in self.module._buffers
        return (
            is_weight and stored.is_matrix and not obstacle(self.module, self.name, stored.lazy())
        )


def load_model(
    model: Model,
    bundle: str | os.PathLike[str],
    resident: str = "palette",
    exact: bool = False,
    plan: str | os.PathLike[str] | None = None,
    *,
    device: torch.device | str | None = None,
    strict: bool = True,
    **options: Any,
) -> Model:
    """Give `model` the bundle's tensors, by the names of its state dict, and return it.

    Its layers are compressed as by `compress_model`, with no dense copy on the way, so it may be on
    the meta device. Tensors keep the bundle's types. They go to `device`, or else to where the ones
    that they replace are, with the CPU for meta. Unless `strict` is false, the names must match
    both ways. On any error the model is left as it was. `options` are those of `iter_tensors`.
    """
    check_resident(resident)
    chosen = None if plan is None else read_plan(Path(plan))
    source = Source(bundle, options)
    reject_unknown("load_model", options)
    groups = _match(model, source, strict)
    to_pack = [all(s.can_stay_compressed(stored) for s in slots) for stored, slots in groups]

    def place(slot: _Slot) -> torch.device:
        return torch.device(device or ("cpu" if slot.current.is_meta else slot.current.device))

    if chosen:
        packed = [
            slot
            for (_, slots), wanted in zip(groups, to_pack, strict=True)
            if wanted
            for slot in slots
            if slot.current.ndim == 2
        ]
        chosen.check_model({s.path: (s.current.shape[0], s.current.shape[1]) for s in packed})
        planning.check_hardware(chosen, place(groups[0][1][0]))

    def packing_of(stored: StoredTensor, slots: list[_Slot]) -> tuple[Tensor, torch.device, str]:
        form = chosen.resident_of([slot.path for slot in slots], resident) if chosen else resident
        return stored.lazy(), place(slots[0]), form

    prepare(packing_of(*group) for group in itertools.compress(groups, to_pack))
    values: list[Packed | Tensor] = []
    for (stored, slots), wanted in zip(groups, to_pack, strict=True):
        if wanted:
            values.append(pack(*packing_of(stored, slots), _weight(slots).halves))
        elif isinstance(slots[0].current, FrozenWeight):
            raise UnweightError(
                f"{source.folder}: {slots[0].key} cannot stay compressed; call `decompress_model` "
                "first"
            )
        else:
            values.append(stored().to(place(slots[0])))

    for (_, slots), value in zip(groups, values, strict=True):
        _assign(slots, value, exact)
    if device is not None:
        nn.Module.to(model, device)
    connect_layers(model)
    planning.set_choices(planning.linears_by_knob(model), chosen.batches if chosen else {})
    report_dense(model, str(source.folder), least_share=0.1)
    return model


def _slots(model: nn.Module, source: Source) -> list[list[_Slot]]:
    """Grouped by the tensor that they share."""
    groups: defaultdict[int, list[_Slot]] = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, packed in (
            module.packed_weights().items() if isinstance(module, Compressed) else ()
        ):
            groups[id(packed)].append(_Slot(prefix + name, module, name, getattr(module, name)))
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or isinstance(module, Packed):
                continue
            if name not in module._non_persistent_buffers_set:
                groups[id(tensor)].append(_Slot(prefix + name, module, name, tensor))
            elif tensor.is_meta:
                raise UnweightError(
                    f"{source.folder}: cannot fill {prefix + name}, a buffer that is never saved; "
                    "create it on a real device"
                )
    return list(groups.values())


def _match(
    model: nn.Module, source: Source, strict: bool
) -> list[tuple[StoredTensor, list[_Slot]]]:
    matched, kind, groups = [], type(model).__name__, _slots(model, source)
    for slots in groups:
        # A checkpoint has a tied tensor under one of its names, or the same under several.
        found = [source.tensors[slot.key] for slot in slots if slot.key in source.tensors]
        key, shape = slots[0].key, tuple(slots[0].current.shape)
        if not found and (strict or slots[0].current.is_meta):
            raise UnweightError(f"{source.folder}: has no {key}, which {kind} needs")
        for stored in found:
            if stored.entry.shape != shape:
                raise UnweightError(
                    f"{source.folder}: has {stored.entry.name} as {stored.entry.shape}, and {kind} "
                    f"needs {shape}"
                )
            if not stored.equals(found[0]):
                raise UnweightError(
                    f"{source.folder}: has different {found[0].entry.name} and "
                    f"{stored.entry.name}, which {kind} ties"
                )
        matched += [(stored, slots) for stored in found[:1]]
    if strict and (extra := source.tensors.keys() - {s.key for slots in groups for s in slots}):
        raise UnweightError(
            f"{source.folder}: has {min(extra)}, which {kind} has no place for; strict=False skips "
            "it"
        )
    return matched


def _weight(slots: list[_Slot]) -> Weight:
    return Weight(slots[0].name, slots[0].current.shape, {slot.path: slot.module for slot in slots})


def _assign(slots: list[_Slot], value: Packed | Tensor, exact: bool) -> None:
    if isinstance(value, Packed):
        _weight(slots).install(value, exact)
        return
    if isinstance(current := slots[0].current, nn.Parameter):
        value = nn.Parameter(value, current.requires_grad and value.is_floating_point())
    for slot in slots:
        setattr(slot.module, slot.name, value)
