"""What the commands report of a bundle or a model, as plain data ready for JSON."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unweight.archive.compress import loose_names
from unweight.bundle.presets import PURPOSES
from unweight.bundle.reader import Bundle
from unweight.checkpoint.header import Segment, Tensor
from unweight.checkpoint.model import Model, Part
from unweight.codec.chunks import Chunk, encode_chunk
from unweight.codec.workers import ordered_map
from unweight.delta.chain import chain_of
from unweight.files.names import is_secret, tensor_role
from unweight.files.progress import Progress, silent
from unweight.files.storage import Readable

Report = dict[str, Any]

# Near what the manifest spends on each, so that a forecast need not build one.
_MANIFEST_BYTES_PER_CHUNK = 46
_MANIFEST_BYTES_PER_BLOB = 18


def _sizes(source_bytes: int, bundle_bytes: int) -> Report:
    return {
        "source_bytes": source_bytes,
        "bundle_bytes": bundle_bytes,
        "reduction_percent": 100 * (1 - bundle_bytes / source_bytes),
    }


def _whole_sizes(source_bytes: int, bundle_bytes: int) -> Report:
    return {"whole": _sizes(source_bytes, bundle_bytes)}


def list_bases(bundle: Bundle) -> list[Report]:
    """Each base of its chain, from the nearest down. One that is not found has no "path"."""
    if not (chain := chain_of(bundle)):
        return []
    listed: dict[object, Report] = {}
    for delta, base in chain.links():
        hub = delta.record.hub if delta.record else None
        if base is None or (hub and base.fault and not base.is_bundle):
            state = "not downloaded" if hub else "missing"
            listed[delta, None] = {
                "path": None,
                "hub": hub,
                "recorded": delta.base_name,
                "state": state,
            }
        else:
            state = "found" if chain.is_served(delta) else "unusable"
            listed[base] = {"path": str(base.place), "hub": base.location.hub, "state": state}
    return list(listed.values())


def _recorded_base(bundle: Bundle) -> Report | None:
    if not (chain := chain_of(bundle)) or not (record := chain.delta.record):
        return None
    path = None if record.hub else chain.delta.base_name
    return {"path": path, "relative": record.relative, "hub": record.hub}


def summarize(bundle: Bundle) -> Report:
    manifest = bundle.manifest
    return {
        "bundle": str(bundle.storage),
        "format": manifest.format,
        "for": manifest.purpose,
        "only": manifest.only,
        "hub": manifest.hub,
        "base": _recorded_base(bundle),
        "bases": list_bases(bundle),
        **_sizes(bundle.source_bytes, bundle.bundle_bytes),
        **_whole_sizes(sum(f.size for f in manifest.files), bundle.stored_bytes(manifest.files)),
        "files": [{"path": f.path, "bytes": f.size, "sha256": f.sha256} for f in bundle.files],
        "not_stored": manifest.omitted,
        "secrets": [file.path for file in bundle.files if is_secret(file.path)],
    }


def _tensor_entry(file: str, tensor: Tensor, source_bytes: int) -> Report:
    name, dtype, shape = tensor
    return {
        "name": name,
        "file": file,
        "shape": shape,
        "dtype": dtype,
        "source_bytes": source_bytes,
    }


def list_model_tensors(model: Model) -> Iterator[Report]:
    for file in model.files:
        sizes = {segment.tensor: segment.size for segment in file.segments}
        for tensor in file.header.tensors if file.header else []:
            entry = _tensor_entry(file.name, tensor, sizes.get(tensor, 0))
            yield entry | {"encodings": [], "ranks": [], "stored_bytes": entry["source_bytes"]}


def list_bundle_tensors(bundle: Bundle) -> Iterator[Report]:
    """Small tensors share a blob's bytes by their sizes, and the second of two twins has none."""
    seen = set()
    for file in bundle.manifest.files:
        if file.kind != "weights":
            continue
        header = bundle.header(file)
        places = {placed.segment.tensor: placed for placed in bundle.place(file, header)}
        for tensor in header.tensors:
            if tensor not in places:  # It is empty.
                yield _tensor_entry(file.path, tensor, 0) | {
                    "encodings": [],
                    "ranks": [],
                    "stored_bytes": 0,
                }
                continue
            segment, index, start = places[tensor]
            blob = bundle.manifest.blobs[index]
            share = blob.stored_bytes * segment.size // bundle.blob_sizes[index]
            yield _tensor_entry(file.path, tensor, segment.size) | {
                "encodings": sorted({chunk.encoding for chunk in blob.chunks}),
                "ranks": [term.rank for term in blob.terms],
                "stored_bytes": 0 if (index, start) in seen else share,
            }
            seen.add((index, start))


