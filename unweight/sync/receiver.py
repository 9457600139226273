"""Follows a sender's steps, and says which tensors changed."""

import os

from torch import Tensor

from unweight.sync.replica import Replica, Version


class WeightReceiver:
    """Reads the steps that a `WeightSender` writes. It keeps a copy of the weights on the host."""

    def __init__(self) -> None:
        self._replica = Replica()
        self._returned: dict[str, Version] = {}

    def receive(self, path: str | os.PathLike[str]) -> dict[str, Tensor]:
        """Go to the step at a path or URL, through any that were missed, and return what changed.

        The tensors keep their values for as long as they are held. The memory of those that were
        dropped is used again.
        """
        replica = self._replica
        replica.advance(path)
        names = (name for name, now in replica.versions.items() if now != self._returned.get(name))
        changed = {name: replica.lend(name) for name in names}
        self._returned = replica.versions
        return changed
