"""The settings of `compress`, and their TOML form."""

from dataclasses import dataclass
from pathlib import Path

from unweight.checkpoint.header import Segment
from unweight.errors import UnweightError
from unweight.files.names import tensor_role
from unweight.toml_files import read_toml, suggest

# The encodings that each kind of bundle tries for a tensor, in order.
PURPOSES = {
    "distribution": ("huffman",),
    "inference": ("palette", "huffman"),
    "archive": ("ans", "huffman"),
}
SUBSETS = ("mlp",)


@dataclass(frozen=True)
class Preset:
    """The kind of bundle to write, which tensors to encode, and on how many threads."""

    purpose: str = "distribution"
    only: str | None = None
    threads: int | None = None

    def encodings(self, segment: Segment) -> tuple[str, ...]:
        tensor = segment.tensor
        if self.only and not (tensor and tensor_role(tensor.name, len(tensor.shape)) == self.only):
            return ()
        return PURPOSES[self.purpose]


def read_preset(path: Path) -> Preset:
    table = read_toml(path)
    allowed = {"for": tuple(PURPOSES), "only": SUBSETS, "threads": ()}
    for key, value in table.items():
        if key not in allowed:
            raise UnweightError(f"{path}: unknown key {key!r}; {suggest(key, allowed)}")
        if key == "threads":
            if type(value) is not int or value < 1:
                raise UnweightError(f"{path}: threads is {value!r}; it must be an integer above 0")
        elif value not in allowed[key]:
            choices = " or ".join(map(repr, allowed[key]))
            raise UnweightError(f"{path}: {key} is {value!r}; it must be {choices}")
    return Preset(table.get("for", Preset.purpose), table.get("only"), table.get("threads"))
