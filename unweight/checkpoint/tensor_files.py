"""Tensor files that are not safetensors: torch's, GGUF, ONNX and any other that holds floats.

None is parsed, and no pickle is opened. Only a zip archive's directory is read, since a torch file
keeps each storage in a member whose name stays the same through a training run.
"""

import io
import struct
import zipfile
from collections.abc import Callable, Iterator

from unweight.checkpoint.header import SMALL_TENSOR_BYTES, Segment
from unweight.codec.casts import WIDTHS
from unweight.codec.floats import BLOCK_BYTES, count_float_blocks, find_runs
from unweight.files.limits import MAX_HEADER_BYTES
from unweight.files.names import is_named_as_tensors, is_read_by_loaders
from unweight.files.storage import Readable

WHOLE_FILE = "/"  # The label of a file that has no members. What lies between members has none.

MIN_UNNAMED_BYTES = 64 << 10
_SAMPLED_BLOCKS = 16
_SAMPLED_BYTES = _SAMPLED_BLOCKS * BLOCK_BYTES
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Its signature, and the sizes of the two fields after.
_ZIP_SIGNATURE = b"PK\3\4"


def is_tensor_file(name: str, open_file: Callable[[], Readable], size: int) -> bool:
    """Whether a side file is named as weights are, or else a good part of it looks like floats."""
    if is_named_as_tensors(name):
        return size > 0
    if is_read_by_loaders(name) or size < MIN_UNNAMED_BYTES:
        return False
    file = open_file()
    starts = (size * (2 * i + 1) // (2 * _SAMPLED_BLOCKS) for i in range(_SAMPLED_BLOCKS))
    found = sum(count_float_blocks(file.read(start, BLOCK_BYTES)) for start in starts)
    return found >= _SAMPLED_BLOCKS // 4


def split(file: Readable, size: int) -> list[Segment]:
    """Segments that tile a tensor file: each large member of a zip archive, and what is between."""
    try:
        members = sorted(_members(file, size))
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error):
        members = []
    segments, end = [], 0
    for start, count, name in members:
        if end < start <= size - count:  # A crafted archive's members can overlap.
            segments.append(Segment(end, start - end, "", is_untyped=True))
            segments.append(Segment(start, count, name, is_untyped=True))
            end = start + count
    if end < size:
        segments.append(Segment(end, size - end, "" if end else WHOLE_FILE, is_untyped=True))
    return segments


def float_type(file: Readable, member: Segment) -> str | None:
    """The type that the middle of a member seems to have, if it is one that can be cast."""
    start = max(member.size - _SAMPLED_BYTES, 0) // 16 * 8
    first, *_ = find_runs(file.read(member.offset + start, min(member.size, _SAMPLED_BYTES)))
    return first.dtype if first.dtype in WIDTHS else None


def _members(file: Readable, size: int) -> Iterator[tuple[int, int, str]]:
    """The offset, size and name of each large member that is stored as it is."""
    stream = _Stream(file, size)
    if stream.read(len(_ZIP_SIGNATURE)) != _ZIP_SIGNATURE:
        return
    entries = zipfile.ZipFile(stream).infolist()
    if not any(entry.header_offset == 0 for entry in entries):
        return  # It is archives end to end, as in a .distcp file, and this directory is the last's.
    for entry in entries:
        if entry.compress_type == zipfile.ZIP_STORED and entry.file_size >= SMALL_TENSOR_BYTES:
            stream.seek(entry.header_offset)
            _, *field_bytes = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
            # torch puts the members in a folder that it names after the file.
            name = entry.orig_filename.split("/", 1)[-1]
            yield stream.tell() + sum(field_bytes), entry.file_size, name


class _Stream(io.RawIOBase):
    """A `Readable` as the file object that `zipfile` needs."""

    def __init__(self, file: Readable, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        if (count := left if size < 0 else min(size, left)) > MAX_HEADER_BYTES:
            raise ValueError("the directory is too large")
        self._position += count
        return self._file.read(self._position - count, count).tobytes() if count else b""