def describe_bundle(bundle: Bundle) -> Report:
    """The summary, and the tensors totalled by role. Only the headers are decoded."""
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    encodings: defaultdict[str, set[str]] = defaultdict(set)
    ranks: defaultdict[str, set[int]] = defaultdict(set)
    for tensor in list_bundle_tensors(bundle):
        if tensor["source_bytes"]:
            role = tensor_role(tensor["name"], len(tensor["shape"]))
            totals[role].update(
                tensors=1,
                weights=math.prod(tensor["shape"]),
                source_bytes=tensor["source_bytes"],
                stored_bytes=tensor["stored_bytes"],
            )
            encodings[role].update(tensor["encodings"])
            ranks[role].update(tensor["ranks"])
    roles = {
        role: {**totals[role], "encodings": sorted(encodings[role]), "ranks": sorted(ranks[role])}
        for role in sorted(totals)
    }
    return {"kind": "bundle", **summarize(bundle), "roles": roles}


def describe_model(model: Model, progress: Progress = silent) -> Report:
    """Count the BF16 exponents, and size each bundle by encoding every chunk and dropping it."""
    exponents = np.zeros(256, np.int64)
    dtypes: Counter[str] = Counter()
    # For each purpose, each distinct blob, and whether a safetensors file has it.
    blobs: dict[str, dict[tuple[Chunk, ...], bool]] = {purpose: {} for purpose in PURPOSES}
    loose = loose_names(model)
    encoded = [f for f in model.files if f.name not in loose]
    encoded = [file for file in encoded if not file.twin_of or file.twin_of in loose]
    advance = progress("Reading", sum(file.size for file in encoded))
    for file in sorted(encoded, key=lambda file: file.header is not None):
        dtypes.update(tensor.dtype for tensor in (file.header.tensors if file.header else ()))
        by_segment: defaultdict[Segment, list[dict[str, Chunk]]] = defaultdict(list)
        for part, counts, chunks in ordered_map(partial(_survey, file.open()), file.parts(), None):
            exponents += counts
            by_segment[part.segment] += chunks
            advance(part.size)
        for purpose, known in blobs.items():
            for chunks in by_segment.values():
                known[tuple(c[purpose] for c in chunks)] = file.header is not None

    whole_bytes = sum(file.size for file in model.files)
    loose_bytes = sum(file.size for file in model.files if file.name in loose)
    weight_bytes = sum(file.size for file in model.files if file.header)

    def expected(known: dict[tuple[Chunk, ...], bool]) -> Report:
        whole = whole_bytes, _forecast(known) + loose_bytes
        weights = (
            weight_bytes,
            _forecast([blob for blob, is_weights in known.items() if is_weights]),
        )
        return _sizes(*(weights if weight_bytes else whole)) | _whole_sizes(*whole)

    shares = exponents[exponents > 0] / max(1, exponents.sum())
    return {
        "kind": "model",
        "model": model.location.hub["repo"] if model.location.hub else str(model.location.path),
        "source_bytes": weight_bytes or whole_bytes,
        "tensors": dict(dtypes),
        "exponents": {str(e): int(count) for e, count in enumerate(exponents) if count},
        "exponent_entropy_bits": float((shares * np.log2(1 / shares)).sum()),
        "expected": {purpose: expected(known) for purpose, known in blobs.items()},
        "not_stored": model.omitted,
        "secrets": [file.name for file in model.files if is_secret(file.name)],
    }


def _survey(source: Readable, part: Part) -> tuple[Part, NDArray[np.intp], list[dict[str, Chunk]]]:
    data, tensor = part.read(source), part.segment.tensor
    bits = data.view(np.uint16) if tensor and tensor.dtype == "BF16" else np.empty(0, np.uint16)
    chunks = [
        {purpose: encode_chunk(data[span], layout, tried)[0] for purpose, tried in PURPOSES.items()}
        for span, layout in part.runs(data)
    ]
    return part, np.bincount(bits >> 7 & 255, minlength=256), chunks


def _forecast(blobs: Collection[tuple[Chunk, ...]]) -> int:
    chunk_bytes = sum(c.stored_bytes + _MANIFEST_BYTES_PER_CHUNK for blob in blobs for c in blob)
    return chunk_bytes + _MANIFEST_BYTES_PER_BLOB * len(blobs)
