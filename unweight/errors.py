"""The errors that Unweight raises. Each message is one line: the file, the cause, the cure."""

import errno
from typing import Any

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UnweightError(Exception):
    """Bad input or a failed check. Its message is "PATH: CAUSE; HINT", less what is not given.

    `code` names its kind for programs, and stays the same between releases.
    """

    code = "bad_input"

    def __init__(
        self, cause: str, *, path: object = None, hint: str | None = None, code: str | None = None
    ) -> None:
        self.cause = cause
        self.path = None if path is None else str(path)
        self.hint = hint
        self.code = code or self.code
        super().__init__(f"{self.fault}; {hint}" if hint else self.fault)

    @property
    def fault(self) -> str:
        """The message without its hint, for a caller that has a better one."""
        return self.cause if self.path is None else f"{self.path}: {self.cause}"

    def without_frames(self) -> "UnweightError":
        """Make it fit to be kept. Its frames would hold chunks in memory, and files open."""
        self.__context__ = self.__cause__ = None
        return self.with_traceback(None)


class CorruptBundle(UnweightError):
    """Stored bytes that are damaged, or that do not follow the format."""

    code = "damaged"


class InputChanged(UnweightError):
    """A file or a bundle that another process changed while it was being read."""

    code = "changed"


class CheckFailed(UnweightError):
    """A failure that still has a report to give."""

    def __init__(self, message: str, report: dict[str, Any], code: str) -> None:
        super().__init__(message, code=code)
        self.report = report


def is_disk_full(error: BaseException) -> bool:
    """Whether a write failed for want of space, or of quota."""
    return isinstance(error, OSError) and error.errno in _NO_SPACE


def system_error(error: OSError, path: object = None) -> UnweightError:
    """A failure of the system as one of ours, about `path` or else the file that it names."""
    path, cause = path or error.filename, error.strerror or str(error)
    if is_disk_full(error):
        cause, hint = f"the disk is full ({cause})", "make room, or write to another disk"
        return UnweightError(cause, path=path, hint=hint, code="disk_full")
    return UnweightError(cause, path=path)


def changed_error(path: object, how: str = "changed") -> InputChanged:
    return InputChanged(f"{how} while it was being read", path=path, hint="run this again")
