"""The settings of `compress`, and their TOML form."""

import codecs
import difflib
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unweight.bundle.header import Segment
from unweight.bundle.roles import tensor_role
from unweight.errors import UnweightError

# The encodings that each kind of bundle tries for a tensor, in order.
PURPOSES = {"distribution": ("huffman",), "inference": ("palette", "huffman")}
SUBSETS = ("mlp",)


@dataclass(frozen=True)
class Preset:
    purpose: str = "distribution"
    only: str | None = None
    threads: int | None = None

    def encodings(self, segment: Segment) -> tuple[str, ...]:
        tensor = segment.tensor
        if self.only and not (tensor and tensor_role(tensor.name, len(tensor.shape)) == self.only):
            return ()
        return PURPOSES[self.purpose]


def read_preset(path: Path) -> Preset:
    table = _read_toml(path)
    allowed = {"for": tuple(PURPOSES), "only": SUBSETS, "threads": ()}
    for key, value in table.items():
        if key not in allowed:
            close = difflib.get_close_matches(key.lower(), allowed, n=1)
            cure = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(allowed)}"
            raise UnweightError(f"{path}: unknown key {key!r}; {cure}")
        if key == "threads":
            if type(value) is not int or value < 1:
                raise UnweightError(f"{path}: threads is {value!r}; it must be an integer above 0")
        elif value not in allowed[key]:
            choices = " or ".join(map(repr, allowed[key]))
            raise UnweightError(f"{path}: {key} is {value!r}; it must be {choices}")
    return Preset(table.get("for", Preset.purpose), table.get("only"), table.get("threads"))


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        # Windows editors and shells write byte-order marks, and some write UTF-16.
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise UnweightError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UnweightError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UnweightError(f"{path}: is not valid TOML: {error}") from None
