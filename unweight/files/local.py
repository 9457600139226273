"""The `Storage` of this machine's own disks."""

import mmap
import os
import stat
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from unweight import system
from unweight._native import prefer_huge_pages
from unweight.codec.layout import Bytes
from unweight.errors import UnweightError, changed_error
from unweight.files.progress import Progress, silent
from unweight.files.storage import FileRange

# A long chain or a large store has more files than a process may open: 256, on macOS.
MAX_OPEN_FILES = 128

_WRITE_BACK_BYTES = 16 << 20
_HUGE_PAGE_BYTES = 2 << 20

_open_files: "weakref.WeakSet[InputFile]" = weakref.WeakSet()


def fingerprint(status: os.stat_result) -> tuple[int, ...]:
    """What differs once a file is written to or replaced.

    Copying tools set the time of modification back, but none can set that of the change.
    """
    return status.st_ino, status.st_size, status.st_mtime_ns, system.changed_at_ns(status)


def check_fingerprint(path: Path, expected: tuple[int, ...]) -> None:
    if not os.path.exists(path):
        raise changed_error(path, "was removed")
    if fingerprint(path.stat()) != expected:
        raise changed_error(path)


class InputFile:
    """A file that any thread can read at any offset, with errors that name it.

    It closes when the last reader lets go of it, so no thread can outlive its descriptor. Past
    `MAX_OPEN_FILES` it holds none, and is opened for each read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        descriptor = self._open()
        status = os.fstat(descriptor)
        self._held: int | None = None
        if len(_open_files) < MAX_OPEN_FILES:
            self._held = descriptor
            _open_files.add(self)
            weakref.finalize(self, os.close, descriptor)
        else:
            os.close(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise UnweightError("is not a regular file", path=path)
        self.size = status.st_size
        self.is_executable = bool(status.st_mode & stat.S_IXUSR)
        self.fingerprint = fingerprint(status)
        self._mapping: Bytes | None = None

    def read(self, offset: int, size: int, buffer: Bytes | None = None) -> Bytes:
        data = np.empty(size, np.uint8) if buffer is None else buffer[:size]
        done = 0
        with self._descriptor() as descriptor:
            while done < size:
                try:
                    count = system.read_at(descriptor, data[done:].data, offset + done)
                except OSError as error:
                    raise UnweightError(str(error.strerror), path=self.path) from None
                if count == 0:
                    raise changed_error(self.path, "became shorter")
                done += count
        return data

    def map(self, offset: int, size: int) -> Bytes:
        """Like `read`, but shares the page cache where the mount allows. Writes stay private."""
        if self._mapping is None:
            try:
                # One mapping for the file, since each would hold a descriptor of its own.
                with self._descriptor() as descriptor:
                    mapping = mmap.mmap(descriptor, self.size, access=mmap.ACCESS_COPY)
            except (OSError, ValueError):
                return self.read(offset, size)
            self._mapping = np.frombuffer(mapping, np.uint8)
            prefer_huge_pages(self._mapping.ctypes.data, self.size)
        return self._mapping[offset : offset + size]

    def check_unchanged(self) -> None:
        check_fingerprint(self.path, self.fingerprint)

    def _open(self) -> int:
        try:
            return system.open_for_reading(self.path)
        except OSError as error:
            raise UnweightError(str(error.strerror), path=self.path) from None

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        if self._held is not None:
            yield self._held
            return
        self.check_unchanged()
        descriptor = self._open()
        try:
            if fingerprint(os.fstat(descriptor)) != self.fingerprint:
                raise changed_error(self.path)
            yield descriptor
        finally:
            os.close(descriptor)


class OutputFile:
    """A new file. The disk is set to work as it grows, so that the final sync has little left.

    One that is `to_be_mapped` is written in whole huge pages, at the cost of a copy. Linux then
    caches and maps it as such, which makes decoding faster.
    """

    def __init__(self, path: Path, to_be_mapped: bool = False) -> None:
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
        self._to_be_mapped = to_be_mapped
        # Exclusive, or two names that differ in case could overwrite each other unnoticed.
        self._file = path.open("xb", _HUGE_PAGE_BYTES if to_be_mapped else -1)
        self.size = 0

    def write(self, data: Bytes) -> None:
        while self._to_be_mapped and data.size >= (
            free := -self.size % _HUGE_PAGE_BYTES or _HUGE_PAGE_BYTES
        ):
            self._append(data[:free])
            self._file.flush()
            data = data[free:]
        self._append(data)

    def may_truncate(self, is_possible: bool) -> None:
        """Do nothing, as a file can always be cut."""

    def truncate(self, size: int) -> None:
        self.size = self._file.truncate(self._file.seek(size))

    def close(self) -> None:
        self._file.close()

    def _append(self, data: Bytes) -> None:
        self._file.write(data.data)
        self.size += data.size
        if self.size % _WRITE_BACK_BYTES < data.size:
            system.start_write_back(self._file.fileno())


@dataclass(frozen=True)
class Folder:
    """A local folder, as a `Storage`."""

    path: Path
    is_remote: ClassVar[bool] = False

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    def path_of(self, name: str) -> str:
        return str(self.path / name)

    def folder(self, relative: str) -> "Folder":
        return Folder(Path(os.path.realpath(self.path / relative)))

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except OSError:
            return []

    def open(self, name: str) -> InputFile | None:
        for fault in system.name_faults([name]).values():
            cause = f"cannot read {name}, as {fault}"
            raise UnweightError(cause, path=self, hint="use Linux or WSL")
        path = self.path / name
        try:
            return InputFile(path)
        except UnweightError:
            if os.path.isfile(self.path):
                raise UnweightError("is a file, and a bundle is a folder", path=self) from None
            if path.exists():
                raise
        return None

    def expect(self, ranges: Iterable[FileRange], progress: Progress = silent) -> None:
        """Do nothing, as the system reads ahead by itself."""

    def create(self, name: str, to_be_mapped: bool = False) -> OutputFile:
        return OutputFile(self.path / name, to_be_mapped)

    def remove(self, name: str) -> None:
        (self.path / name).unlink()
