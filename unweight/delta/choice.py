"""Chooses a model's base among the bundles of a folder.

Their manifests rank them, and the first few are then tried on a sample of the model.
"""

import bisect
import itertools
import logging
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import xxhash

from unweight.bundle.presets import Preset
from unweight.checkpoint.header import SMALL_TENSOR_BYTES, Segment
from unweight.checkpoint.model import Model, Part, SourceFile
from unweight.checkpoint.tensor_files import WHOLE_FILE
from unweight.codec.casts import WIDTHS, cast
from unweight.codec.floats import find_runs
from unweight.codec.layout import Bytes
from unweight.delta.base import Base
from unweight.delta.chain import chain_of
from unweight.delta.encoder import Encoder, Job
from unweight.delta.entries import Entry, spread
from unweight.delta.safeguards import needed_source
from unweight.delta.terms import TermFinder
from unweight.errors import UnweightError
from unweight.files.names import MANIFEST_NAME
from unweight.files.progress import Progress
from unweight.lowrank.blas import one_blas_thread

logger = logging.getLogger(__name__)

MAX_CANDIDATES = 6
_SAMPLED_PARTS = 24
_PART_BYTES = 256 << 10
_MAX_SHARE = 0.98  # A base must repay being needed.
_LINK_SHARE = 0.005  # Of two that do about as well, the one nearer to its root is taken.

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+")  # Of DDP, compile and PEFT.
_SKETCH_TENSORS = 8
_SKETCH_WEIGHTS = 16
_SKETCH_REACH_WEIGHTS = 8192
# In the bits that tell two weights apart: relatives are well under this, and strangers over.
_UNKNOWN_DISTANCE = 7.0

Sketch = dict[str, str]


def sketch(model: Model) -> Sketch:
    """A few weights as BF16, by a hash of their tensor's name. Relatives have near ones.

    The tensors with the least hashes are taken, so the sharding and the float type do not matter.
    """
    with_headers = [file for file in model.files if file.header]
    keyed = {
        xxhash.xxh32_hexdigest(_sketch_name(file, s).encode(errors="replace")): (file, s)
        for file in reversed(with_headers or model.files)
        for s in file.segments
        if s.size >= SMALL_TENSOR_BYTES and (s.tensor or (s.is_untyped and s.label))
    }
    return {key: _sketch_weights(*keyed[key]).hex() for key in sorted(keyed)[:_SKETCH_TENSORS]}


def _sketch_name(file: SourceFile, segment: Segment) -> str:
    if segment.label == WHOLE_FILE:
        return posixpath.splitext(file.name)[1]
    return _WRAPPERS.sub("", segment.label)


def _sketch_weights(file: SourceFile, segment: Segment) -> bytes:
    """Read a few weights near a segment's end, as a file's metadata can be of any length."""
    size = min(segment.size, 4 * _SKETCH_REACH_WEIGHTS)
    data = file.open().read(segment.offset + segment.size - size, size)
    if segment.tensor:
        dtype = segment.tensor.dtype
    else:
        span, dtype = max(find_runs(data), key=lambda run: run.span.stop - run.span.start)
        data = data[span]
    if dtype in WIDTHS:
        data = cast(data, dtype, "BF16")
    return data[-2 * _SKETCH_REACH_WEIGHTS :][: 2 * _SKETCH_WEIGHTS].tobytes()


def _distance(ours: Sketch, theirs: Sketch) -> float:
    if not (keys := sorted(ours.keys() & theirs.keys())):
        return _UNKNOWN_DISTANCE
    a, b = (
        np.frombuffer(bytes.fromhex("".join(s[k] for k in keys)), "<u2") for s in (ours, theirs)
    )
    return float(np.log2(1 + np.abs(a.astype(int) - b)).mean())


