"""Opens a bundle with the chain of bases below it, and reads past a base that has failed."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from unweight.bundle.chunks import BaseRange
from unweight.bundle.model import BundledModel
from unweight.bundle.reader import Bundle, fetch_files
from unweight.checkpoint.folder import NoWeights, open_model
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model
from unweight.checkpoint.remote import open_remote_model
from unweight.codec.layout import Bytes
from unweight.delta.base import Base, BaseError, MissingTensor, WrongBase
from unweight.delta.catalog import Catalog
from unweight.delta.entries import Entry
from unweight.errors import UnweightError, changed_error
from unweight.files.progress import Progress
from unweight.files.urls import without_secrets

logger = logging.getLogger(__name__)

# What a reader does when a base is damaged and another can stand in for it: use that and say so,
# use it in silence, fail and name it, or fail without looking for one.
OnDamage = Literal["warn", "ignore", "fail", "stop"]

_SECTOR_BYTES = 512


class Chain:
    """The `BaseReader` of a delta: the bases that a catalog finds for it at the first read."""

    def __init__(
        self, catalog: Catalog, delta: Entry, on_damage: OnDamage, must_use_given: bool = False
    ) -> None:
        self.catalog, self.delta = catalog, delta
        self._on_damage, self._must_use_given = on_damage, must_use_given
        self._is_checked = False
        self._stand_ins: dict[Entry, dict[Entry, None]] = {}  # By the delta that each has served.
        self._warned: set[str] = set()

    def read(self, needed: BaseRange) -> Bytes:
        if not self._is_checked:
            with self.catalog.lock:
                if not self._is_checked:
                    self._check()
                    self._is_checked = True
        recover = None if self._on_damage == "stop" else self._recover
        return self.catalog.links.read(self.delta, needed, recover=recover)

    def close(self) -> None:
        self.catalog.links.close()

    def links(self) -> list[tuple[Entry, Entry | None]]:
        """Each delta that it is read through, with its base, from the top down.

        A delta comes again for each stand-in that was read. This downloads nothing.
        """
        self.catalog.resolve(self.delta)
        links: list[tuple[Entry, Entry | None]] = []
        deltas = [self.delta]
        seen = set(deltas)
        for delta in deltas:  # It grows.
            others = list(self._stand_ins.get(delta, ()))
            twins = [other for other in others if other.has_digests_for(delta)]
            for base in (twins[0],) if twins else (*others, self.catalog.base_or_likely(delta)):
                if base or not others:
                    links.append((delta, base))
                if base and base.record and base not in seen:
                    seen.add(base)
                    deltas.append(base)
        return links

    def bases(self) -> list[Entry]:
        return list(dict.fromkeys(base for _, base in self.links() if base))

    def is_served(self, delta: Entry) -> bool:
        """Whether a delta of the chain has a base that matches, and not merely a likely one."""
        return self.catalog.is_complete(delta) or delta in self._stand_ins

    def _check(self) -> None:
        """Find the chain. Raise if the given base is no part of it, or a damaged one was passed."""
        if not self.catalog.resolve(self.delta, may_download=True):
            return  # Reading names the fault, and salvages what it can.
        if self._on_damage == "ignore" and not self._must_use_given:
            return
        links = [(delta, base) for delta, base in self.links() if base]
        if self._must_use_given and all(self._rank(*link) for link in links):
            raise self._unused_given()
        for delta, base in links:
            for nearer, error in self._damaged_before(delta, base):
                self._pass_over(delta, nearer, base, error)

    def _unused_given(self) -> UnweightError:
        named = None if self.catalog.given_bundles.entries else self.catalog.named_base(self.delta)
        if named and self.delta in (named, *self.catalog.bases_of(named)):
            return BaseError("would be its own base", path=named, hint="choose another base")
        return (named and self._failure(self.delta, named)) or BaseError(
            f"holds no base of {self.delta}", path=without_secrets(self.catalog.given)
        )

    def _failure(self, delta: Entry, base: Entry) -> UnweightError | None:
        try:
            for needed in delta.sample:
                self.catalog.links.read(delta, needed, base)
        except UnweightError as error:
            return error
        return None

    def _rank(self, delta: Entry, base: Entry) -> int:
        """Where a base lies, as docs/deltas.md orders the places, counting from 0."""
        catalog = self.catalog
        if base in catalog.given_bundles.entries or base is catalog.named_base(delta):
            return 0
        if base.place == delta.recorded_place:
            return 1
        return 2 if base in catalog.neighbours(delta).entries else 3

    def _damaged_before(self, delta: Entry, base: Entry) -> Iterator[tuple[Entry, UnweightError]]:
        """The candidates nearer than `base` that may be the true base, damaged."""
        catalog, rank = self.catalog, self._rank(delta, base)
        recorded = catalog.at(delta.recorded_place) if rank > 1 else None
        nearer = [recorded] if recorded else []
        if rank == 3 and not base.location.hub:
            nearer += catalog.neighbours(delta).damaged
        for entry in nearer:
            # A sound manifest that lacks the digests shows that a bundle is another model.
            is_other = entry.is_bundle and base.has_digests_for(delta)
            if entry.fault or (catalog.is_complete(entry) and not is_other):
                is_damaged = catalog.serves(entry, delta) is None
                if not entry.is_bundle:
                    is_damaged = self._is_damaged_copy(delta, entry, base if rank == 3 else None)
                if is_damaged and (error := self._failure(delta, entry)):
                    yield entry, error

    def _is_damaged_copy(self, delta: Entry, copy: Entry, original: Entry | None) -> bool:
        """Whether a plain model, which has no checksums, is broken or much like the `original`."""
        links = self.catalog.links
        try:
            opened = links.open(copy, delta)
        except UnweightError as error:
            return bool(original) or not isinstance(error, NoWeights)
        for needed in delta.sample if original else ():
            with suppress(MissingTensor):
                differs = opened.read_unchecked(*needed[:3]) != links.read(delta, needed, original)
                sectors = np.logical_or.reduceat(differs, range(0, needed.size, _SECTOR_BYTES))
                if 2 * np.count_nonzero(sectors) <= sectors.size:  # Training changes nearly all.
                    return True
        return False

    def _pass_over(self, delta: Entry, damaged: Entry, used: Entry, error: UnweightError) -> None:
        delta.check_unchanged()  # A removal may have overlapped this read.
        if self._on_damage in ("fail", "stop"):
            hint = f"replace it with {used.place}, which can serve"
            raise _Refusal(error.cause, path=error.path, hint=hint, code="damaged")
        if self._on_damage == "warn" and str(damaged) not in self._warned:
            self._warned.add(str(damaged))
            logger.warning(f"{error.fault}; reading {used.place} in its place")

    def _recover(self, delta: Entry, needed: BaseRange, error: UnweightError) -> Bytes:
        """Read a range that a delta's base has failed to give from any other that has it."""
        if isinstance(error, _Refusal):
            raise error
        catalog = self.catalog
        base = catalog.base_or_likely(delta)
        is_different = isinstance(error, WrongBase) and error.delta is delta
        for known in list(self._stand_ins.get(delta, ())):
            with suppress(UnweightError):
                return catalog.links.read(delta, needed, known)
        with catalog.lock:
            for entry in filter(None, (delta, base)):  # A removal may have overlapped this read.
                entry.check_unchanged()
            if base and not is_different:
                catalog.mark_unreadable(base)
            other = catalog.stand_in(delta, needed)
            if other is None:
                if (
                    isinstance(error, WrongBase)
                    and is_different
                    and base
                    and self._rank(delta, base) == 2
                ):
                    missing = catalog.missing_base(delta)
                    cause = f"{missing.cause}, and {base} does not serve: {error.difference}"
                    raise BaseError(cause, path=delta, hint=missing.hint)
                raise error
            rank = self._rank(delta, other)
            if base and self._rank(delta, base) < rank:
                is_copy = not base.is_bundle and rank == 3
                if not is_different or (is_copy and self._is_damaged_copy(delta, base, other)):
                    self._pass_over(delta, base, other, error)
            self._stand_ins.setdefault(delta, {})[other] = None
        return catalog.links.read(delta, needed, other)


