"""Chooses the Hopper variant for a product, and how its steps are shared among the SMs."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from unweight.codec.layout import ceil_div
from unweight.cuda.tiles import PALETTE_TILE_BYTES, TILE_COLUMNS, TILE_ROWS, offsets
from unweight.cuda.variants import HopperVariant

# What one SM of an H100 does in a cycle. None of it was measured: the tensor cores' rate and HBM's
# follow from the published peaks, and the L2's is assumed.
FLOPS_PER_CYCLE = 4096
L2_BYTES_PER_CYCLE = 40
HBM_BYTES_PER_CYCLE = 13
# Measured on an H100: however narrow its tile, an SM takes about this long for a step.
MIN_STEP_CYCLES = 700
# Assumed: this share of the shorter of multiplying and reading HBM is not hidden by the other.
# Were all of it hidden, rebuilding a tile twice would count as free.
UNHIDDEN_SHARE = 0.25

# Assumed: a split tile ends with three trips to the L2 in a row, to store, to count and to load.
SPLIT_TAIL_CYCLES = 1500

# Up to here reading the weights is all the cost, so they are read once.
MAX_TOKENS_IN_ONE_TILE = 16
# Up to here a kernel's name may end in "-even", which spreads its steps over every SM whatever the
# count says. Only a GPU can say whether fewer SMs can keep HBM busy.
MAX_EVEN_TOKENS = 64


class Schedule(NamedTuple):
    """The fields of the struct in schedule.cuh, which explains them."""

    steps: int
    token_tiles: int
    whole_tiles: int
    split_steps: int
    split_blocks: int

    def blocks(self, sms: int) -> int:
        return max(min(sms, self.whole_tiles), self.split_blocks)

    def owner_of(self, step: int) -> int:
        return ((step + 1) * self.split_blocks - 1) // self.split_steps

    def partial_sums_bytes(self, variant: HopperVariant) -> int:
        """Two output tiles of FP32 for each block that takes part in a split."""
        tile_bytes = 4 * TILE_ROWS * variant.tokens * variant.matrices
        return 2 * self.split_blocks * tile_bytes if self.split_steps else 0

    @property
    def split_tiles(self) -> int:
        return self.split_steps // self.steps


def schedules(
    variant: HopperVariant, rows: int, columns: int, tokens: int, sms: int
) -> Iterator[Schedule]:
    """The even split first. Then coarser ones, with fewer partial sums to add, and last none."""
    return split(rows, columns, ceil_div(tokens, variant.tokens), sms)


def split(rows: int, columns: int, token_tiles: int, sms: int) -> Iterator[Schedule]:
    at = offsets(rows, columns)
    tiles = at.row_tiles * token_tiles
    left = tiles % sms
    if left:
        max_blocks = min(sms, left * at.steps)
        # With a multiple of the tiles, no block works on two.
        multiples = range(2 * left, max_blocks, left)
        for blocks in (max_blocks, *multiples[:7], *multiples[7:][-1:]):
            yield Schedule(at.steps, token_tiles, tiles - left, left * at.steps, blocks)
    yield Schedule(at.steps, token_tiles, tiles, 0, 1)


def count_cycles(variant: HopperVariant, schedule: Schedule, sms: int) -> float:
    """A count, not a timing: the busiest block's weights, activations, partial sums and output."""
    steps, token_tiles, whole_tiles, split_steps, split_blocks = schedule
    rounds = ceil_div(whole_tiles, sms)
    step_cycles = max(
        MIN_STEP_CYCLES,
        2 * TILE_ROWS * TILE_COLUMNS * variant.tokens / FLOPS_PER_CYCLE,
        (PALETTE_TILE_BYTES + 2 * variant.tokens * TILE_COLUMNS) / L2_BYTES_PER_CYCLE,
    )
    busiest_steps = rounds * steps + ceil_div(split_steps, split_blocks)
    weight_bytes = (whole_tiles * steps + split_steps) // token_tiles * PALETTE_TILE_BYTES
    both = busiest_steps * step_cycles, weight_bytes / (sms * HBM_BYTES_PER_CYCLE)
    cycles = variant.matrices * (max(both) + UNHIDDEN_SHARE * min(both))

    sums_bytes = 4 * TILE_ROWS * variant.tokens * variant.matrices
    moved_bytes = (rounds + bool(split_steps)) * sums_bytes / 2
    if split_steps:
        # Unless cuts fall on the edges of tiles, a block ends one tile and begins another.
        ragged = split_blocks % schedule.split_tiles != 0
        owner = schedule.owner_of
        sharers = 1 + max(owner(s + steps - 1) - owner(s) for s in range(0, split_steps, steps))
        moved_bytes += (1 + ragged + sharers) * sums_bytes
        cycles += SPLIT_TAIL_CYCLES
    return cycles + moved_bytes / L2_BYTES_PER_CYCLE


@functools.lru_cache(maxsize=4096)
def choose(
    offered: tuple[HopperVariant, ...],
    rows: int,
    columns: int,
    tokens: int,
    sms: int,
    kernel: str = "auto",
) -> tuple[HopperVariant, Schedule]:
    """`kernel` fixes the variant, if one of that name is offered."""
    named = [variant for variant in offered if kernel in kernel_names(variant)]
    if named and kernel.endswith("-even"):
        return named[0], next(schedules(named[0], rows, columns, tokens, sms))
    variants = named or list(offered)
    if tokens <= MAX_TOKENS_IN_ONE_TILE:
        variants = [next((v for v in variants if v.tokens >= tokens), variants[-1])]
    candidates = ((v, s) for v in variants for s in schedules(v, rows, columns, tokens, sms))
    return min(candidates, key=lambda choice: count_cycles(choice[0], choice[1], sms))


def kernel_names(variant: HopperVariant) -> list[str]:
    """The names by which a plan can ask for it."""
    is_narrow = variant.tokens <= MAX_EVEN_TOKENS
    return [variant.kernel, f"{variant.kernel}-even"] if is_narrow else [variant.kernel]


def kernels_to_tune(offered: tuple[HopperVariant, ...], tokens: int) -> list[str]:
    """Every name of the two nearest widths."""
    widths = sorted({v.tokens for v in offered}, key=lambda width: abs(math.log(width / tokens)))
    return [name for v in offered if v.tokens in widths[:2] for name in kernel_names(v)]