def _rank(model: Model, entries: Collection[Entry]) -> list[Entry]:
    """Rank the entries that have tensors like the model's: the nearest, then the newest."""
    ours = sketch(model)
    sizes = Counter(
        s.size for file in model.files for s in file.blob_segments() if file.holds_tensors
    )
    names = {file.name for file in model.files if file.holds_tensors and not file.header}

    def shared_bytes(entry: Entry) -> int:
        known = entry.blob_sizes
        return sum(n * size for size, n in sizes.items() if known & _any_width(size))

    def order(entry: Entry) -> tuple[float, int, int, str]:
        written = (entry.location.path / MANIFEST_NAME).stat().st_mtime_ns
        return _distance(ours, entry.sketch), -shared_bytes(entry), -written, entry.name

    def is_alike(entry: Entry) -> bool:
        has_names = ours.keys() & entry.sketch.keys() or names & entry.names
        return bool(has_names or shared_bytes(entry) or max(sizes) < 16 * SMALL_TENSOR_BYTES)

    return sorted((e for e in entries if not e.fault and is_alike(e)), key=order)


def _any_width(size: int) -> set[float]:
    return {size, 2 * size, size / 2}


class _Sample:
    """Parts that are evenly spaced over the bytes of a model's tensor files."""

    def __init__(self, model: Model) -> None:
        self._files = [file for file in model.files if file.holds_tensors]
        starts = list(itertools.accumulate((file.size for file in self._files), initial=0))
        self._places: dict[int, list[int]] = {}
        for place in spread(range(starts[-1]), _SAMPLED_PARTS):
            number = bisect.bisect(starts, place) - 1
            self._places.setdefault(number, []).append(place - starts[number])
        self._data: dict[tuple[int, Part], Bytes] = {}

    def cost(self, base: Base | None) -> float:
        """The share of its size that the model would take, against `base`."""
        encoder = Encoder(Preset("archive"), base)
        shares = []
        for number, places in self._places.items():
            file = self._files[number]
            finder = TermFinder(encoder, source := file.open())
            for job, count in _jobs_at(encoder, file, places):
                key = number, job.part
                if key not in self._data:
                    self._data[key] = job.part.read(source)
                stored = sum(e.stored.size for e in encoder.encode(job, self._data[key]))
                shares += [min(stored / job.part.size, finder.forecast_share(job))] * count
        return float(np.mean(shares))


def _jobs_at(encoder: Encoder, file: SourceFile, places: list[int]) -> Iterator[tuple[Job, int]]:
    """The start of each part that holds some of `places`, and how many."""
    for job in encoder.jobs(file):
        _, offset, size = part = job.part
        if count := bisect.bisect_left(places, offset + size) - bisect.bisect_left(places, offset):
            yield job._replace(part=part._replace(size=min(size, _PART_BYTES))), count


def choose_bases(
    model: Model,
    target: Path,
    entries: Collection[Entry],
    open_entry: Callable[[Entry], Base],
    progress: Progress,
) -> list[Base]:
    """Open the entries that would make a bundle of `model` smaller, with the best first."""
    if not (candidates := _rank(model, entries)[:MAX_CANDIDATES]):
        return []
    sample_bytes = _SAMPLED_PARTS * _PART_BYTES
    advance = progress("Sampling", len(candidates) * sample_bytes)
    sample, costs = _Sample(model), {}
    alone = sample.cost(None)
    for entry in candidates:
        try:
            with closing(open_entry(entry)) as base, one_blas_thread():
                cost, chain = sample.cost(base), chain_of(base)
        except UnweightError as error:
            warn_of_unreadable(str(entry), error)
        else:
            if cost < _MAX_SHARE * alone and not needed_source(base, model, target):
                costs[base] = cost * (1 + _LINK_SHARE * len(chain.bases() if chain else ()))
        advance(sample_bytes)
    return sorted(costs, key=costs.__getitem__)


def warn_of_unreadable(base: Path | str, error: UnweightError) -> None:
    logger.warning(f"{base}: is not used as a base: {error.fault}")
