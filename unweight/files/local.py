"""Reads files at offsets, from any thread and with errors that name them, and appends to them."""

import mmap
import os
import stat
import weakref
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from unweight import system
from unweight._native import prefer_huge_pages
from unweight.codec.layout import Bytes
from unweight.errors import UnweightError

_WRITE_BACK_BYTES = 16 << 20


def write_through(file: BinaryIO, data: Bytes) -> None:
    """Write, and now and then set the disk to work, so that the final sync has little left."""
    file.write(data.data)
    if file.tell() % _WRITE_BACK_BYTES < data.size:
        system.start_write_back(file.fileno())


def fingerprint(status: os.stat_result) -> tuple[int, ...]:
    """What differs once a file is written to or replaced.

    Copying tools set the time of modification back, but none can set that of the change.
    """
    return status.st_ino, status.st_size, status.st_mtime_ns, system.changed_at_ns(status)


class Readable(Protocol):
    """A file on disk, or one that is decoded from a bundle."""

    def read(self, offset: int, size: int) -> Bytes: ...


class InputFile:
    """Closes itself when the last reader lets go of it, so no thread can outlive its descriptor."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.descriptor = system.open_for_reading(path)
        except OSError as error:
            raise UnweightError(f"{path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise UnweightError(f"{path}: is not a regular file")
        self.size = status.st_size
        self.fingerprint = fingerprint(status)
        self._mapping: Bytes | None = None

    def read(self, offset: int, size: int, buffer: Bytes | None = None) -> Bytes:
        data = np.empty(size, np.uint8) if buffer is None else buffer[:size]
        done = 0
        while done < size:
            try:
                count = system.read_at(self.descriptor, data[done:].data, offset + done)
            except OSError as error:
                raise UnweightError(f"{self.path}: {error.strerror}") from None
            if count == 0:
                raise UnweightError(f"{self.path}: became shorter while it was being read")
            done += count
        return data

    def map(self, offset: int, size: int) -> Bytes:
        """Like `read`, but shares the page cache where the mount allows. Writes stay private."""
        if self._mapping is None:
            try:
                # One mapping for the file, since each would hold a descriptor of its own.
                mapping = mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_COPY)
            except (OSError, ValueError):
                return self.read(offset, size)
            self._mapping = np.frombuffer(mapping, np.uint8)
            prefer_huge_pages(self._mapping.ctypes.data, self.size)
        return self._mapping[offset : offset + size]
