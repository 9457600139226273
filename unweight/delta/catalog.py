"""The one answer to which model or bundle is the base of which delta.

The recorded base is the base whenever it matches, by its digests or else by a sample. Only when it
does not is there a search among the delta's neighbours. A delta is given only a base whose own
chain is complete, so no chain is a cycle. The search takes all the deltas of a folder together,
in rounds, so its answer does not depend on which of them was asked about.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from unweight.bundle.chunks import BaseRange
from unweight.checkpoint import hub, repo_files
from unweight.checkpoint.hub import Location
from unweight.delta.base import BaseError
from unweight.delta.entries import Entry
from unweight.delta.links import Links
from unweight.errors import UnweightError, changed_error
from unweight.files.local import Folder
from unweight.files.names import STAGING_SUFFIX
from unweight.files.storage import Storage
from unweight.files.urls import without_secrets

_OFFLINE = {"local_files_only": True, "force_download": False}


class Neighbours:
    """The bundles in one folder, and for each digest the ones that hold such a file."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = dict.fromkeys(entries)
        self.damaged = [entry for entry in self.entries if entry.fault and entry.is_bundle]
        self._by_digest: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            for digest in entry.digests:
                self._by_digest[digest].append(entry)

    def holders(self, delta: Entry) -> list[Entry]:
        """The bundles that hold the very files that `delta` was made against."""
        fewest = min((self._by_digest.get(d, []) for d in delta.base_digests), key=len, default=[])
        return [entry for entry in fewest if entry.has_digests_for(delta) and not entry.fault]


