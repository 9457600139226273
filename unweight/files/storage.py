"""Where a bundle's bytes lie. The format's reader and writer use nothing but these protocols."""

from collections.abc import Iterable
from typing import ClassVar, Protocol

from unweight.codec.layout import Bytes
from unweight.files.progress import Progress, silent


class Readable(Protocol):
    """Bytes that can be read at any offset, from any thread."""

    def read(self, offset: int, size: int) -> Bytes: ...


class File(Protocol):
    """An open file of a `Storage`. Any thread can read it."""

    @property
    def path(self) -> object:
        """What messages call it."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int, buffer: Bytes | None = None) -> Bytes:
        """Read a range, into the start of `buffer` if there is one."""

    def map(self, offset: int, size: int) -> Bytes:
        """Read a range that is to be kept. Its memory may be shared with the system's cache."""

    def check_unchanged(self) -> None:
        """Raise `InputChanged` if it was written to, replaced or removed since it was opened."""


FileRange = tuple[File, int, int]  # An offset and a size.


class Output(Protocol):
    """A new file of a `Storage`, which is written from its start to its end."""

    @property
    def size(self) -> int: ...

    def write(self, data: Bytes) -> None: ...

    def may_truncate(self, is_possible: bool) -> None:
        """Say that all bytes so far will stay, and whether the next may be taken back."""

    def truncate(self, size: int) -> None:
        """Take back the last bytes that were written, if `may_truncate` has allowed it."""

    def close(self) -> None: ...


class Storage(Protocol):
    """A folder of named files, which need not exist. `str` gives what messages call it.

    It is hashable. Names have forward slashes.
    """

    is_remote: ClassVar[bool]  # Whether each read waits for a network.

    @property
    def name(self) -> str:
        """The last part of its path."""

    def path_of(self, name: str) -> str:
        """What messages call one of its files."""

    def folder(self, relative: str) -> "Storage":
        """The folder at a path from this one, such as "." or "../base". Links are resolved.

        So two results are equal if they are the same place.
        """

    def exists(self) -> bool: ...

    def names(self) -> list[str]:
        """The files and folders directly in it, sorted. Empty if it cannot be listed."""

    def open(self, name: str) -> File | None:
        """Open a file, or return None if there is none of that name."""

    def expect(self, ranges: Iterable[FileRange], progress: Progress = silent) -> None:
        """Announce the next reads of its files, in order, so that a network can be kept busy."""

    def create(self, name: str, to_be_mapped: bool = False) -> Output:
        """Start a file that must not exist."""

    def remove(self, name: str) -> None: ...
