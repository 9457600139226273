"""Finds a low-rank term for each matrix of a new delta that is smaller with one."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

from unweight.bundle.manifest import BaseTensor, TermEntry
from unweight.checkpoint.header import Segment
from unweight.checkpoint.model import Part
from unweight.codec.casts import WIDTHS, cast
from unweight.codec.chunks import checksum
from unweight.codec.low_rank import Matrix
from unweight.codec.workers import ordered_map, thread_count
from unweight.delta.encoder import Encoder, FittedTerm, Job
from unweight.files.progress import Advance
from unweight.files.storage import Readable
from unweight.lowrank.fit import find_term, forecast_bytes
from unweight.lowrank.pair import Read, StoredPair
from unweight.lowrank.screen import Guess, guess_rank

# A fit takes a dozen steps or more. Each is shown as this share of what is left of its matrix.
_STEP_SHARE = 0.1


class _Place(NamedTuple):
    """A matrix that has a match in the base, and where it starts in its tensor."""

    segment: Segment
    against: BaseTensor
    matrix: Matrix
    start: int


def _places(job: Job) -> list[_Place]:
    """The matrices that a job's part lies in. A convolution's taps count as columns."""
    segment, offset, size = job.part
    tensor = segment.tensor
    if not (tensor and tensor.dtype in WIDTHS and len(tensor.shape) > 1 and len(job.against) == 1):
        return []
    columns = segment.layout.row_weights
    is_stack = columns != math.prod(tensor.shape[1:])
    matrix = Matrix(tensor.dtype, tensor.shape[is_stack], columns)
    start = offset - segment.offset
    starts = range(start - start % matrix.size, start + size, matrix.size)
    return [_Place(segment, job.against[0], matrix, start) for start in starts]


class TermFinder:
    """Compares the matrices of the file `source` with those of the encoder's base.

    It reports to `advance` as it fits, ahead of the encoding. So its own `advance` must be told
    of the parts that are done.
    """

    def __init__(
        self, encoder: Encoder, source: Readable, advance: Advance = lambda done_bytes: None
    ) -> None:
        self._encoder, self._source, self._advance = encoder, source, advance
        self._bytes_ahead = 0
        self._forecasts: dict[_Place, float] = {}

    def advance(self, done_bytes: int) -> None:
        shown = min(done_bytes, self._bytes_ahead)
        self._bytes_ahead -= shown
        self._advance(done_bytes - shown)

    def add_terms(self, jobs: Iterable[Job], pool: Executor) -> Iterator[Job]:
        """The jobs, each with its matrix's term if it has one. No term serves two experts."""
        jobs, ahead = itertools.tee(jobs)
        threads = thread_count(self._encoder.preset.threads)
        repeated = itertools.chain.from_iterable(map(_places, ahead))
        places = (place for place, _ in itertools.groupby(repeated))
        # Only a few run ahead, so that a bundled base still has the chunks that they decoded.
        guesses = ordered_map(self._screen, places, threads, max(1, threads // 2), pool)
        current, term = None, None
        for job in jobs:
            segment, offset, size = job.part
            pieces = []
            for place in _places(job):
                if place != current:
                    guess = next(guesses)
                    current, term = place, guess and self._fit(place, guess)
                start = max(offset, segment.offset + place.start)
                end = min(offset + size, segment.offset + place.start + place.matrix.size)
                pieces.append(Job(Part(segment, start, end - start), job.against, term))
            yield from pieces if any(piece.term for piece in pieces) else [job]

    def forecast_share(self, job: Job) -> float:
        """About the share of its size that a job's matrix would take with a term, or infinity."""
        if not (places := _places(job)):
            return math.inf
        if (place := places[0]) not in self._forecasts:
            guess = self._screen(place)
            size = forecast_bytes(self._pair(place), guess) if guess else math.inf
            self._forecasts[place] = size / place.matrix.size
        return self._forecasts[place]

    def _screen(self, place: _Place) -> Guess | None:
        return guess_rank(self._pair(place))

    def _fit(self, place: _Place, guess: Guess) -> FittedTerm | None:
        pair, base_type = self._pair(place), None
        if (types := place.against.cast) and types[0] != "BF16" and types[1] != "F32":
            # The cast loses bits, and the merge may have come before it or after.
            uncast = self._uncast_pair(place, types[0])
            if forecast_bytes(uncast, guess) < forecast_bytes(pair, guess):
                pair, base_type = uncast, types[0]
        unshown_bytes = place.matrix.size

        def map_blocks(solve: Callable[[int], None], blocks: range) -> list[None]:
            nonlocal unshown_bytes
            done = list(ordered_map(solve, blocks, self._encoder.preset.threads))
            unshown_bytes -= (shown := int(_STEP_SHARE * unshown_bytes))
            self._bytes_ahead += shown
            self._advance(shown)
            return done

        if not (term := find_term(pair, guess, map_blocks)):
            return None
        stored = term.to_bytes()
        facts = term.rank, stored.size, checksum(stored), base_type
        return FittedTerm(TermEntry(place.start, place.matrix, *facts), stored, term)

    def _pair(self, place: _Place) -> StoredPair:
        source, read_base, first = self._source, self._encoder.read_base, place.start
        return StoredPair(
            place.matrix,
            lambda start, size: source.read(place.segment.offset + first + start, size),
            lambda start, size: read_base((place.against,), first + start, size),
        )

    def _uncast_pair(self, place: _Place, base_type: str) -> StoredPair:
        """Both as F32, which holds all that either has."""
        dtype, read_base = place.matrix.dtype, self._encoder.read_base
        first = place.start // WIDTHS[dtype]
        return StoredPair(
            place.matrix._replace(dtype="F32"),
            _widened(self._source.read, place.segment.offset + place.start, dtype),
            _widened(
                partial(read_base, (place.against.uncast,)), first * WIDTHS[base_type], base_type
            ),
        )


def _widened(read: Read, offset: int, dtype: str) -> Read:
    ratio = WIDTHS["F32"] // WIDTHS[dtype]
    return lambda start, size: cast(read(offset + start // ratio, size // ratio), dtype, "F32")
