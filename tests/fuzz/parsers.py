"""An Atheris target for the parsers of manifests and safetensors headers. scripts/fuzz runs it."""

import contextlib
import struct
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["unweight"]):
    from unweight.bundle.header import parse_header
    from unweight.bundle.manifest import parse_manifest
    from unweight.codec.chunks import checksum
    from unweight.errors import UnweightError


def check(data):
    """Each parser refuses in its own way, or returns something that is safe to act on."""
    sealed = b'{"checksum":"%016x",' % checksum(data[1:]) + data[1:]
    with contextlib.suppress(UnweightError):
        manifest = parse_manifest(sealed, Path("unweight.json"))
        for file in manifest.files:
            assert Path("/out", file.path).resolve().is_relative_to("/out")
            assert all(0 <= blob < len(manifest.blobs) for blob in file.blobs)
        assert parse_manifest(manifest.to_bytes(), Path("again")) == manifest
    with contextlib.suppress(ValueError):
        header = parse_header(struct.pack("<Q", len(data)) + data, 1 << 20)
        assert sum(segment.size for segment in header.segments) == 1 << 20


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
