import numpy as np
import pytest

from unweight.cuda.driver import Device
from unweight.cuda.hopper import Hopper
from unweight.cuda.memory import Allocation
from unweight.cuda.schedule import Schedule, schedules
from unweight.cuda.selfcheck import checks
from unweight.cuda.selfcheck.trial import Trial, to_bits
from unweight.cuda.tiles import dense_tiles, offsets
from unweight.cuda.variants import HOPPER_MATMULS, ROUTER, TRITON_MATMULS, VARIANTS, HopperVariant

from samples import EVERY_BF16, gaussian, with_outliers

MATMULS = pytest.mark.parametrize(
    "variant", [*HOPPER_MATMULS, *TRITON_MATMULS], ids=lambda v: v.name
)
BACKENDS = pytest.mark.parametrize("backend", ["hopper", "triton"])


def trial_for(target, variant, bits):
    return Trial(
        target.launcher("hopper" if isinstance(variant, HopperVariant) else "triton"), bits
    )


def forcing(variant, bits, tokens, sms=3):
    if not isinstance(variant, HopperVariant):
        return (variant,)
    return variant, next(schedules(variant, *bits.shape, tokens, sms))


def with_rare_edges(rows, columns):
    """A rare exponent in each corner of each tile, and large enough to show if it is lost."""
    bits = with_outliers(rows, columns)
    edge_rows = [r for r in range(rows) if r % 128 in (0, 127) or r == rows - 1]
    edge_columns = [c for c in range(columns) if c % 64 in (0, 63) or c == columns - 1]
    shape = len(edge_rows), len(edge_columns)
    rare = np.random.default_rng(0).integers(0x4000, 0x4400, shape) | 0x8000 * (
        np.arange(shape[1]) % 2
    )
    bits[np.ix_(edge_rows, edge_columns)] = rare
    return bits


@pytest.mark.parametrize(
    ("backend", "variant"),
    [pytest.param(b, v, id=f"{b}-{v.name}") for b in VARIANTS for v in VARIANTS[b]],
)
@pytest.mark.slow
def test_the_selfcheck_passes(target, backend, variant):
    """It has each matmul wrap its ring over ragged matrices, split and whole, early and not."""
    target.launcher(backend, ())
    assert checks.judge(target.device, backend, variant) == (True, "passed", True)


@pytest.mark.parametrize("capability", [80, 89, 120])
def test_the_router_as_other_cards_compile_it(stand_in, capability):
    stand_in.capability = capability
    assert checks.judge(Device(0), "triton", ROUTER).reason == "passed"


@MATMULS
@pytest.mark.slow
def test_rare_exponents_at_tile_edges_and_several_token_tiles(target, variant):
    bits, tokens = with_rare_edges(129, 131), variant.tokens + 1
    x = gaussian(tokens, 131)
    trial_for(target, variant, bits).check_product(x, None, forcing(variant, bits, tokens))


