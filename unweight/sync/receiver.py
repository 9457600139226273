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
        """Go to the step at `path`, through any that were missed, and return what has changed.

        The tensors are the receiver's own. Do not write to them, or use them after the next call.
        """
        replica = self._replica
        replica.advance(path)
        before, self._returned = self._returned, replica.versions
        changed = (name for name, now in replica.versions.items() if now != before.get(name))
        return {name: replica.tensor(name) for name in changed}
