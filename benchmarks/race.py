"""What the comparisons with peers share: taking turns, and a row of results."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from unweight.tuning.timing import COLD_BYTES, memory_reader

THREADS = 2
_memory_reader = cache(memory_reader)


class Row(NamedTuple):
    work: str
    peer: str
    ours: str
    theirs: str
    ratio: float  # How many times as fast as the peer we are.
    ceiling: float  # Bytes a second that memory was read at, in the same turns.


def table_line(row: Row) -> str:
    cells = *row[:4], f"{row.ratio:.2f}x", f"{row.ceiling / 1e9:.0f} GB/s"
    return f"| {' | '.join(cells)} |"


def table(rows: Iterable[Row]) -> str:
    heading = "| Work | Peer | Unweight | The peer | Ratio | Ceiling |"
    return "\n".join([heading, "| --- " * 6 + "|", *map(table_line, rows)])


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def memory_ceiling() -> float:
    """Bytes a second that memory can be read at just now."""
    read_memory = _memory_reader(THREADS)
    return COLD_BYTES / statistics.median(seconds_of(read_memory) for _ in range(5))


def race(rivals: Mapping[str, Callable[[], float]], rounds: int) -> tuple[dict[str, float], float]:
    """Each rival's median seconds, as it timed itself, and the ceiling. One more round warms up."""
    read_memory = _memory_reader(THREADS)
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    reads = []
    for _ in range(1 + rounds):
        for name, run in rivals.items():
            samples[name].append(run())
            time.sleep(0.05)  # Its threads stop spinning.
            reads.append(seconds_of(read_memory))
    medians = {name: statistics.median(times[1:]) for name, times in samples.items()}
    return medians, COLD_BYTES / statistics.median(reads)
