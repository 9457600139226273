"""Reads the TOML files that people edit: presets and plans."""

import codecs
import difflib
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from unweight.errors import UnweightError

MAX_TOML_BYTES = 16 << 20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TOML_BYTES + 1)
        if len(data) > MAX_TOML_BYTES:
            raise UnweightError(
                f"{path}: is over {MAX_TOML_BYTES >> 20} MiB, so it is no TOML file"
            )
        # Windows editors and shells write byte-order marks, and some write UTF-16.
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise UnweightError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UnweightError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UnweightError(f"{path}: is not valid TOML: {error}") from None


def suggest(given: str, known: Collection[str]) -> str:
    """The cure for a misspelt word."""
    if close := difflib.get_close_matches(given.lower(), known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"expected {', '.join(list(known)[:12])}" + ", ..." * (len(known) > 12)
