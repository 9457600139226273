"""Finds the base of each link of a chain by its content. Paths and names only say where to look.

A candidate is taken if it has the recorded SHA-256 digests, or else gives a sample of the spans
that the link needs. Every read is still checked, and one that fails starts a new search, in which
that span is part of the sample.
"""

import enum
import logging
import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from unweight.bundle.link import BaseError, Candidate, Link, Span, WrongBase, forget_frames
from unweight.bundle.shelf import Entry, Shelf, has_digests
from unweight.checkpoint import hub, repo_files
from unweight.checkpoint.folder import NoWeights
from unweight.codec.layout import Bytes
from unweight.errors import CorruptBundle, UnweightError
from unweight.files.names import is_bundle

logger = logging.getLogger(__name__)

MAX_CHAIN_DELTAS = 32

# Opens the model or bundle at a location. Only the named files need be readable.
OpenCandidate = Callable[[hub.Location, Collection[str]], Candidate]


class ChainTooLong(BaseError):
    def __init__(self, top: Path) -> None:
        super().__init__(
            f"{top}: is a chain of more than {MAX_CHAIN_DELTAS} deltas, the limit; "
            "use a base that is nearer to the start"
        )


class Rank(enum.IntEnum):
    """Where a candidate lies. They are tried in this order."""

    GIVEN = enum.auto()
    RELATIVE = enum.auto()
    BESIDE = enum.auto()
    FAR = enum.auto()  # At the recorded absolute path, or on the Hub.


class Rules(NamedTuple):
    """What the user has said of a search."""

    given: str | os.PathLike[str] | None = None  # A model, a bundle, or a folder of bundles.
    given_may_be_unused: bool = False
    is_strict: bool = False  # Whether it is an error that a nearer candidate is damaged.
    store: Shelf | None = None  # If there is one, nothing else is looked at.


class _Place(NamedTuple):
    rank: Rank
    key: object
    locate: Callable[[], hub.Location]
    is_guess: bool = False  # Neither the user nor the record points to it.


class _Miss(NamedTuple):
    """A candidate that did not serve."""

    place: _Place
    candidate: Candidate | None
    error: UnweightError
    is_damaged: bool = False


