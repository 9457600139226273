"""Parses safetensors headers.

The safetensors library does not say where a tensor lies, and refuses trailing bytes and dtypes
newer than itself, all of which a byte-exact copy needs.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from unweight.codec.layout import Layout
from unweight.errors import UnweightError
from unweight.files.limits import (
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    LimitExceeded,
    parse_json,
)
from unweight.files.storage import File

_DTYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "FIU" for bits in (16, 32, 64)},
    **dict.fromkeys(("BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 8),
    **dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    "BF16": 16,
    "C64": 64,
    "F4": 4,
    "F6_E2M3": 6,
    "F6_E3M2": 6,
}

# A blob costs about 100 bytes, so neighbouring tensors under this size share one.
SMALL_TENSOR_BYTES = 8 << 10

LFS_SIGNATURE = b"version https://git-lfs"
LFS_CAUSE = "is a Git LFS pointer, not the file itself; run `git lfs pull`"
_FOREIGN = {
    LFS_SIGNATURE: LFS_CAUSE,
    b"<": "is an HTML or XML page, not the weights; the download failed, so fetch it again",
    b"GGUF": "is a GGUF file under another name; give it the ending .gguf",
    b"PK\3\4": "is a zip or pickle checkpoint under another name; give it the ending .pt",
    b"\x80\x02": "is a pickle checkpoint under another name; give it the ending .pt",
}


class Tensor(NamedTuple):
    """A tensor's entry in a header."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Segment(NamedTuple):
    """A range of a file's bytes: a tensor, or else a header, trailing bytes or a whole file."""

    offset: int
    size: int
    label: str
    tensor: Tensor | None = None  # For a run of small tensors of one type, it describes them all.
    is_untyped: bool = False  # It may hold floats, whose type only a trial can tell.

    @property
    def layout(self) -> Layout:
        return Layout.of(self.tensor.dtype, self.tensor.shape) if self.tensor else Layout()


@dataclass(frozen=True)
class Header:
    """What a safetensors file holds, and where."""

    tensors: list[Tensor]
    segments: list[Segment]  # They tile the file. An empty tensor has none.
    trailing_bytes: int


def read_header(file: File) -> Header:
    start = file.read(0, min(file.size, 64)).tobytes()
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES or len(start) < 8:
        raise UnweightError(f"{file.path}: {_identify(start)}")
    if 8 + length > file.size:
        raise UnweightError(
            f"{file.path}: is cut short inside its header, at {file.size:,} bytes; "
            "download it again"
        )
    try:
        return parse_header(file.read(0, 8 + length).tobytes(), file.size)
    except ValueError as error:
        raise UnweightError(f"{file.path}: {error}") from None


def _identify(start: bytes) -> str:
    if not start:
        return "is empty; download it again"
    for signature, cause in _FOREIGN.items():
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(signature):
            return cause
    if start[8:9] == b"{":
        return f"claims a header of over {MAX_HEADER_BYTES:,} bytes, the limit; download it again"
    return "is not a safetensors file: it does not start with a plausible header length"


def parse_header(data: bytes, file_bytes: int) -> Header:
    """Parse a length field and the JSON after it. Raises ValueError with the cause."""
    too_many = ValueError(f"has more than {MAX_TENSORS:,} tensors, the limit")
    if data.count(b'"data_offsets"') > MAX_TENSORS:
        raise too_many
    try:
        entries = parse_json(data[8:], 4 * MAX_TENSORS)
    except LimitExceeded as error:
        raise ValueError(f"its header {error}") from None
    except ValueError:
        entries = None
    if not isinstance(entries, dict) or data[:8] != struct.pack("<Q", len(data) - 8):
        raise ValueError("is not a safetensors file: its header is not a JSON object")
    entries.pop("__metadata__", None)
    if len(entries) > MAX_TENSORS:
        raise too_many
    placed = sorted(_parse_entry(name, entry) for name, entry in entries.items())

    segments = [Segment(0, len(data), "the header")]
    end = 0
    for start, stop, tensor in placed:
        if start != end:
            fault = "overlaps" if start < end else "leaves a gap after"
            raise ValueError(f"tensor {tensor.name} {fault} the data before it")
        if stop > start:
            segments.append(Segment(len(data) + start, stop - start, tensor.name, tensor))
        end = stop
    trailing = file_bytes - len(data) - end
    if trailing < 0:
        raise ValueError(
            f"is cut short by {-trailing:,} of {len(data) + end:,} bytes; download it again"
        )
    if trailing:
        segments.append(Segment(len(data) + end, trailing, "the bytes after the last tensor"))
    return Header([tensor for *_, tensor in placed], segments, trailing)


def _parse_entry(name: str, entry: Any) -> tuple[int, int, Tensor]:
    match entry:
        # The safetensors library takes the three fields as a list too.
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]} | [
            str(dtype),
            list(shape),
            [start, stop],
        ] if (
            all(type(number) is int and 0 <= number < 1 << 64 for number in (*shape, start, stop))
            and start <= stop
        ):
            pass
        case _:
            raise ValueError(f"tensor {name} has a malformed entry in the header")
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"tensor {name} has more than {MAX_DIMENSIONS} dimensions")
    if dtype in _DTYPE_BITS and math.prod(shape) * _DTYPE_BITS[dtype] != 8 * (stop - start):
        raise ValueError(
            f"tensor {name} has {stop - start:,} bytes, which is wrong for {dtype} of shape {shape}"
        )
    return start, stop, Tensor(name, dtype, tuple(shape))
