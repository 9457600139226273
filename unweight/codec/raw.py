"""Raw chunks: the source bytes, padded with zeros."""

import numpy as np

from unweight._native import FormatError
from unweight.codec.layout import Bytes, Layout, aligned


def encode(source: Bytes, layout: Layout) -> Bytes:
    padding = aligned(source.size) - source.size
    return np.pad(source, (0, padding)) if padding else source


def decode(stored: Bytes, out: Bytes) -> None:
    if stored.size != aligned(out.size):
        raise FormatError("has the wrong size")
    out[:] = stored[: out.size]
