"""An Atheris target for what parses manifests, headers and tensor files. scripts/fuzz runs it."""

import contextlib
import inspect
import json
import random
import struct
import sys
from pathlib import Path

import atheris
import numpy as np

from unweight.bundle import manifest
from unweight.bundle.chunks import base_ranges
from unweight.checkpoint import header, tensor_files
from unweight.codec.chunks import checksum
from unweight.codec.floats import find_runs
from unweight.errors import UnweightError
from unweight.files import limits


class InMemory:
    def __init__(self, data):
        self.data = np.frombuffer(data, np.uint8)

    def read(self, offset, size):
        assert 0 <= offset <= offset + size <= self.data.size
        return self.data[offset : offset + size]


def assert_tiling(ranges, size):
    starts, ends = zip((None, 0), *ranges, strict=True)
    assert starts[1:] == ends[:-1] and ends[-1] == size and all(a < b for a, b in ranges)


def check(data):
    """Each parser refuses in its own way, or returns something that is safe to act on."""
    sealed = b'{"checksum":"%016x",' % checksum(data[1:]) + data[1:]
    with contextlib.suppress(UnweightError):
        parsed = manifest.parse_manifest(sealed, Path("unweight.json"))
        for file in parsed.files:
            assert Path("/out", file.path).resolve().is_relative_to("/out")
            assert all(0 <= blob < len(parsed.blobs) for blob in file.blobs)
        for blob in parsed.blobs:
            if any(chunk.base_digest for chunk in blob.chunks):
                assert parsed.base and sum(t.size for t in blob.base) == blob.source_bytes
            for term in blob.terms:
                assert parsed.format > 3 and 0 < term.rank <= 256 and term.end <= blob.source_bytes
            for needed in filter(None, base_ranges(blob)):
                assert 0 < needed.size <= sum(t.size for t in needed.tensors) - needed.start
            for tensor in blob.base:
                assert tensor.base_bytes > 0
                assert parsed.format > 2 or (tensor.cast, tensor.offset) == (None, None)
        if parsed.format == manifest.NEWEST_FORMAT:
            assert manifest.parse_manifest(parsed.to_bytes(), Path("again")) == parsed
            if base := parsed.base:
                assert base.path is None and not (base.relative or "").startswith("/")
                used = {tensor.file for blob in parsed.blobs for tensor in blob.base}
                assert base.digests.keys() == used - {None}
            for file in parsed.files:
                assert all(len(digest) in (32, 64) for digest in parsed.digests_of(file))
    with contextlib.suppress(ValueError):
        found = header.parse_header(struct.pack("<Q", len(data)) + data, 1 << 20)
        assert sum(segment.size for segment in found.segments) == 1 << 20
    file = InMemory(data)
    segments = tensor_files.split(file, len(data))
    assert_tiling([(s.offset, s.offset + s.size) for s in segments], len(data))
    assert_tiling([(run.span.start, run.span.stop) for run in find_runs(file.data)], len(data))


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    64,
    1 << 23,
    1 << 63,
    1 << 64,
    1e999,
    0.5,
    "",
    "..",
    "/",
    "a/.git",
    "\0",
    "\ud800",
    [],
    {},
    "raw",
    "delta",
    "same",
    "sparse",
    "loose",
    "weights",
    "F4",
    "BF16",
    "F32",
    "~",
    "0" * 32,
    "0" * 64,
]


def mutate(data, max_bytes, seed):
    """Mutated bytes are seldom JSON, so most of the time a value is changed in place."""
    rng = random.Random(seed)
    try:
        tree = json.loads(data)
    except (ValueError, RecursionError):
        tree = None
    places, pending = [], [tree]
    while pending:
        node = pending.pop()
        keys = (
            node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        )
        places += [(node, key) for key in keys]
        pending += [node[key] for key in keys]
    if not places or rng.random() < 0.1:
        return atheris.Mutate(data, max_bytes)
    (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice([rng.choice(ODD_VALUES), json.loads(json.dumps(other[other_key]))])
    return json.dumps(tree, separators=(",", ":")).encode()[:max_bytes]


if __name__ == "__main__":
    # Its import hook would pass over modules that an editable install has cached.
    for module in (header, limits, manifest, tensor_files):
        for function in vars(module).values():
            if inspect.isfunction(function) and function.__module__ == module.__name__:
                atheris.instrument_func(function)
    atheris.Setup(sys.argv, check, custom_mutator=mutate)
    atheris.Fuzz()
