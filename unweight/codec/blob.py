"""`encode` and `decode`: one BF16 array as a self-contained string of bytes."""

import io
import itertools
import math
import struct
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unweight._native import FormatError, prefer_huge_pages
from unweight.codec.chunks import Chunk, checksum, encode_chunk
from unweight.codec.layout import CHUNK_BYTES, Layout, aligned, ceil_div
from unweight.codec.workers import ordered_map
from unweight.errors import CorruptBundle, UnweightError

_MAGIC = b"UNWT"
_VERSION = 1
_PREFIX = struct.Struct("<4sHH")  # magic, version, dimensions
_ENTRY = struct.Struct("<IIQ")  # encoding, stored bytes, checksum
_ENCODINGS = ("raw", "huffman")
_LAYOUT = Layout.of("BF16", ())


def encode(array: Any, threads: int | None = None) -> bytes:
    """Huffman-code a BF16 tensor, or a uint16 array of BF16 bit patterns, of any shape."""
    bits = _as_bits(array)
    source = bits.ravel().view(np.uint8)
    spans = list(_LAYOUT.cut(source.size))
    header = _PREFIX.pack(_MAGIC, _VERSION, bits.ndim) + struct.pack(f"<{bits.ndim}Q", *bits.shape)
    end = len(header) + _ENTRY.size * len(spans) + 8
    # BytesIO lends these bytes out to be written, and then gives them back without a copy. Their
    # pages cost nothing until they are touched.
    blob = io.BytesIO(bytes(end + aligned(source.size)))
    buffer = np.frombuffer(blob.getbuffer(), np.uint8)
    prefer_huge_pages(buffer.ctypes.data, buffer.size)
    entries = []
    for chunk, stored in ordered_map(
        lambda span: encode_chunk(source[span], _LAYOUT, ["huffman"]), spans, threads
    ):
        buffer[end : end + stored.size] = stored
        end += stored.size
        entries.append(_ENTRY.pack(_ENCODINGS.index(chunk.encoding), stored.size, chunk.checksum))
    del buffer
    header += b"".join(entries)
    blob.write(header + struct.pack("<Q", checksum(header)))
    blob.truncate(end)
    return blob.getvalue()


def decode(
    blob: bytes | bytearray | memoryview,
    out: NDArray[np.uint16] | None = None,
    threads: int | None = None,
) -> NDArray[np.uint16]:
    """The bit patterns that `encode` was given, in their shape. `out` is filled if it is passed."""
    try:
        return _decode(memoryview(blob).cast("B"), out, threads)
    except struct.error:
        raise CorruptBundle("blob: is cut short") from None
    except FormatError as error:
        raise CorruptBundle(f"blob: {error}") from None


def _as_bits(array: Any) -> NDArray[np.uint16]:
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    if torch and isinstance(array, torch.Tensor) and array.dtype == torch.bfloat16:
        if type(array) not in (torch.Tensor, torch.nn.Parameter):  # Its bits may not be its values.
            given, array = array, torch.empty(array.shape, dtype=array.dtype, device="cpu")
            array.copy_(given.detach())
        array = array.detach().cpu().view(torch.uint16).numpy()
    if not isinstance(array, np.ndarray) or array.dtype != np.uint16:
        found = getattr(array, "dtype", type(array).__name__)
        raise TypeError(f"encode takes a uint16 array or a BF16 tensor, not {found}")
    return array


def _read_header(blob: memoryview) -> tuple[tuple[int, ...], list[Chunk], int]:
    """The shape, the chunks and the offset of the first."""
    magic, version, dimensions = _PREFIX.unpack_from(blob)
    if magic != _MAGIC:
        raise FormatError("was not written by unweight.encode")
    if version != _VERSION:
        raise UnweightError(f"blob: is in format {version}, or is damaged; upgrade unweight")
    shape = struct.unpack_from(f"<{dimensions}Q", blob, _PREFIX.size)
    source_bytes = 2 * math.prod(shape)
    start = _PREFIX.size + 8 * dimensions
    end = start + _ENTRY.size * ceil_div(source_bytes, CHUNK_BYTES)
    if end > len(blob) or struct.unpack_from("<Q", blob, end)[0] != checksum(bytes(blob[:end])):
        raise FormatError("has a header that is cut short or fails its checksum")
    chunks = []
    entries = _ENTRY.iter_unpack(blob[start:end])
    for span, (encoding, *rest) in zip(_LAYOUT.cut(source_bytes), entries, strict=True):
        if encoding >= len(_ENCODINGS):
            raise FormatError("has an unknown encoding")
        chunks.append(Chunk(_ENCODINGS[encoding], span.stop - span.start, *rest))
    return shape, chunks, end + 8


def _decode(
    blob: memoryview, out: NDArray[np.uint16] | None, threads: int | None
) -> NDArray[np.uint16]:
    shape, chunks, start = _read_header(blob)
    offsets = list(itertools.accumulate((c.stored_bytes for c in chunks), initial=start))
    if offsets[-1] != len(blob):
        raise FormatError(f"is {len(blob):,} bytes long and should be {offsets[-1]:,}")
    if out is None:
        out = np.empty(shape, np.uint16)
    elif out.dtype != np.uint16 or out.shape != shape:
        raise ValueError(f"out must be a uint16 array of shape {shape}")
    elif not (out.flags.c_contiguous and out.flags.writeable):
        raise ValueError("out must be contiguous and writable")
    stored, target = np.frombuffer(blob, np.uint8), out.reshape(-1).view(np.uint8)

    def decode_chunk(i: int) -> None:
        part = target[i * CHUNK_BYTES : (i + 1) * CHUNK_BYTES]
        chunks[i].decode(stored[offsets[i] : offsets[i + 1]], part)

    list(ordered_map(decode_chunk, range(len(chunks)), threads))
    return out
