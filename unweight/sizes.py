"""Sizes as people write them."""

import re
from decimal import Decimal

from rich import filesize

_SIZE = re.compile(r"\s*(\d[\d_]*(?:\.\d+)?|\d{1,3}(?:,\d{3})+)\s*(?:([kmgt])(i?))?b?\s*")


def parse_size(text: str) -> int:
    found = _SIZE.fullmatch(text.lower())
    if not found:
        raise ValueError(f"expected a size, as in 600MB, 14.5GB or 12GiB, not {text!r}")
    number, prefix, binary = found.groups()
    unit: int = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return int(Decimal(re.sub("[_,]", "", number)) * unit)


def size_text(size: float) -> str:
    return filesize.decimal(round(size), precision=2 if size >= 1e9 else 1)
