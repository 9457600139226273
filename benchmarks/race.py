"""What the comparisons with peers share: taking turns, and a row of results."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from unweight.tuning.timing import COLD_BYTES, memory_reader

THREADS = 2
_memory_reader = cache(memory_reader)


class Row(NamedTuple):
    work: str  # With the unit of the two figures.
    peer: str
    ours: str
    theirs: str
    ratio: float  # How many times as fast as the peer we are.
    ceiling: float  # Bytes a second that memory was read at, in the same turns.
    isa: str = ""  # The instruction set that both were held to, if any.


def table(rows: list[Row]) -> str:
    """A Markdown table with a column for each instruction set."""
    isas = dict.fromkeys(row.isa for row in rows)
    lines = {
        ("Work", "Peer"): {isa: isa or "Ratio (ours, theirs)" for isa in isas},
        ("---", "---"): dict.fromkeys(isas, "---"),
    }
    for row in rows:
        cells = lines.setdefault((row.work, row.peer), dict.fromkeys(isas, ""))
        cells[row.isa] = f"**{row.ratio:.2f}** ({row.ours}, {row.theirs})"
    return "\n".join(f"| {' | '.join([*key, *cells.values()])} |" for key, cells in lines.items())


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