@MATMULS
@pytest.mark.slow
def test_identity_returns_finite_weights_exactly(target, variant):
    """All of them where tiles are wide, and a spread elsewhere. A sum turns -0 into 0."""
    finite = EVERY_BF16[(EVERY_BF16 >> 7 & 255 != 255) & (EVERY_BF16 != 0x8000)]
    chosen = finite if variant.tokens >= 64 else finite[::17]
    bits = np.r_[np.resize(chosen, (-(-chosen.size // 64), 64)), gaussian(68, 64)]
    identity = to_bits(np.eye(64))
    out = trial_for(target, variant, bits).multiply(identity, forcing(variant, bits, 64))
    assert np.array_equal(out.T, bits)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_warp_schedules_give_the_same_bits(executor, seed):
    """Block 1 ends one tile and begins the next, and every ring wraps."""
    bits, x = with_rare_edges(256, 64 * 11), gaussian(5, 64 * 11)
    trial, choice = Trial(executor.launcher("hopper"), bits), forcing(HOPPER_MATMULS[0], bits, 5)
    assert choice[1] == Schedule(11, 1, 0, 22, 3)
    executor.stand_in.rng.seed(seed)
    trial.check_product(x, gaussian(256), choice, runs=2)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_overlapping_ends_well_after_any_number_of_steps(target, steps):
    """One block has two spans, so the second starts on a ring that the first has used."""
    variant = HOPPER_MATMULS[0]._replace(overlaps=True, stages=4)
    trial = Trial(target.launcher("hopper", [variant]), with_outliers(130, 64 * steps))
    trial.check_product(
        gaussian(3, 64 * steps), None, (variant, Schedule(steps, 1, 0, 2 * steps, 1))
    )


@BACKENDS
@pytest.mark.parametrize(("rows", "columns", "tokens"), [(1, 1, 1), (3, 70, 2), (520, 129, 17)])
@pytest.mark.slow
def test_default_choice_on_ragged_shapes(target, backend, rows, columns, tokens):
    trial = Trial(target.launcher(backend), with_outliers(rows, columns))
    trial.check_product(gaussian(tokens, columns), gaussian(rows))
    assert np.array_equal(trial.decode(), trial.bits)


@BACKENDS
def test_decode_returns_every_bit_pattern(target, backend):
    bits = np.r_[gaussian(40, 250), np.resize(EVERY_BF16, (263, 250))]
    assert np.array_equal(Trial(target.launcher(backend), bits).decode(), bits)


@BACKENDS
def test_gather_from_long_rows(target, backend):
    bits, indices = with_outliers(19, 4200), np.array([18, 0, 7])
    assert np.array_equal(Trial(target.launcher(backend), bits).decode(indices), bits[indices])


@BACKENDS
@pytest.mark.parametrize("index", [-1, 19, 1 << 32])
def test_a_bad_index_traps(executor, backend, index):
    from ptx import Fault

    with pytest.raises(Fault, match=r"^trap"):
        Trial(executor.launcher(backend), gaussian(19, 64)).decode(np.array([index]))


@BACKENDS
def test_a_nan_stays_in_its_row(target, backend):
    bits = gaussian(20, 70)
    bits[4, 69], bits[7, 0] = 0x7FC0, 0x7F80
    out = Trial(target.launcher(backend), bits).multiply(to_bits(np.ones((1, 70))))[0]
    assert np.flatnonzero(out & 0x7F80 == 0x7F80).tolist() == [4, 7]
    assert out[7] == 0x7F80


@pytest.mark.parametrize("variant", HOPPER_MATMULS, ids=lambda v: v.name)
@pytest.mark.slow
def test_the_control_multiplies_uncompressed_tiles(target, variant):
    bits, control = gaussian(130, 130), variant._replace(tile="dense")
    trial = Trial(target.launcher("hopper"), bits)
    trial.launcher = Hopper(target.device, (control,))
    tiles = Allocation.upload(target.device, dense_tiles(bits))
    trial.tiled = trial.matrix._replace(address=tiles.address, tile="dense")
    trial.check_product(gaussian(3, 130), None, forcing(control, bits, 3))


def test_each_weight_byte_is_copied_once(executor):
    bits = with_outliers(384, 640)
    trial = Trial(executor.launcher("hopper"), bits)
    trial.multiply(gaussian(16, 640))
    region, _ = executor.stand_in.memory.find(np.array([trial.packed.address]), 1)
    at = offsets(*bits.shape)
    side_bytes = (trial.packed.size - at.side) // 64 * 64
    assert region.bytes_copied == at.tables + trial.matrix.high_part_bytes("palette") + side_bytes


@pytest.mark.gpu
@BACKENDS
@pytest.mark.parametrize("shape", [(1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)])
def test_llama_shapes(gpu, backend, shape):
    trial = Trial(gpu.launcher(backend), with_outliers(*shape))
    for tokens in (1, 16, 70, 600):
        trial.check_product(gaussian(tokens, shape[1]), None, runs=20)
