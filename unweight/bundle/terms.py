"""Low-rank terms as they lie in containers."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from unweight._native import FormatError
from unweight.bundle.containers import damage, size_error
from unweight.bundle.manifest import TermEntry
from unweight.codec.casts import WIDTHS
from unweight.codec.chunks import checksum
from unweight.codec.layout import Bytes
from unweight.codec.low_rank import Term
from unweight.files.storage import File


class StoredTerm(NamedTuple):
    """A term, where it lies, and what to call its tensor in an error."""

    entry: TermEntry
    container: File
    offset: int
    label: str

    def decode(self) -> Term:
        entry, label = self.entry, f"the low-rank term of {self.label}"
        if self.offset + entry.stored_bytes > self.container.size:
            raise size_error(self.container, f"is cut short before the end of {label}")
        stored = self.container.read(self.offset, entry.stored_bytes)
        try:
            if checksum(stored) != entry.checksum:
                raise FormatError("fails its checksum")
            return Term.from_bytes(stored, entry.matrix, entry.rank)
        except FormatError as error:
            raise damage(self.container.path, f"{label} {error}") from None


def predict(entry: TermEntry, term: Term, start: int, base: Bytes) -> Bytes:
    """What the chunk at `start` in its blob is against, given its base bytes."""
    first = (start - entry.start) // WIDTHS[entry.matrix.dtype]
    return term.predict(entry.matrix.dtype, first, base, entry.base_type)


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    term: Term | None = None


class TermCache:
    """Each thread's last term. Threads that read one matrix share its term, and decode it once."""

    def __init__(self) -> None:
        self._slots: weakref.WeakValueDictionary[StoredTerm, _Slot] = weakref.WeakValueDictionary()
        self._thread = threading.local()
        self._lock = threading.Lock()

    def clear(self) -> None:
        self._thread = threading.local()

    def decode(self, stored: StoredTerm) -> Term:
        with self._lock:
            slot = self._thread.slot = self._slots.setdefault(stored, _Slot())
        with slot.lock:
            slot.term = slot.term or stored.decode()
            return slot.term


class Prediction(NamedTuple):
    """Turns a chunk's base bytes into what it is against."""

    term: StoredTerm
    start: int  # Of the chunk, in its blob.
    cache: TermCache

    def of(self, base: Bytes) -> Bytes:
        return predict(self.term.entry, self.cache.decode(self.term), self.start, base)
