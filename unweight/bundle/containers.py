"""Containers: the files that hold a bundle's chunks, end to end after a header."""

import struct

from unweight.checkpoint.header import LFS_CAUSE, LFS_SIGNATURE
from unweight.errors import CorruptBundle
from unweight.files.storage import File

HEADER_BYTES = 128
MAX_CONTAINER_BYTES = 5 * 10**9

REDOWNLOAD = "download or compress the bundle again"
CURE = f"{REDOWNLOAD}, or rescue its intact files with `unweight decompress --salvage`"

_HEADER = b'{"unweight":{"dtype":"%s","shape":[%d],"data_offsets":[0,%d]}}'
# A loader that takes a container for weights must fail. It will quote this as an unknown type.
_DTYPE = b"an Unweight bundle: load it with unweight, or decompress it"


def container_header(version: int, data_bytes: int = 0) -> bytes:
    """The first bytes of a container in that format. Since format 4 they are always the same."""
    fields = (_DTYPE, 1, 1) if version >= 4 else (b"U8", data_bytes, data_bytes)
    text = (_HEADER % fields).ljust(HEADER_BYTES - 8)
    return struct.pack("<Q", len(text)) + text


def damage(path: object, cause: str) -> CorruptBundle:
    """The error for damage that may have spared some of a bundle's files."""
    return CorruptBundle(cause, path=path, hint=CURE)


def size_error(file: File, cause: str) -> CorruptBundle:
    """The error for a container or a loose file of the wrong size."""
    if file.read(0, min(file.size, 64)).tobytes().startswith(LFS_SIGNATURE):
        return CorruptBundle(LFS_CAUSE, path=file.path)
    return damage(file.path, cause)


def check_size(file: File, size: int) -> None:
    if file.size != size:
        fault = "cut short" if file.size < size else "too long"
        raise size_error(file, f"is {fault} by {abs(size - file.size):,} of {size:,} bytes")


def check_container(file: File, size: int, version: int) -> None:
    check_size(file, size)
    if file.read(0, HEADER_BYTES).data != container_header(version, size - HEADER_BYTES):
        raise damage(file.path, "has a damaged header")