class _Refusal(BaseError):
    """Damage that is an error although another base could serve."""


def open_bundle(
    location: Location,
    base: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    *,
    files: Collection[str] = (),
    salvage: bool = False,
    on_damage: OnDamage = "warn",
    must_use_base: bool = True,
    hub_options: dict[str, Any] | None = None,
) -> Bundle:
    """Open a bundle for reading. If it is a delta, its base is sought in `base` first."""
    bundle = Bundle(location.storage, threads=threads, files=files, salvage=salvage)
    if not salvage:
        bundle.open_containers()
    must_use_base &= base is not None
    if bundle.manifest.base:
        catalog, entry = Catalog(base, hub_options), Entry(location, location.storage.folder("."))
        entry.summarize(bundle.manifest, bundle.used_blobs)
        bundle.base = Chain(catalog, catalog.add(entry), on_damage, must_use_base)
    elif must_use_base:
        logger.warning(f"{bundle.storage}: needs no base, so {without_secrets(base)} is not used")
    return bundle


def open_entry(
    catalog: Catalog, entry: Entry, on_damage: OnDamage, threads: int | None = None
) -> Bundle:
    """Open a bundle of a catalog for reading."""
    if entry.fault:
        raise entry.fault
    try:
        bundle = Bundle(entry.location.storage, threads=threads)
    except UnweightError:
        entry.check_unchanged()
        raise
    if bundle.manifest.prefix != entry.prefix:
        raise changed_error(entry, "was replaced")
    bundle.base = Chain(catalog, entry, on_damage) if entry.record else None
    return bundle


def open_base(location: Location) -> Base:
    """Open a model or a bundle as the base of a new delta, with all of the chain below it."""
    if not location.is_bundle:
        return Base(open_remote_model(location) if location.remote else open_model(location))
    files = (
        {file.path for file in Bundle(location.storage).files if file.blobs} if location.hub else ()
    )
    fetch_files(location, files)
    return as_base(open_bundle(location, threads=1, files=files, on_damage="fail"), location)


def as_base(bundle: Bundle, location: Location) -> Base:
    """An open bundle as the base of a new delta. Raises if its chain fails a sample."""
    if chain := chain_of(bundle):
        for needed in chain.delta.sample:
            chain.read(needed)
    return Base(BundledModel.of(bundle, location))


def check_local_bases(bundle: Bundle, progress: Progress) -> None:
    """Check a delta's base before any work, unless it would then be fetched twice."""
    if (chain := chain_of(bundle)) and not any(base.place.is_remote for base in chain.bases()):
        bundle.check_base(progress)


def chain_of(opened: Bundle | Base | Model) -> Chain | None:
    """The chain that a bundle is read through. None for a plain model, or a bundle with no base."""
    model = opened.model if isinstance(opened, Base) else opened
    bundle = model.bundle if isinstance(model, BundledModel) else model
    return bundle.base if isinstance(bundle, Bundle) and isinstance(bundle.base, Chain) else None
