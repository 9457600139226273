"""Reads a delta's base bytes through the links of its chain, however many they are."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from unweight import system
from unweight.bundle.chunks import BaseRange
from unweight.bundle.model import BundledModel
from unweight.bundle.reader import Bundle, fetch_files
from unweight.checkpoint.folder import open_files, open_model
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model
from unweight.checkpoint.remote import open_remote_model
from unweight.codec.layout import Bytes
from unweight.delta.base import Base, BaseError, WrongBase
from unweight.delta.entries import Entry
from unweight.errors import CorruptBundle, InputChanged, UnweightError, changed_error

_MAX_NESTED_LINKS = 16  # Each takes about ten of Python's thousand frames.
_MAX_IDLE_BASES = 40

# Is given a delta, a range that its base has failed to give, and the error. Returns it or raises.
Recover = Callable[[Entry, BaseRange, UnweightError], Bytes]


Result = TypeVar("Result")


@dataclass
class _Read:
    """A read in progress, and the results of the deeper reads that it has put off."""

    recover: Recover | None
    link: tuple[Entry, BaseRange] | None = None  # What is read, if it was itself put off.
    nested: int = 0
    results: dict[tuple[Entry, BaseRange], Bytes | UnweightError] = field(default_factory=dict)


class _TooDeep(Exception):
    """Unwinds the stack, so that the read in its argument can be done first."""


class Links:
    """The open bases of a catalog's deltas. `base_of` gives a delta's base, or raises."""

    def __init__(self, base_of: Callable[[Entry], Entry], lock: "threading.RLock") -> None:
        self.cache_bytes = 0  # For ranges that were read, when many deltas are read in turn.
        self._base_of, self._lock = base_of, lock
        self._opened: dict[tuple[Entry, frozenset[str]], Base] = {}
        self._cache: dict[tuple[Entry, BaseRange], Bytes] = {}
        self._cached_bytes = 0
        self._failures: dict[tuple[Entry, BaseRange], UnweightError] = {}
        self._thread = threading.local()

    def read(
        self,
        delta: Entry,
        needed: BaseRange,
        base: Entry | None = None,
        recover: Recover | None = None,
    ) -> Bytes:
        """Read what `delta` needs from its base, or from `base`. The bytes match the digest."""
        return self._run(lambda: self._read_link(delta, needed, base), recover)

    def gives(self, base: Entry, delta: Entry, ranges: Sequence[BaseRange]) -> bool | None:
        """Whether `base` has those ranges. None if none differs, but some cannot be read."""
        verdict: bool | None = True
        for needed in ranges:
            if (key := needed[:3]) not in base.sampled:
                base.sampled[key] = self._digests(base, delta, needed)
            if (digests := base.sampled[key]) is None:
                verdict = None
            elif needed.digest not in digests:
                return False
        return verdict

    def open(self, base: Entry, delta: Entry) -> Base:
        # Of a plain folder or a download, only the files that the delta names need be there.
        is_whole = base.is_bundle and not base.location.hub
        key = base, frozenset() if is_whole else delta.base_files
        if (opened := self._opened.get(key)) is None:
            with self._lock:
                if (opened := self._opened.get(key)) is None:
                    opened = self._opened[key] = Base(self._open_model(*key))
        return opened

    def plain_bases(self, entries: Collection[Entry]) -> list[Base]:
        """The plain models among `entries`, as they were opened."""
        opened = list(self._opened.items())
        return [base for (entry, _), base in opened if entry in entries and not entry.is_bundle]

    def close(self) -> None:
        """Let go of every file, and of the oldest bundles' manifests. Reading opens them again."""
        with self._lock:
            for base in self._opened.values():
                base.close()
            self._trim()

    def _trim(self) -> None:
        for key in [key for key in self._opened if key[0].is_bundle][:-_MAX_IDLE_BASES]:
            del self._opened[key]

    def _digests(self, base: Entry, delta: Entry, needed: BaseRange) -> frozenset[str] | None:
        try:
            return self._run(lambda: self.open(base, delta).digests_at(needed), None)
        except InputChanged:
            raise
        except UnweightError:
            return None
        finally:
            with self._lock:
                self._trim()

    def _open_model(self, entry: Entry, wanted: frozenset[str]) -> Model:
        location, files = entry.location, set[str]()
        if entry.fault:
            raise entry.fault
        if not entry.is_bundle:
            return _open_plain(location, wanted)
        if location.hub:
            with_blobs = {file.path for file in Bundle(location.storage).files if file.blobs}
            fetch_files(location, files := set(wanted) if wanted <= with_blobs else with_blobs)
        # The delta above spreads its chunks over the threads.
        bundle = Bundle(location.storage, _Link(self, entry), threads=1, files=files)
        if bundle.manifest.prefix != entry.prefix:
            raise changed_error(entry, "was replaced")
        return BundledModel.of(bundle, location)

    def _run(self, work: Callable[[], Result], recover: Recover | None) -> Result:
        """Do `work`, which reads links. Those that lie too deep for the stack are read first."""
        outer, reads = getattr(self._thread, "read", None), [_Read(recover)]
        try:
            while True:
                self._thread.read = read = reads[-1]
                try:
                    if read.link is None:
                        return work()
                    result: Bytes | UnweightError = self._read_link(*read.link)
                except _TooDeep as deeper:
                    reads.append(_Read(recover, deeper.args[0]))
                    continue
                except UnweightError as error:
                    if read.link is None:
                        raise
                    result = error.without_frames()
                reads.pop()
                reads[-1].results[read.link] = result
        finally:
            self._thread.read = outer

    def _read_link(self, delta: Entry, needed: BaseRange, base: Entry | None = None) -> Bytes:
        read: _Read = self._thread.read
        key = delta, needed
        if base is None and (known := read.results.get(key, self._cache.get(key))) is not None:
            if isinstance(known, UnweightError):
                raise known
            return known
        if read.recover and key in self._failures:
            raise self._failures[key].without_frames()
        if read.nested == _MAX_NESTED_LINKS:
            raise _TooDeep(key)
        read.nested += 1
        try:
            data = self._read_base(delta, needed, base or self._base_of(delta))
        except UnweightError as error:
            if not read.recover or isinstance(error, InputChanged):
                raise
            try:
                return read.recover(delta, needed, error)
            except (BaseError, CorruptBundle) as final:
                self._failures[key] = final  # Or each delta above would search again.
                raise
        finally:
            read.nested -= 1
        if self.cache_bytes and base is None:
            self._keep(key, data)
        return data

    def _read_base(self, delta: Entry, needed: BaseRange, base: Entry) -> Bytes:
        try:
            opened = self.open(base, delta)
        except InputChanged:
            raise
        except UnweightError as error:
            base.check_unchanged()
            cause = f"cannot read its base: {error.fault}"
            code = error.code if base.is_bundle or base.location.remote else BaseError.code
            raise BaseError(cause, path=delta, hint=error.hint, code=code) from None
        try:
            return opened.read(needed)
        except WrongBase as error:
            raise (error if error.delta else error.of(delta)) from None

    def _keep(self, key: tuple[Entry, BaseRange], data: Bytes) -> None:
        with self._lock:
            self._cached_bytes += data.size * (self._cache.setdefault(key, data) is data)
            while self._cached_bytes > self.cache_bytes:
                self._cached_bytes -= self._cache.pop(next(iter(self._cache))).size


class _Link(NamedTuple):
    """The `BaseReader` of a bundle that is itself being read as a base."""

    links: Links
    delta: Entry

    def read(self, needed: BaseRange) -> Bytes:
        if getattr(self.links._thread, "read", None):
            return self.links._read_link(self.delta, needed)
        return self.links.read(self.delta, needed)

    def close(self) -> None:
        """Do nothing, as `Links` closes each base."""


def _open_plain(location: Location, wanted: Collection[str]) -> Model:
    """A plain model, or only the `wanted` files of one that is not whole."""
    if location.remote:
        return open_remote_model(location, wanted)
    try:
        return open_model(location)
    except UnweightError:
        if wanted and not system.name_faults(wanted):
            with suppress(UnweightError):
                return open_files(location, wanted)
        raise
