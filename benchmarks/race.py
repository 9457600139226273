"""What the comparisons with peers share: taking turns, and a row of results."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from unweight.tuning.timing import COLD_BYTES, memory_reader

THREADS = 2


class Row(NamedTuple):
    work: str
    peer: str
    ours: str
    theirs: str
    ratio: float  # How many times as fast as the peer we are.
    target: float
    ceiling: float  # Bytes a second that memory was read at, in the same turns.


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(rivals: Mapping[str, Callable[[], float]], rounds: int) -> tuple[dict[str, float], float]:
    """Each rival's median seconds, as it timed itself, and the ceiling. One more round warms up."""
    read_memory = memory_reader(THREADS)
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    reads = []
    for _ in range(1 + rounds):
        for name, run in rivals.items():
            samples[name].append(run())
            time.sleep(0.05)  # Its threads stop spinning.
            reads.append(seconds_of(read_memory))
    medians = {name: statistics.median(times[1:]) for name, times in samples.items()}
    return medians, COLD_BYTES / statistics.median(reads)