class Search:
    """The search for the chain below `top`. It runs when it is first needed, on any thread."""

    def __init__(
        self, top: Link, open_candidate: OpenCandidate, rules: Rules, hub_options: dict[str, Any]
    ) -> None:
        self.top, self._open_candidate = top, open_candidate
        self._rules, self._hub_options = rules, hub_options
        self._lock = threading.Lock()
        self._has_run = False
        self._refusal: UnweightError | None = None
        self._warned: set[str] = set()
        self._shelves: dict[Path, Shelf] = {}
        self._opened: dict[object, Candidate | UnweightError] = {}
        self._links = [top]
        # The state of one pass.
        self._may_download = True
        self._served: dict[Link, Rank] = {}
        self._misses: dict[Link, list[_Miss]] = {}
        self._given_up: set[tuple[Link, bool]] = set()  # Until some other link is served.
        self._verdicts: dict[tuple[Link, Candidate], UnweightError | None] = {}
        self._above: list[Link] = []
        self._ready: set[Path] = set()  # Deltas whose own chains have been found.
        self._surveyed: dict[Entry, None] | None = None

    def read(self, span: Span) -> Bytes:
        if self._has_run and not self._refusal:
            with suppress(UnweightError):
                return self.top.read(span)
        with self._lock:
            if not self._has_run:
                self._run()
                self._has_run = True
            for link in self._links:
                link.failed.clear()
            while not self._refusal:
                failures = self._count_failures()
                try:
                    return self.top.read(span)
                except UnweightError:
                    if self._count_failures() == failures:
                        raise
                self._run()
            raise self._refusal

    def run(self) -> None:
        """Find the whole chain now, or raise."""
        for span in self.top.sample:
            self.read(span)

    def chain(self) -> list[Link]:
        """The links as far as they were found. If none was read yet, nothing is downloaded."""
        with self._lock:
            if self.top.spans and not self._has_run:
                with suppress(ChainTooLong):
                    self._run(may_download=False)
            return list(self.top.chain())

    def is_served(self, link: Link) -> bool:
        """Whether its target has passed, and is not merely the nearest that there is."""
        return link in self._served

    def given_paths(self) -> list[Path]:
        return [] if self._rules.given is None else [Path(self._rules.given)]

    def close(self) -> None:
        for candidate in list(self._opened.values()):
            if isinstance(candidate, Candidate):
                candidate.base.close()

    def _count_failures(self) -> int:
        return sum(len(link.failed) for link in self._links)

    def _run(self, may_download: bool = True) -> None:
        self._may_download, failures = may_download, None
        # A candidate can fail only because a link below it was given the wrong base.
        while failures != (failures := self._count_failures()):
            self._served, self._misses, self._verdicts, self._above = {}, {}, {}, []
            self._given_up, self._ready = set(), set()
            self._serve(self.top)
        if may_download and self.top in self._served:
            self._refusal = self._judge()

    def _serve(self, link: Link) -> None:
        """Give `link` the first candidate that passes, or else the one that best explains it."""
        attempt = link, self._surveyed is None
        if link in self._served or attempt in self._given_up:
            return
        if self._rules.store:
            link.cure = "put the base back in the store as it was"
        misses = self._misses[link] = []
        self._above.append(link)
        try:
            for place in self._places(link):
                if isinstance(outcome := self._try(link, place), Candidate):
                    link.target, self._served[link] = outcome, place.rank
                    self._given_up.clear()
                    return
                misses.append(outcome)
        finally:
            self._above.pop()
        self._given_up.add(attempt)
        if link.target is None:  # Reading it will name the fault, and salvage what it can.
            telling = [miss for miss in misses if miss.is_damaged or not miss.place.is_guess]
            if miss := min(telling, key=_is_merely_different, default=None):
                link.fault = miss.error
                if miss.candidate and not self._needs_one_above(miss.candidate, link):
                    link.target = miss.candidate

    def _try(self, link: Link, place: _Place) -> Candidate | _Miss:
        candidate = self._open(link, place)
        if isinstance(candidate, UnweightError):
            error = BaseError(f"{link.folder}: cannot read its base: {candidate}")
            if place.is_guess:
                return _Miss(place, None, error, isinstance(candidate, CorruptBundle))
            return _Miss(place, None, error, not isinstance(candidate, NoWeights))
        if all(candidate.path != above.path for above in self._above) and candidate.link:
            if len(self._above) < MAX_CHAIN_DELTAS:
                self._serve(candidate.link)
            if len(self._above) + len(_below(candidate)) > MAX_CHAIN_DELTAS:
                if self._surveyed is None:
                    raise ChainTooLong(self.top.folder)
                return _Miss(place, None, ChainTooLong(self.top.folder))
        if self._needs_one_above(candidate, link):
            cycle = f"{candidate.base.name}: would be its own base; choose another base"
            return _Miss(place, None, WrongBase(cycle))
        if fault := self._check(link, candidate):
            return _Miss(place, candidate, fault, isinstance(fault, CorruptBundle))
        return candidate

    def _needs_one_above(self, candidate: Candidate, link: Link) -> bool:
        """Whether it is one of the deltas whose base is being sought, or descends from one."""
        below = [step.path for step in _below(candidate)]
        return any(above.path in below for above in (link, *self._above))

    def _check(self, link: Link, candidate: Candidate) -> UnweightError | None:
        if (link, candidate) in self._verdicts:
            return self._verdicts[link, candidate]
        is_whole = candidate.link is None or candidate.link in self._served
        spans = list(link.failed)
        if not (is_whole and has_digests(candidate.base.model.sha256, link.record)):
            spans += link.sample
        fault: UnweightError | None
        try:
            fault = link.differs_from(candidate.base, spans)
        except UnweightError as error:
            fault = forget_frames(error)
        if fault or self._surveyed is not None:  # There can be more of these than descriptors.
            for below in filter(None, [candidate, *(step.target for step in _below(candidate))]):
                below.base.close()
        if is_whole:
            self._verdicts[link, candidate] = fault
        return fault

    def _open(self, link: Link, place: _Place) -> Candidate | UnweightError:
        key = place.key, link.files
        if key not in self._opened:
            try:
                self._opened[key] = opened = self._open_candidate(place.locate(), link.files)
                self._links += [opened.link] if opened.link else []
                opened.base.close()
            except UnweightError as error:
                self._opened[key] = forget_frames(error)
        return self._opened[key]

    def _places(self, link: Link) -> Iterator[_Place]:
        if store := self._rules.store:
            yield from self._on_shelf(link, store, Rank.BESIDE)
            return
        yield from self._given_places(link)
        relative, absolute = link.relative_path, link.absolute_path
        if relative and os.path.exists(relative):
            yield _at(Rank.RELATIVE, relative)
        if not hub.is_in_cache(link.path):  # There, the others are commits, fetched in part.
            yield from self._on_shelf(link, self._shelf(link.path.parent), Rank.BESIDE)
        if link.record.hub:
            yield self._commit(link, link.record.hub, Rank.FAR)
        elif absolute and absolute != relative and os.path.exists(absolute):
            yield _at(Rank.FAR, absolute)

    def _given_places(self, link: Link) -> Iterator[_Place]:
        if self._rules.given is None:
            return
        text, recorded = os.fspath(self._rules.given), link.record.hub
        if recorded and hub.is_hub_id(text) and text == recorded["repo"]:
            yield self._commit(link, recorded, Rank.GIVEN)
            return
        holds_bundles = False
        if os.path.isdir(text) and not is_bundle(Path(text)):
            shelf = self._shelf(Path(text))
            holds_bundles = bool(shelf.entries)
            yield from self._on_shelf(link, shelf, Rank.GIVEN)
        key, options = self._hub_settings(self._may_download)
        select = partial(repo_files.to_use_as_base, wanted=link.files)
        locate = partial(hub.locate, text, select=select, **options)
        yield _Place(Rank.GIVEN, (text, key), locate, is_guess=holds_bundles)

    def _commit(self, link: Link, commit: dict[str, str], rank: Rank) -> _Place:
        # A guess is not worth a download.
        key, options = self._hub_settings(self._may_download and self._surveyed is None)
        select = partial(repo_files.to_use_as_base, wanted=link.files)
        locate = partial(hub.locate_commit, commit, select, **options)
        return _Place(rank, (*commit.values(), key), locate)

    def _hub_settings(self, may_download: bool) -> tuple[bool, dict[str, Any]]:
        offline = {"local_files_only": True, "force_download": False}
        return may_download, self._hub_options | ({} if may_download else offline)

    def _shelf(self, folder: Path) -> Shelf:
        shelf = Shelf(folder)
        return self._shelves.setdefault(shelf.folder, shelf)

    def _on_shelf(self, link: Link, shelf: Shelf, rank: Rank) -> Iterator[_Place]:
        """Those that the record points to, then those with no base, and then the other deltas."""
        record, relative = link.record, link.relative_path

        def clues(entry: Entry) -> tuple[bool, ...]:
            is_it = has_digests(entry.sha256, record)
            is_not_its_twin = is_it and not (entry.base and has_digests(entry.sha256, entry.base))
            return is_it, is_not_its_twin, entry.path == relative, entry.is_named_by(record)

        entries = [entry for entry in shelf.entries.values() if entry.may_serve(link)]
        entries.sort(key=clues, reverse=True)
        yield from (_on(rank, entry) for entry in entries if any(clues(entry)))
        others = [entry for entry in entries if not any(clues(entry))]
        yield from (_on(rank, entry, True) for entry in others if not entry.base)
        deltas = [entry for entry in others if entry.base]
        if self._surveyed is None:
            ready = self._survey(link, deltas)
        else:
            self._surveyed.update(dict.fromkeys(deltas))
            ready = (entry for entry in deltas if entry.path in self._ready)
        yield from (_on(rank, entry, True) for entry in ready)

    def _survey(self, link: Link, deltas: list[Entry]) -> Iterator[Entry]:
        """Each of `deltas`, as soon as its own chain is found, or it is seen to be damaged.

        Chains are built from the bottom up, each on deltas that are ready. From the top down, the
        search would try them in every order.
        """
        surveyed, waiting, progress = dict.fromkeys(deltas), set(deltas), None
        while progress != (progress := (len(surveyed), len(self._ready))):
            for entry in list(surveyed):
                is_busy = any(entry.path == above.path for above in self._above)
                if entry.path not in self._ready and not is_busy:
                    self._prepare(self._open(link, _on(Rank.BESIDE, entry)), entry, surveyed)
                if entry in waiting and entry.path in self._ready:
                    waiting.remove(entry)
                    yield entry

    def _prepare(
        self, opened: Candidate | UnweightError, entry: Entry, surveyed: dict[Entry, None]
    ) -> None:
        if isinstance(opened, Candidate) and opened.link:
            self._surveyed = surveyed
            try:
                self._serve(opened.link)
            finally:
                self._surveyed = None
            if opened.link not in self._served:
                return
        self._ready.add(entry.path)
        self._given_up.clear()

    def _judge(self) -> UnweightError | None:
        """Why the chain that was found is refused, if it is."""
        chain = [link for link in self.top.chain() if link in self._served]
        rules = self._rules
        is_used = any(self._served[link] == Rank.GIVEN for link in chain)
        if rules.given is not None and not is_used and not rules.given_may_be_unused:
            given = (miss for miss in self._misses[self.top] if miss.place.rank == Rank.GIVEN)
            return next((miss.error for miss in given if not miss.place.is_guess), None) or (
                BaseError(f"{os.fspath(rules.given)}: holds no base of {self.top.folder}")
            )
        for link in chain:
            for miss in self._misses[link]:
                if link.target and self._is_damaged_base(link, link.target, miss):
                    cause = str(miss.error).rsplit("; ", 1)[0]
                    if rules.is_strict:
                        return BaseError(
                            f"{cause}; replace it with {link.target.path}, which can serve"
                        )
                    if cause not in self._warned:
                        self._warned.add(cause)
                        logger.warning(f"{cause}; reading {link.target.path} in its place")
        return None

    def _is_damaged_base(self, link: Link, target: Candidate, miss: _Miss) -> bool:
        """Whether a candidate that is nearer than `target` may be the base, damaged."""
        rank, place = self._served[link], miss.place
        if place.rank >= rank or (place.is_guess and link.record.hub):
            return False
        if miss.is_damaged or place.rank != Rank.RELATIVE or rank != Rank.FAR:
            return miss.is_damaged
        # A plain folder has no checksums. A damaged copy has lost its weights, or is much alike.
        if miss.candidate is None:
            return not isinstance(miss.error, WrongBase)
        is_plain = not is_bundle(miss.candidate.path)
        return is_plain and link.resembles(miss.candidate.base, target.base)


def _below(candidate: Candidate) -> list[Link]:
    return list(candidate.link.chain()) if candidate.link else []


def _at(rank: Rank, path: Path) -> _Place:
    return _Place(rank, path, partial(hub.Location, path, path.name))


def _on(rank: Rank, entry: Entry, is_guess: bool = False) -> _Place:
    return _Place(rank, entry.path, entry.locate, is_guess)


def _is_merely_different(miss: _Miss) -> tuple[bool, bool]:
    is_different = isinstance(miss.error, WrongBase)
    return is_different and miss.candidate is None, is_different
