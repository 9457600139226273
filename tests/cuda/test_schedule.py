"""Counts from the schedule, on Llama 8B's shapes and an H100's SMs. None of this is a timing."""

import functools
from collections import Counter

import numpy as np
import pytest

from unweight.codec import palette
from unweight.cuda import schedule as model
from unweight.cuda.tiles import PALETTE_TILE_BYTES, offsets, pack_tiles
from unweight.cuda.variants import HOPPER_MATMULS, HOPPER_WAITING_MATMULS
from unweight.plans import KERNELS

from samples import gaussian

SMS = 132
SHAPES = [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336), (128256, 4096)]


def spans(schedule, block, blocks):
    """As Spans in schedule.cuh: each is a tile, its first step and its end."""
    steps, _, whole_tiles, split_steps, split_blocks = schedule
    yield from ((tile, 0, steps) for tile in range(block, whole_tiles, blocks))
    step, end = (min(b, split_blocks) * split_steps // split_blocks for b in (block, block + 1))
    while step < end:
        count = min(steps - step % steps, end - step)
        yield whole_tiles + step // steps, step % steps, step % steps + count
        step += count


def all_spans(schedule):
    return [list(spans(schedule, b, schedule.blocks(SMS))) for b in range(schedule.blocks(SMS))]


@functools.cache
def packed(columns):
    """The bytes of each tile of 1,024 rows with 1% of runs verbatim, and their size on disk."""
    bits = gaussian(1024, columns)
    bits.reshape(-1)[np.random.default_rng(0).integers(0, bits.size, bits.size // 6400)] = 0x0100
    payload, at = palette.pack(bits), offsets(*bits.shape)
    starts = pack_tiles(payload, *bits.shape)[at.side_starts :][: 4 * (8 * at.steps + 1)]
    return PALETTE_TILE_BYTES + 64 * np.diff(starts.view(np.uint32)).reshape(8, -1), payload.size


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
@pytest.mark.parametrize("tokens", [1, 8, 9, 16])
@pytest.mark.parametrize("is_even", [False, True])
def test_few_tokens_read_the_weights_once_and_evenly(rows, columns, tokens, is_even):
    kernel = f"t{8 if tokens <= 8 else 16}-even" if is_even else "auto"
    _, schedule = model.choose(HOPPER_MATMULS, rows, columns, tokens, SMS, kernel)
    tile_bytes, disk_bytes = packed(columns)
    # Besides its tiles, a span reads 64 bytes of tables and two words of the index for each step.
    read = [
        sum(64 + (tile_bytes[tile % 8, first:end] + 8).sum() for tile, first, end in block)
        for block in all_spans(schedule)
    ]
    assert schedule.token_tiles == 1
    assert 1 <= sum(read) / (disk_bytes * rows / 1024) <= 1.03
    if is_even:
        assert max(read) <= 1.05 * sum(read) / SMS


@pytest.mark.parametrize("tokens", [1, 16, 64])
def test_a_split_is_made_only_where_it_pays(tokens):
    gate, down = (model.choose(HOPPER_MATMULS, *shape, tokens, SMS)[1] for shape in SHAPES[2:4])
    assert (gate.blocks(SMS), gate.split_steps) == (112, 0)
    assert (down.blocks(SMS), down.split_tiles) == (128, 32)


def test_a_plan_can_name_every_kernel_that_is_tuned():
    offered = (*HOPPER_MATMULS, *HOPPER_WAITING_MATMULS)
    names = {name for tokens in range(1, 300) for name in model.kernels_to_tune(offered, tokens)}
    assert names == {name for name in KERNELS if name[1].isdigit()}
    assert len({model.choose(offered, *SHAPES[2], 8, SMS, name) for name in names}) == len(names)
    assert model.choose(offered, *SHAPES[2], 512, SMS)[0].overlaps


def recount(variant, schedule):
    """The cycles of the busiest block, span by span, where the launcher uses a closed form."""
    blocks, sums_bytes = all_spans(schedule), 4 * 128 * variant.tokens
    sharers = Counter(tile for block in blocks for tile, *_ in block)
    step_bytes = PALETTE_TILE_BYTES + 128 * variant.tokens
    step = max(model.MIN_STEP_CYCLES, 4 * variant.tokens, step_bytes / model.L2_BYTES_PER_CYCLE)
    total_steps = sum(end - first for block in blocks for _, first, end in block)
    from_hbm = (
        total_steps / schedule.token_tiles * PALETTE_TILE_BYTES / SMS / model.HBM_BYTES_PER_CYCLE
    )

    def cycles(block):
        shared = [sharers[tile] for tile, *_ in block if sharers[tile] > 1]
        outputs = len(block) - len(shared) + bool(shared)
        moved = sums_bytes * (len(shared) + max(shared, default=0) + outputs / 2)
        steps = sum(end - first for _, first, end in block)
        shorter, longer = sorted([steps * step, from_hbm])
        tail = moved / model.L2_BYTES_PER_CYCLE + bool(shared) * model.SPLIT_TAIL_CYCLES
        return longer + model.UNHIDDEN_SHARE * shorter + tail

    return max(map(cycles, blocks))


@pytest.mark.parametrize(("rows", "columns"), SHAPES[:4])
@pytest.mark.parametrize("tokens", [17, 32, 48, 64, 100, 128, 256, 300, 512, 1024, 2048])
def test_many_tokens_get_the_best_count(rows, columns, tokens):
    others = [
        (v, s) for v in HOPPER_MATMULS for s in model.schedules(v, rows, columns, tokens, SMS)
    ]
    best = min(recount(*other) for other in others)
    # The closed form puts every worst case in one block, so it can misrank a near tie.
    assert recount(*model.choose(HOPPER_MATMULS, rows, columns, tokens, SMS)) <= 1.03 * best


@pytest.mark.parametrize("shape", [(1, 1, 1), (300, 200, 9), (17000, 130, 300), (4096, 4096, 40)])
def test_every_schedule_takes_every_step_once(shape):
    at = offsets(*shape[:2])
    for variant in HOPPER_MATMULS:
        for schedule in model.schedules(variant, *shape, SMS):
            taken = [(t, s) for b in all_spans(schedule) for t, *ends in b for s in range(*ends)]
            tiles = range(at.row_tiles * schedule.token_tiles)
            assert sorted(taken) == [(t, s) for t in tiles for s in range(at.steps)]
            assert schedule.split_tiles < SMS and schedule.blocks(SMS) <= SMS
