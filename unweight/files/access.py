"""Who may read a file besides its owner, and how an output is kept to them."""

import errno
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from unweight import system

_NO_MODES = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)  # From FAT, and some network mounts.


class Readers(NamedTuple):
    """Everyone, or one group, or nobody but the owner. `a & b` is those who are in both."""

    is_everyone: bool = False
    group: int | None = None

    def __and__(self, other: "Readers") -> "Readers":
        if self.is_everyone or other.is_everyone:
            return other if self.is_everyone else self
        return self if self == other else OWNER


EVERYONE = Readers(is_everyone=True)
OWNER = Readers()


def readers_of(paths: Iterable[Path], output: Path) -> Readers:
    """Those who can reach and read all of `paths`, by their modes and those of the folders above.

    A folder that holds `output` too is not counted, since it guards both alike.
    """
    seen, readers = set(Path(os.path.realpath(output)).parents), EVERYONE
    for path in paths:
        # A link is reached through its own folder, and then through that of its target.
        for real in map(Path, map(os.path.realpath, (path, path.parent))):
            for gate in (real, *real.parents):
                if gate in seen:
                    break
                seen.add(gate)
                readers &= _admitted(gate)
    return readers


def _admitted(path: Path) -> Readers:
    """Those who may read a file, or enter a folder."""
    try:
        status = path.stat()
    except OSError:  # Whatever reads it will say why it cannot.
        return EVERYONE
    others = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
    if not status.st_mode & others << 3:
        return OWNER
    if status.st_mode & others:
        return EVERYONE
    # With an access list, the group's bits are only a limit on those whom the list names.
    return OWNER if system.has_access_list(path) else Readers(group=status.st_gid)


def restrict(path: Path, readers: Readers, most: int = 0o777) -> None:
    """Close a file or a folder to all but `readers`, and take away the bits that `most` lacks."""
    if readers.group is not None:
        try:
            shutil.chown(path, group=readers.group)
        except OSError:  # We are not in that group, so ours must not stand for it.
            readers = OWNER
    closed = 0 if readers.is_everyone else 0o077 if readers.group is None else 0o007
    closed |= ~most & 0o077
    if (mode := path.stat().st_mode) & closed:
        try:
            path.chmod(stat.S_IMODE(mode) & ~closed)
        except OSError as error:
            if error.errno not in _NO_MODES:
                raise
