"""The errors that Unweight raises. Each message is one line: the file, the cause, the cure."""


class UnweightError(Exception):
    """Bad input or a failed check."""


class CorruptBundle(UnweightError):
    """Stored bytes that are damaged, or that do not follow the format."""
