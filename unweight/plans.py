"""Which form each layer is resident in, and which pipeline runs each matrix at each batch size.

docs/plans.md specifies the TOML form.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from unweight.codec.forms import RESIDENT_FORMS
from unweight.errors import UnweightError
from unweight.toml_files import read_toml, suggest

FORMAT = 1
KERNELS = (
    *("auto", "registers", "panels", "torch"),
    *("t8", "t16", "t32", "t64", "t128", "t256"),
    *("t8-even", "t16-even", "t32-even", "t64-even", "t128-wait", "t256-wait"),
)

Shape = tuple[int, int]


class Choice(NamedTuple):
    """How one product runs. A backend takes its default for whatever it does not offer."""

    pipeline: str = "auto"
    kernel: str = "auto"
    decoder_sms: int = 0  # Zero leaves it to the backend.


AUTO, FULL_DECODE = Choice(), Choice("full")


class Setting(NamedTuple):
    """The matrices that share a choice."""

    projection: str
    resident: str


class Projection(NamedTuple):
    matrices: int
    shapes: tuple[Shape, ...]

    def __str__(self) -> str:
        return f"{self.matrices} of {' or '.join(f'{r}x{c}' for r, c in self.shapes)}"


class Hardware(NamedTuple):
    name: str
    backend: str
    workers: int  # Threads or SMs, and 1 for a backend that does not share out its work.

    def __str__(self) -> str:
        unit = {"cpu": "threads", "hopper": "SMs", "triton": "SMs"}.get(self.backend)
        return f"{self.name} ({self.backend}{f', {self.workers} {unit}' if unit else ''})"


_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")


def check_resident(resident: str) -> None:
    if resident not in RESIDENT_FORMS:
        choices = " or ".join(map(repr, RESIDENT_FORMS))
        raise ValueError(f"resident must be {choices}, not {resident!r}")


def layer_of(name: str) -> str:
    """A module's name up to its first index. With none, as in a head, it is a layer by itself."""
    index = _INDEX.search(name)
    return name[: index.end()] if index else name


def projection_of(name: str) -> str:
    return _INDEX.sub("*", name)


def describe_shapes(shapes: Mapping[str, Shape]) -> dict[str, Projection]:
    grouped: defaultdict[str, list[Shape]] = defaultdict(list)
    for name, shape in shapes.items():
        grouped[projection_of(name)].append(shape)
    return {name: Projection(len(s), tuple(sorted(set(s)))) for name, s in grouped.items()}


def covers(batch_size: int, tokens: int) -> bool:
    """Further below its batch size, a measured choice is no better a guess than the default."""
    return tokens <= batch_size < 2 * tokens


@dataclass
class Plan:
    model: dict[str, Projection]
    hardware: Hardware
    measured: bool
    hard_layers: tuple[str, ...] = ()
    batches: dict[int, dict[Setting, Choice]] = field(default_factory=dict)
    path: Path = field(default=Path("plan"), compare=False)

    def resident_of(self, owners: Collection[str], default: str) -> str:
        """The form of a weight, given the names of the modules that share it."""
        return "huffman" if any(layer_of(name) in self.hard_layers for name in owners) else default

    def check_model(self, shapes: Mapping[str, Shape]) -> None:
        """A projection that the plan does not name runs with the defaults."""
        found = describe_shapes(shapes)
        for name, expected in self.model.items():
            if found.get(name) != expected:
                raise UnweightError(
                    f"{self.path}: is for another model: it has {name} as {expected}, and this "
                    f"model has {found.get(name, 'none')}; `unweight tune` makes a plan"
                )
        layers = dict.fromkeys(map(layer_of, shapes))
        for layer in self.hard_layers:
            if layer not in layers:
                raise UnweightError(
                    f"{self.path}: hard_layers has {layer!r}, which is no layer of this model; "
                    + suggest(layer, layers)
                )

    def to_toml(self) -> str:
        import tomlkit  # Only `tune` writes a plan.

        def row(values: Mapping[str, object]) -> object:
            inline = tomlkit.inline_table()
            inline.update({key: value for key, value in values.items() if value})
            return inline

        batches: dict[str, dict[str, dict[str, object]]] = {}
        for size, choices in sorted(self.batches.items()):
            for setting, choice in choices.items():
                rows = batches.setdefault(str(size), {}).setdefault(setting.resident, {})
                rows[setting.projection] = row(choice._asdict())
        table = {
            "format": FORMAT,
            "measured": self.measured,
            "hard_layers": tomlkit.item(list(self.hard_layers)).multiline(True),
            "hardware": self.hardware._asdict(),
            "model": {name: row(projection._asdict()) for name, projection in self.model.items()},
        }
        return tomlkit.dumps(table | ({"batch": batches} if batches else {}))


