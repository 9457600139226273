"""The digests that a manifest stores of each source file."""

import hashlib
from collections.abc import Iterable

import xxhash

from unweight.codec.layout import Bytes


def digest_of_chunks(digests: Iterable[str]) -> str:
    """The fast digest of a file that has no SHA-256, from the digest of each of its chunks."""
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())


def masked(digest: str, sha256: str) -> str:
    """Tie a file's XXH3 to its SHA-256, so that neither can change alone. Twice undoes it."""
    return f"{int(digest, 16) ^ xxhash.xxh3_128_intdigest(sha256.encode()):032x}"


class Digests:
    """A file's XXH3-128, which costs next to nothing, and its SHA-256, which can be left out."""

    def __init__(self, with_sha256: bool = True) -> None:
        self._sha256 = hashlib.sha256() if with_sha256 else None
        self._xxh3 = xxhash.xxh3_128()

    def add(self, data: Bytes) -> Bytes:
        self._xxh3.update(data.data)
        if self._sha256:
            self._sha256.update(data.data)
        return data

    @property
    def sha256(self) -> str | None:
        return self._sha256.hexdigest() if self._sha256 else None

    def xxh3(self, suffix: str = "") -> str:
        """The fast digest of the file, followed by `suffix`."""
        digest = self._xxh3.copy()
        digest.update(suffix.encode())
        return digest.hexdigest()
