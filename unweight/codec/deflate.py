"""DEFLATE chunks, for text that repeats itself, such as a safetensors header."""

import zlib

import numpy as np

from unweight._native import FormatError
from unweight.codec import raw
from unweight.codec.layout import Bytes, Layout

_NO_WRAPPER = -zlib.MAX_WBITS


def encode(source: Bytes, layout: Layout) -> Bytes:
    stream = zlib.compress(source.data, zlib.Z_BEST_COMPRESSION, _NO_WRAPPER)
    return raw.encode(np.frombuffer(stream, np.uint8), layout)


def decode(stored: Bytes, out: Bytes) -> None:
    stream = zlib.decompressobj(_NO_WRAPPER)
    try:
        data = stream.decompress(stored.data, out.size + 1)
    except zlib.error:
        raise FormatError("is not a DEFLATE stream") from None
    if len(data) != out.size or not stream.eof:
        raise FormatError("has the wrong size")
    out[:] = np.frombuffer(data, np.uint8)
