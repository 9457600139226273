"""The Huffman decoder, and the pipelines that it feeds."""

import numpy as np
import pytest

from unweight.cuda.memory import Allocation
from unweight.cuda.selfcheck.trial import Trial, to_bits, to_floats
from unweight.cuda.tiles import pack_bits

from samples import EVERY_BF16, gaussian, with_outliers


def long_codes():
    """A row of weights that are all in the table and all rare: four of its codes pass 32 bits."""
    bits = gaussian(32, 4096)
    bits[5, :64] = bits[21, :64] = 0x3A00 - 0x0100 * (np.arange(64) % 2) - 0x0100
    return bits


MATRICES = {
    "one weight": gaussian(1, 1),
    "short last tile": with_outliers(147, 131),
    "three segments": with_outliers(17, 33 * 64 + 7),
    "every pattern": np.r_[gaussian(40, 250), np.resize(EVERY_BF16, (263, 250))],
    "constant": np.zeros((20, 200), np.uint16),
    "long codes": long_codes(),
}


@pytest.mark.parametrize("bits", MATRICES.values(), ids=MATRICES)
@pytest.mark.slow
def test_dense_output(target, bits):
    trial, indices = (
        Trial(target.launcher("triton"), bits, "palette"),
        np.array([len(bits) - 1, 0, 0]),
    )
    assert np.array_equal(trial.decode(), bits)
    assert np.array_equal(trial.decode(indices), bits[indices])


@pytest.mark.parametrize("sms", [0, 1, 2])
def test_it_keeps_to_its_sms_and_writes_every_byte(executor, sms):
    trial, outs = Trial(executor.launcher("hopper"), with_outliers(300, 130), "palette"), []
    for fill in (0, 255):
        out = Allocation.upload(
            executor.device, np.full(trial.matrix.high_part_bytes("palette"), fill, np.uint8)
        )
        trial.launcher.huffman.decode(trial.matrix, "palette", out.address, 0, sms)
        outs.append(out.download())
    assert np.array_equal(*outs)
    assert executor.stand_in.grids[-1] == (sms or 2 * executor.device.sms)


@pytest.mark.parametrize("index", [-1, 19])
def test_a_bad_index_traps(executor, index):
    from ptx import Fault

    with pytest.raises(Fault, match=r"^trap"):
        Trial(executor.launcher("hopper"), gaussian(19, 64), "palette").decode(np.array([index]))


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.slow
def test_every_pipeline_on_real_weights(target, backend, real_weights):
    bits = real_weights["model.layers.3.self_attn.k_proj.weight"]
    launcher, x = target.launcher(backend), to_bits(50 * to_floats(gaussian(5, bits.shape[1])))
    trials = [Trial(launcher, bits, tile) for tile in (None, *launcher.tiles)]
    for trial in trials:  # Direct, transcode and exponent.
        trial.check_product(x, None)
    for trial in trials[:2]:  # Full decode, from either form.
        assert np.array_equal(trial.decode(), bits)
    direct, *others = (trial.multiply(x) for trial in trials)
    assert all(np.array_equal(direct, other) for other in others)


def test_size_on_real_weights(real_weights):
    matrices = [
        bits for name, bits in real_weights.items() if ".layers.1" in name and "mlp" in name
    ]
    stored = sum(pack_bits(bits, "huffman").size for bits in matrices)
    assert 10.5 < 8 * stored / sum(bits.size for bits in matrices) <= 11.0