class Catalog:
    """Finds the bases of deltas, and remembers them. Any thread may ask.

    `given` is where to look first: a model, a bundle, a Hub id or a folder of bundles. With
    `store`, nothing but those entries is looked at.
    """

    def __init__(
        self,
        given: str | os.PathLike[str] | None = None,
        hub_options: dict[str, Any] | None = None,
        store: Iterable[Entry] | None = None,
    ) -> None:
        self.given = None if given is None else os.fspath(given)
        self.is_store = store is not None
        self.lock = threading.RLock()
        self.links = Links(self.base_to_read, self.lock)
        self._hub_options = hub_options or {}
        self._entries: dict[Storage, Entry | None] = {e.place: e for e in store or ()}
        self._folders: dict[Storage | Entry | None, Neighbours] = {}
        self._downloads: dict[Hashable, Entry] = {}
        self._may_download = False
        self._bases: dict[Entry, Entry] = {}  # Of the deltas whose chains are complete.
        self._depths: dict[Entry, int] = {}
        self._dependents: defaultdict[Entry, dict[Entry, None]] = defaultdict(dict)
        self._pending: dict[Entry, None] = {}  # The other deltas that have been met.
        self._waiting: defaultdict[Entry, list[Entry]] = defaultdict(list)  # By recorded base.
        self._is_searched = True  # Whether another search could find nothing new.
        self._likely: dict[Entry, Entry | None] = {}  # What a pending delta's base seems to be.
        self._far: dict[Entry, Entry] = {}  # What was last seen at each one's far place.
        self._cycles: set[Entry] = set()
        self._unreadable: set[Entry] = set()

    # Entries.

    def add(self, entry: Entry) -> Entry:
        """Let `entry` stand for its place, unless another does. Returns the one that does."""
        return self._entries.setdefault(entry.place, entry) or entry

    def at(self, place: Storage | None) -> Entry | None:
        """The model or bundle at a place whose links are resolved, if there is one."""
        if place is not None and place not in self._entries and not self.is_store:
            location = Location.at(place)
            try:
                self._entries[place] = Entry.read(location, place) if place.exists() else None
            except UnweightError as error:  # A URL is out of reach, and another base may serve.
                self._entries[place] = Entry(location, place, False, error.without_frames())
        return self._entries.get(place) if place else None

    def bundles_in(self, folder: Storage) -> Neighbours:
        if folder not in self._folders:
            names = [name for name in folder.names() if not name.startswith(".")]
            found = (self.at(folder.folder(name)) for name in names)
            self._folders[folder] = Neighbours(e for e in found if e and e.is_bundle)
        return self._folders[folder]

    def neighbours(self, delta: Entry) -> Neighbours:
        key = None if self.is_store else delta
        if key not in self._folders:
            if self.is_store:
                found = Neighbours(filter(None, self._entries.values()))
            elif hub.is_in_cache(delta.location.path):  # The others are commits, fetched in part.
                found = Neighbours([])
            else:
                found = self.bundles_in(delta.place.folder(".."))
            self._folders[key] = found
        return self._folders[key]

    @cached_property
    def given_bundles(self) -> Neighbours:
        """The bundles in `given`, if that is a folder of them."""
        named = None if self.given is None or hub.is_hub_id(self.given) else self._local_given
        return self.bundles_in(named.place) if named and not named.is_bundle else Neighbours([])

    def named_base(self, delta: Entry) -> Entry | None:
        """What `given` is, taken as a single model or bundle."""
        if self.given is None or not hub.is_hub_id(self.given):
            return self._local_given
        recorded = delta.record and delta.record.hub
        return self._on_hub(
            recorded if recorded and recorded["repo"] == self.given else None, delta
        )

    def far_base(self, delta: Entry, may_download: bool = True) -> Entry | None:
        """What lies at a delta's Hub commit, at its absolute path, or in another home folder."""
        if self.is_store or not (delta.record and delta.record.hub):
            found = [entry for entry in map(self.at, delta.recorded_places[1:]) if entry]
            matching = (e for e in found if self.is_complete(e) and self.serves(e, delta))
            return next(matching, None) or next(iter(found), None)
        return self._on_hub(delta.record.hub, delta, may_download)

    @cached_property
    def _local_given(self) -> Entry | None:
        return None if self.given is None else self.add(_locate(self.given, hub.locate))

    def _on_hub(
        self, commit: dict[str, str] | None, delta: Entry, may_download: bool = True
    ) -> Entry:
        is_online = may_download and self._may_download
        key = *(commit or {}).values(), delta.base_files, is_online
        if key not in self._downloads:
            select = partial(repo_files.to_use_as_base, wanted=delta.base_files)
            options = {"select": select, **self._hub_options, **({} if is_online else _OFFLINE)}
            if commit:
                entry = _locate(commit["repo"], lambda _: hub.locate_commit(commit, **options))
            else:
                entry = _locate(str(self.given), partial(hub.locate, **options))
            self._downloads[key] = entry
        return self._downloads[key]

    # Answers.

    def resolve(self, delta: Entry, may_download: bool = False) -> bool:
        """Find the chain below `delta`, and return whether it is complete."""
        with self.lock:
            if self.is_complete(delta) or delta.fault:
                return not delta.fault
            self._may_download |= may_download
            if delta in self._likely and not may_download:
                return False
            if self.given is not None and delta not in self._pending:
                # A base that was given must be ready before any record is followed.
                named = filter(None, (*self.given_bundles.entries, self.named_base(delta)))
                self._search([entry for entry in named if entry.may_serve(delta)], may_download)
            self._search([delta], may_download)
            return self.is_complete(delta)

    def is_complete(self, entry: Entry) -> bool:
        """Whether it needs no base, or its whole chain has been found."""
        return entry in self._bases or not (entry.record or entry.fault)

    def base_of(self, delta: Entry) -> Entry | None:
        """A delta's base, or if its chain is broken, the entry that is its base once mended."""
        if self.resolve(delta):
            return self._bases.get(delta)
        base = self.base_or_likely(delta)
        is_other = base and self.is_complete(base) and base.is_bundle
        return None if base and is_other and self.serves(base, delta) is False else base

    def bases_of(self, delta: Entry) -> list[Entry]:
        """The chain below a delta, from its base down, as far as it goes."""
        chain = [delta]
        while base := self.base_of(chain[-1]):
            chain.append(base)
        return chain[1:]

    def depth(self, entry: Entry) -> int:
        return self._depths.get(entry, 0) if self.resolve(entry) else len(self.bases_of(entry))

    def dependents_of(self, base: Entry) -> list[Entry]:
        """The deltas whose base it is, among those that have been resolved."""
        return list(self._dependents.get(base, ()))

    def descendants_of(self, base: Entry) -> list[Entry]:
        found = [base]
        for entry in found:  # It grows.
            found += self.dependents_of(entry)
        return found[1:]

    def serves(self, base: Entry, delta: Entry) -> bool | None:
        """Whether `base` matches what `delta` needs. None if it cannot be read."""
        if not base.may_serve(delta):
            return None if base.fault else False
        # A download may have its manifest and no more.
        if base.has_digests_for(delta) and not base.location.hub:
            return True
        return self.links.gives(base, delta, delta.sample)

    def base_to_read(self, delta: Entry) -> Entry:
        """A delta's base, or else the likeliest, whose errors name the fault. Raises if none."""
        if base := self.base_or_likely(delta):
            return base
        raise self.missing_base(delta)

    def missing_base(self, delta: Entry) -> UnweightError:
        place = delta.recorded_place
        if (
            isinstance(place, Folder)
            and place.folder(f"../.{place.name}{STAGING_SUFFIX}/old").exists()
        ):
            return changed_error(place, "was moved aside")
        hint = "put the base back as it was, or give its place with --base"
        if self.is_store:
            hint = "put the base back in the store as it was"
        cause = f"needs its base, {delta.base_name}, which is missing"
        if delta in self._cycles:
            cause = "would be its own base by the recorded paths, and its true base is missing"
        for entry in self.neighbours(delta).damaged[:1]:
            cause += f", unless it is {entry}, which cannot be read"
        return BaseError(cause, path=delta, hint=hint)

    def replace(self, old: Entry, new: Entry) -> None:
        """Note that a store's entry was written again with the same files."""
        self.links.close()
        if base := self._bases.pop(old, None) or self._likely.pop(old, None):
            self._dependents[base].pop(old, None)
        self._pending.pop(old, None)
        self._entries[old.place] = new
        self._folders.clear()
        self._admit(new)
        for dependent in self._dependents.pop(old, ()):
            self._likely.pop(dependent, None)
            if dependent in self._bases:
                self._link(dependent, new)
        for entry in self.descendants_of(new):
            self._depths[entry] = self._depths.get(self._bases.get(entry, new), 0) + 1

    # The search.

    def _admit(self, delta: Entry | None) -> None:
        """Follow the records down from `delta`. Each link that does not match stays pending."""
        while delta and delta.record and not delta.fault:
            if delta in self._bases or delta in self._pending:
                return
            self._pending[delta], self._is_searched = None, False
            if base := None if delta in self.given_bundles.entries else self._find_given(delta):
                return self._link(delta, base)
            recorded = self.at(delta.recorded_place)  # Only now, as it may be a URL.
            is_ready = recorded and self.is_complete(recorded)
            if recorded and is_ready and self.serves(recorded, delta):
                return self._link(delta, recorded)
            if recorded and not is_ready:
                self._waiting[recorded].append(delta)
            delta = recorded

    def _link(self, delta: Entry, base: Entry) -> None:
        """Complete a delta's chain, and the chains of those whose records point to it."""
        pairs = [(delta, base)]
        while pairs:
            delta, base = pairs.pop()
            self._pending.pop(delta, None)
            if likely := self._likely.pop(delta, None):
                self._dependents[likely].pop(delta, None)
            self._bases[delta], self._depths[delta] = base, self._depths.get(base, 0) + 1
            self._dependents[base][delta] = None
            waiting = [above for above in self._waiting.pop(delta, ()) if above in self._pending]
            pairs += [(above, delta) for above in waiting if self.serves(delta, above)]

    def _search(self, wanted: list[Entry], may_download: bool) -> None:
        for delta in wanted:
            self._admit(delta)
        while any(delta in self._pending for delta in wanted):
            if not self._is_searched:
                self._search_nearby()
            elif self.is_store or not self._look_far(wanted, may_download):
                return

    def _search_nearby(self) -> None:
        """Complete all that can be completed from `given` and from neighbours, in rounds."""
        admitted: set[Neighbours] = set()
        while folders := {self.neighbours(delta) for delta in self._pending} - admitted:
            admitted |= folders
            for entry in [entry for folder in folders for entry in folder.entries]:
                self._admit(entry)
        while found := self._round():
            for delta in found:  # All at once, so that their order does not matter.
                del self._pending[delta]
            for delta, base in found.items():
                self._link(delta, base)
        self._is_searched = True

    def _round(self) -> dict[Entry, Entry]:
        """Bases for the pending deltas, by the best means that finds any."""
        if found := {d: base for d in self._pending if (base := self._find_given(d))}:
            return found
        # One whose record points to a pending delta waits for that, unless nothing else is left.
        free = [delta for delta in self._pending if not self._awaits_record(delta)]
        for deltas in (free, list(self._pending)):
            for by_digest in (True, False):
                alike: dict[Hashable, Entry | None] = {}  # Siblings need the same.
                for delta in deltas:
                    folder = self.neighbours(delta)
                    key = folder, delta.base_digests if by_digest else delta.sample
                    if key not in alike:
                        candidates = folder.holders(delta) if by_digest else folder.entries
                        alike[key] = self._best(candidates, delta)
                    if base := alike[key]:
                        found[delta] = base
                if found:
                    return found
        return {}

    def _awaits_record(self, delta: Entry) -> bool:
        recorded = self.at(delta.recorded_place)
        if recorded is None or recorded not in self._pending or not recorded.may_serve(delta):
            return False
        return recorded.has_digests_for(delta) or not delta.base_digests

    def _find_given(self, delta: Entry) -> Entry | None:
        if self.given is None:
            return None
        folder, named = self.given_bundles, self.named_base(delta)
        groups = folder.holders(delta), folder.entries, [named] if named else []
        return next(filter(None, (self._best(group, delta) for group in groups)), None)

    def _best(self, candidates: Iterable[Entry], delta: Entry) -> Entry | None:
        """The complete candidate with the shortest chain that matches."""
        serving = [e for e in candidates if self.is_complete(e) and self.serves(e, delta)]
        return min(serving, key=lambda e: (self._depths.get(e, 0), e.name), default=None)

    def _look_far(self, wanted: list[Entry], may_download: bool) -> bool:
        """Try recorded absolute paths and Hub commits. Returns whether that found anything new."""
        chain = list(self._likely_chain(wanted[0])) if len(wanted) == 1 else []
        # A neighbour's base is not worth a download, since it is only a guess that it helps.
        others = [
            d for d in self._pending if d not in chain and any(map(d.may_serve, chain or wanted))
        ]
        for delta in (*others, *reversed(chain)):
            if base := self.far_base(delta, may_download and delta in chain):
                self._far[delta] = base
                if base.record and not (base in self._bases or base in self._pending):
                    self._admit(base)
                    return True
                if self.is_complete(base) and self.serves(base, delta):
                    self._link(delta, base)
                    self._is_searched = False
                    return True
        return False

    # Broken chains.

    def base_or_likely(self, delta: Entry) -> Entry | None:
        """The base of a resolved delta, or if its chain is broken, what seems to be its base."""
        if base := self._bases.get(delta):
            return base
        with self.lock:
            if delta in self._pending and delta not in self._likely:
                self._guess_chain(delta)
            return self._likely.get(delta)

    def mark_unreadable(self, base: Entry) -> None:
        """Keep a base that has failed, and all that descends from it, from standing in."""
        if base not in self._unreadable:
            self._unreadable.update([base, *self.descendants_of(base)])

    def stand_in(self, delta: Entry, needed: BaseRange) -> Entry | None:
        """Another model or bundle that has a range which the base of `delta` has failed to give."""
        ranges = [needed, *delta.sample]
        for entry in self._other_places(delta):
            is_usable = entry and entry not in self._unreadable and entry.may_serve(delta)
            if (
                entry
                and is_usable
                and self.resolve(entry)
                and self.links.gives(entry, delta, ranges)
            ):
                return entry
        return None

    def _other_places(self, delta: Entry) -> Iterator[Entry | None]:
        yield from self.given_bundles.entries
        yield self.named_base(delta)
        yield self.at(delta.recorded_place)
        yield from self.neighbours(delta).holders(delta)
        yield from self.neighbours(delta).entries
        yield self.far_base(delta)

    def _guess_chain(self, top: Entry) -> None:
        guesses: dict[Entry, Entry | None] = {}
        delta: Entry | None = top
        while delta in self._pending and delta not in self._likely and delta not in guesses:
            assert delta
            guesses[delta] = self._guess(delta)
            delta = guesses[delta]
        while delta in guesses and delta not in self._cycles:
            assert delta
            self._cycles.add(delta)
            delta = guesses[delta]
        for entry, base in guesses.items():
            self._likely[entry] = base = None if entry in self._cycles else base
            if base:
                self._dependents[base][entry] = None

    def _likely_chain(self, top: Entry) -> Iterator[Entry]:
        seen: set[Entry] = set()
        delta: Entry | None = top
        while delta and delta in self._pending and delta not in seen:
            yield delta
            seen.add(delta)
            delta = self._match_on_paper(delta) or self._far.get(delta)

    def _match_on_paper(self, delta: Entry) -> Entry | None:
        """The pending delta that the manifests alone point to as a base."""
        if self._awaits_record(delta):
            return self.at(delta.recorded_place)
        for folder in (self.given_bundles, self.neighbours(delta)):
            holders = [entry for entry in folder.holders(delta) if entry is not delta]
            # One that needs those files itself cannot be where they came from.
            if len(holders) == 1 and delta.base_digests.isdisjoint(holders[0].base_digests):
                return holders[0]
        return None

    def _guess(self, delta: Entry) -> Entry | None:
        named = None if self.given_bundles.entries else self.named_base(delta)
        places = [named, self.at(delta.recorded_place), self._far.get(delta)]
        found = [entry for entry in (self._match_on_paper(delta), *places) if entry]
        # One that cannot be read explains more than one that is merely different.
        unsure = (e for e in found if not self.is_complete(e) or self.serves(e, delta) is None)
        return next(unsure, None) or next(iter(found), None)


def _locate(given: str, locate: Callable[[str], Location]) -> Entry:
    try:
        return Entry.read(locate(given))
    except UnweightError as error:
        location = Location(Path(shown := without_secrets(given)), shown)
        return Entry(location, Folder(location.path), False, error.without_frames())
