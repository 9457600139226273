"""Runs torch modules from compressed weights."""

from importlib.util import find_spec

from unweight.errors import UnweightError


class MissingExtra(UnweightError, ImportError):
    pass


def require(package: str, extra: str = "torch") -> None:
    if find_spec(package) is None:
        raise MissingExtra(f"{package} is not installed; install unweight with its [{extra}] extra")


require("torch")
