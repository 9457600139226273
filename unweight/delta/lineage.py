"""Which entry of a store is the base of which."""

from collections.abc import Collection
from contextlib import closing, suppress

from unweight.bundle.reader import Bundle, open_base
from unweight.bundle.search import Rules
from unweight.bundle.shelf import Entry, Shelf, has_digests
from unweight.errors import UnweightError


def open_entry(entry: Entry, shelf: Shelf, salvage: bool = False) -> Bundle:
    """Its chain is sought on `shelf`, and nowhere else."""
    return Bundle(entry.locate().path, base=Rules(store=shelf), salvage=salvage)


class Lineage:
    """The tree of a shelf's entries. It comes from their manifests wherever those can tell."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._parents: dict[str, str | None] = {}

    def forget(self, name: str) -> None:
        self._parents.pop(name, None)

    def parent(self, name: str) -> str | None:
        """Its base, or the entry that most likely was. None if it has none, or that is missing."""
        if name not in self._parents:
            entry = self._shelf.entries.get(name)
            self._parents[name] = self._find_parent(entry) if entry else None
        return self._parents[name]

    def ancestors(self, name: str) -> list[str]:
        """From its base down. Entries that were made by hand can form a cycle, which ends it."""
        found = [name]
        while (parent := self.parent(found[-1])) is not None and parent not in found:
            found.append(parent)
        return found[1:]

    def depth(self, name: str) -> int:
        return len(self.ancestors(name))

    def height(self, name: str) -> int:
        """The number of links from its furthest descendant to it."""
        chains = (self.ancestors(other) for other in self._shelf.entries)
        return max((chain.index(name) + 1 for chain in chains if name in chain), default=0)

    def fault(self, name: str) -> str | None:
        """Why the manifests alone show that it cannot be restored, if they do."""
        root = self._shelf.entries[[name, *self.ancestors(name)][-1]]
        if root.fault:
            return str(root.fault)
        return root.base and f"{root.path}: needs its base, {root.base.name}, which is missing"

    def may_need(self, name: str, others: Collection[str]) -> bool:
        """Whether one of `others` is its base, or could be standing in for a damaged one."""
        entry, entries = self._shelf.entries[name], self._shelf.entries
        if not entry.base:
            return False
        is_recorded = any(has_digests(entries[other].sha256, entry.base) for other in others)
        if is_recorded or self.parent(name) in others:
            return True
        with closing(open_entry(entry, self._shelf, salvage=True)) as bundle:
            assert bundle.link, "it has a base"
            for other in map(entries.__getitem__, others):
                if other.may_serve(bundle.link):
                    with (
                        suppress(UnweightError),
                        closing(open_base(other.locate(), self._shelf)) as base,
                    ):
                        if not bundle.link.differs_from(base, bundle.link.sample):
                            return True
        return False

    def _find_parent(self, entry: Entry) -> str | None:
        if not (record := entry.base) or entry.fault:
            return None
        recorded = self._shelf.entries.get((record.relative or "").removeprefix("../"))
        holders = [e for e in self._shelf.entries.values() if has_digests(e.sha256, record)]
        if holders == [recorded] and recorded and recorded is not entry:
            return recorded.name
        with closing(open_entry(entry, self._shelf, salvage=True)) as bundle:
            if (found := bundle.bases()) and bundle.is_served:
                return found[0].path.name
        # It cannot be read now, but may be again once a damaged entry is mended.
        if recorded and (recorded.fault or recorded in holders or not record.sha256):
            holders.insert(0, recorded)
        return next((holder.name for holder in holders if holder is not entry), None)
