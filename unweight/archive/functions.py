"""The public functions on files. Each returns the object that its command prints with `--json`."""

import math
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from unweight.archive import commands
from unweight.bundle.presets import PURPOSES, Preset
from unweight.errors import UnweightError, system_error
from unweight.files.progress import transfer_bar
from unweight.files.urls import is_url
from unweight.sizes import parse_size


class _Default(str):
    """The value of an argument that was left out, which a base can overrule."""


_DISTRIBUTION = _Default("distribution")


def compress(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    purpose: str = _DISTRIBUTION,
    base: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Compress a model into a bundle at `output` and check it, as `unweight compress` does.

    `purpose` is "distribution", "inference" or "archive". With `base` and no `purpose`, the bundle
    is an archive that stores only the difference. `force` replaces an earlier output.
    """
    if purpose not in PURPOSES:
        raise UnweightError(f"purpose is {purpose!r}; it must be one of {', '.join(PURPOSES)}")
    preset = Preset("archive" if base is not None and purpose is _DISTRIBUTION else str(purpose))
    return _run(commands.compress, os.fspath(model), output, preset, base=_text(base), force=force)


def verify(
    bundle: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    base: str | os.PathLike[str] | None = None,
    min_reduction: float | None = None,
    max_size: int | str | None = None,
) -> dict[str, Any]:
    """Check that a bundle restores its source bit for bit, as `unweight verify` does.

    With `model`, every byte is also compared. It raises unless the weights shrank by
    `min_reduction` percent and take at most `max_size`, which is in bytes or as in "480MB".
    """
    if min_reduction is not None and math.isnan(min_reduction):  # That gate could never fail.
        raise UnweightError("min_reduction must be a number")
    try:
        max_bytes = None if max_size is None else parse_size(str(max_size))
    except ValueError as error:
        raise UnweightError(str(error), path="max_size") from None
    gates = {"min_reduction": min_reduction, "max_size": max_bytes}
    return _run(commands.verify, os.fspath(bundle), _text(model), base=_text(base), **gates)


def decompress(
    bundle: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    base: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Restore a bundle's source files into the folder `output`, as `unweight decompress` does."""
    return _run(commands.decompress, os.fspath(bundle), output, base=_text(base), force=force)


def _text(given: str | os.PathLike[str] | None) -> str | None:
    return None if given is None else os.fspath(given)


def _run(command: Callable[..., dict[str, Any]], *args: Any, **options: Any) -> dict[str, Any]:
    if any(map(is_url, (*args, *options.values()))):
        options["bars"] = partial(nullcontext, transfer_bar)
    try:
        return {"ok": True, **command(*args, **options)}
    except OSError as error:
        raise system_error(error) from error
