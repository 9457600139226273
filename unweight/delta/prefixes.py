"""Matches tensors to a base's, when a wrapper has put a prefix on every name of either."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_MAX_PREFIX_PARTS = 6


class Renaming(NamedTuple):
    """A prefix of a file's names, and what the base has in its place."""

    ours: str = ""
    theirs: str = ""

    def of(self, name: str) -> str:
        return self.theirs + name.removeprefix(self.ours)


class BaseNames:
    """The names of a base's tensors, each given with its file."""

    def __init__(self, tensors: Iterable[tuple[str, str]]) -> None:
        by_folder = defaultdict(list)  # A pipeline has a model in each.
        for file, name in tensors:
            by_folder[posixpath.dirname(file)].append(name)
        self._names = set(itertools.chain(*by_folder.values()))
        self._prefixes = sorted({p for names in by_folder.values() for p in _prefixes(names)})

    def renaming(self, names: Sequence[str]) -> Renaming:
        """The least change that matches the most `names`. If any has a match, none is made."""
        if not self._names.isdisjoint(names):
            return Renaming()

        def order(renaming: Renaming) -> tuple[int, int]:
            matches = sum(renaming.of(name) in self._names for name in names)
            return -matches, sum(map(len, renaming))

        pairs = itertools.product(_prefixes(names), self._prefixes)
        return min(itertools.starmap(Renaming, pairs), key=order, default=Renaming())


def _prefixes(names: Sequence[str]) -> list[str]:
    """Those that all the names have, and that end with a dot. The first is empty."""
    # What the first and the last in order have in common, all have.
    first, last = min(names, default=""), max(names, default="")
    parts = (f"{part}." for part in first.split(".")[:-1][:_MAX_PREFIX_PARTS])
    return list(filter(last.startswith, itertools.accumulate(parts, initial="")))