def read_plan(path: Path) -> Plan:
    table = read_toml(path)
    version = table.get("format")
    if type(version) is int and version > FORMAT:
        raise UnweightError(
            f"{path}: is in format {version} and this release reads {FORMAT}; upgrade unweight"
        )
    try:
        return _parse(table, path)
    except ValueError as error:
        raise UnweightError(f"{path}: {error}") from None


def _parse(table: dict[str, Any], path: Path) -> Plan:
    required = {"format": int, "measured": bool, "hardware": dict, "model": dict}
    _check_fields(table, "the plan", required, {"hard_layers": list, "batch": dict})
    _check_fields(table["hardware"], "[hardware]", {"name": str, "backend": str, "workers": int})
    model = {name: _parse_projection(name, entry) for name, entry in table["model"].items()}
    if not model:
        raise ValueError("[model] is empty")
    hard_layers = tuple(table.get("hard_layers", ()))
    if not all(isinstance(layer, str) for layer in hard_layers):
        raise ValueError('hard_layers must hold names, such as "model.layers.3"')
    batches = {}
    for size, forms in table.get("batch", {}).items():
        if not re.fullmatch(r"[1-9][0-9]{0,8}", size):
            raise ValueError(f"[batch.{size}] must be named by a batch size, as in [batch.16]")
        batches[int(size)] = _parse_batch(f"batch.{size}", forms, model)
    return Plan(model, Hardware(**table["hardware"]), table["measured"], hard_layers, batches, path)


def _parse_projection(name: str, entry: Any) -> Projection:
    _check_fields(entry, f"{name} in [model]", {"matrices": int, "shapes": list})
    for shape in entry["shapes"]:
        if not isinstance(shape, list) or list(map(type, shape)) != [int, int]:
            raise ValueError(f"the shapes of {name} in [model] must be like [[1536, 576]]")
    return Projection(entry["matrices"], tuple(sorted(map(tuple, entry["shapes"]))))


def _parse_batch(where: str, forms: Any, projections: Collection[str]) -> dict[Setting, Choice]:
    _check_fields(forms, f"[{where}]", {}, dict.fromkeys(RESIDENT_FORMS, dict))
    choices = {}
    for resident, entries in forms.items():
        _check_fields(entries, f"[{where}.{resident}]", {}, dict.fromkeys(projections, dict))
        for name, entry in entries.items():
            place = f"{name} in [{where}.{resident}]"
            _check_fields(entry, place, {}, {"pipeline": str, "kernel": str, "decoder_sms": int})
            choice = choices[Setting(name, resident)] = Choice(**entry)
            pipelines = "auto", *RESIDENT_FORMS[resident].pipelines
            for word, known in zip(choice, (pipelines, KERNELS), strict=False):
                if word not in known:
                    raise ValueError(f"{place} cannot take {word!r}; {suggest(str(word), known)}")
    return choices


_TYPE_NAMES = {
    int: "an integer above 0",
    bool: "true or false",
    str: "text in quotes",
    list: "a list",
    dict: "a table",
}


def _check_fields(
    table: Any, where: str, required: Mapping[str, type], optional: Mapping[str, type] | None = None
) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table")
    types = {**required, **(optional or {})}
    for key, value in table.items():
        if key not in types:
            raise ValueError(f"unknown key {key!r} in {where}; {suggest(key, types)}")
        if type(value) is not types[key] or (type(value) is int and value < 1):
            raise ValueError(
                f"{key} in {where} must be {_TYPE_NAMES[types[key]]}, not {value!r:.40}"
            )
    if missing := [key for key in required if key not in table]:
        raise ValueError(f"{where} has no {missing[0]}")
