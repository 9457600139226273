"""Says what in a model is compressed, and which path its last forward pass took."""

import itertools
import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch import nn

from unweight.plans import projection_of
from unweight.torch.backends import backend_for, offsets, selection, stock
from unweight.torch.guard.probe import refusals
from unweight.torch.loading.parameters import parameters_of
from unweight.torch.weight.parameter import packed_of

_passes: weakref.WeakKeyDictionary[nn.Module, tuple[int, str, str | None]]
_passes = weakref.WeakKeyDictionary()
_clock = itertools.count()


def record(module: nn.Module, path: str, reason: str | None = None) -> None:
    """Note the path that a forward pass of `module` takes, and for "layers" why."""
    _passes[module] = next(_clock), path, reason


def clear_record(module: nn.Module) -> None:
    """Drop what `record` noted of `module`."""
    _passes.pop(module, None)


class _Row(NamedTuple):
    """The weights that have one name but for their layer's number, and one form."""

    name: str
    form: str  # "palette", "huffman", "offset" or "dense".
    why_dense: str
    tensors: int
    weights: int
    size: int


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table."""

    path: str  # "native", "graph" or "layers".
    reason: str | None  # Why it was "layers".
    backend: str  # Such as "cpu" or "hopper". With several, their names are joined by commas.
    _rows: list[_Row]
    _notes: list[str]

    def __repr__(self) -> str:
        table = Table("Weights", "Form", box=None, pad_edge=False)
        for heading in ("Tensors", "Bytes", "Bits each"):
            table.add_column(heading, justify="right")
        table.add_column("Dense because")
        total = _Row("all", "", "", *(sum(row[i] for row in self._rows) for i in (3, 4, 5)))  # type: ignore[misc]
        for row in (*self._rows, total):
            figures = (
                f"{row.tensors:,}",
                f"{row.size:,}",
                f"{8 * row.size / (row.weights or 1):.2f}",
            )
            table.add_row(row.name, row.form, *figures, row.why_dense)
        console = Console(width=1000, markup=False, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(table)
        lines = [line.rstrip() for line in capture.get().splitlines()]
        last = f"Last forward pass: {self.path}" + (f", as {self.reason}" if self.reason else "")
        return "\n".join([*lines, *self._notes, last])


def explain(model: nn.Module) -> Report:
    """What is compressed and in which form, what is dense and why, and how the model last ran."""
    groups: defaultdict[tuple[str, str, str], list[tuple[int, int]]] = defaultdict(list)
    residents: defaultdict[torch.device, set[str]] = defaultdict(set)
    for parameter in parameters_of(model):
        tensor, name = parameter.tensor(), projection_of(parameter.name)
        if packed := packed_of(tensor):
            residents[packed.device].add(packed.resident)
            form = offsets.LAYOUT if packed.format.layout == offsets.LAYOUT else packed.resident
            groups[name, form, ""].append((math.prod(packed.shape), packed.nbytes))
        elif tensor.ndim < 2:
            groups["norms and biases", "dense", "not matrices"].append(
                (tensor.numel(), tensor.nbytes)
            )
        else:
            groups[name, "dense", parameter.why_dense()].append((tensor.numel(), tensor.nbytes))
    rows = [
        _Row(*key, len(sizes), *map(sum, zip(*sizes, strict=True))) for key, sizes in groups.items()
    ]
    unknown = f"no fast path has seen a forward pass of this {type(model).__name__}"
    passes = (_passes[module] for module in model.modules() if module in _passes)
    _, path, reason = max(passes, default=(0, "layers", unknown))
    if reason:
        reason = "; ".join([reason, *refusals(model)])
    names = dict.fromkeys(backend_for(device).hardware(device).backend for device in residents)
    notes = [_backend_note(d, forms) for d, forms in residents.items() if d.type != "cpu"]
    return Report(path, reason, ", ".join(names), rows, notes)


def _backend_note(device: torch.device, residents: set[str]) -> str:
    backend = backend_for(device)
    note = f"Backend on {device}: {backend.hardware(device).backend}"
    if backend is stock:
        note += f", as {selection.why_stock(device)}"
    if backend.LAYOUT == offsets.LAYOUT and "huffman" in residents:
        note += '. Its one form also serves resident="huffman", which saves nothing there'
    return note
