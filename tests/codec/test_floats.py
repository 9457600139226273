"""Finding floats in untyped bytes, and casting between their types."""

import itertools

import numpy as np
import pytest
import torch

from unweight.codec import reference
from unweight.codec.casts import WIDTHS, cast
from unweight.codec.floats import BLOCK_BYTES, find_runs

from samples import DISTRIBUTIONS, EVERY_BF16, as_bytes, gaussian, widened

VALUES = np.random.default_rng(0).normal(0, 0.02, 50_000)
ARRAYS = {
    "BF16": ("BF16", gaussian(50_000)),
    "pruned": ("BF16", DISTRIBUTIONS["half pruned"](np.random.default_rng(0), 50_000)),
    "F16": ("F16", VALUES.astype(np.float16)),
    "F32": ("F32", VALUES.astype(np.float32)),
    "squares": ("F32", (VALUES**4).astype(np.float32)),
    "widened": ("F32", widened(gaussian(50_000))),
}


def joined(*parts):
    return np.frombuffer(b"".join(bytes(part) for part in parts), np.uint8)


@pytest.mark.parametrize("offset", range(4))
@pytest.mark.parametrize("case", ARRAYS)
def test_the_type_and_the_alignment_are_found(case, offset):
    dtype, array = ARRAYS[case]
    (run,) = (run for run in find_runs(joined(offset, array.tobytes())) if run.dtype != "U8")
    assert (run.dtype, run.span.start) == (dtype, offset % array.itemsize)
    assert run.span.stop == offset + array.nbytes


def test_each_tensor_gets_a_run():
    noise = np.random.default_rng(0).bytes(30_000)
    parts = [ARRAYS["BF16"][1].tobytes(), b"x", ARRAYS["F16"][1].tobytes(), noise]
    parts += [ARRAYS["F32"][1].tobytes(), bytes(50_000), VALUES.tobytes()]
    runs = find_runs(data := joined(*parts))
    assert np.array_equal(np.concatenate([data[run.span] for run in runs]), data)
    large = [run for run in runs if run.span.stop - run.span.start > BLOCK_BYTES]
    assert [run.dtype for run in large] == ["BF16", "F16", "U8", "F32", "F64"]
    starts = [0, 100_001, 200_001, 230_001, 480_001]
    assert np.allclose([run.span.start for run in large], starts, atol=BLOCK_BYTES + 4)


@pytest.mark.parametrize("size", [1, 7, BLOCK_BYTES, BLOCK_BYTES + 1, 5 * BLOCK_BYTES - 1])
def test_runs_tile_any_size(size):
    data = as_bytes(gaussian(9000))[1:][:size]
    runs = find_runs(data)
    assert np.array_equal(np.concatenate([data[run.span] for run in runs]), data)
    assert all(data[run.span].size % run.layout.width == 0 < data[run.span].size for run in runs)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(WIDTHS, 2)))
def test_casts_round_as_torch_and_the_reference_do(source, target):
    bits = EVERY_BF16
    if source == "F32":  # Ties of both narrower types, and their neighbours.
        low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
        bits = (bits.astype(np.uint32)[:, None] << 16 | low).ravel()
    data = as_bytes(bits).copy()
    found = cast(data, source, target).tobytes()
    assert np.array_equal(data, as_bytes(bits))
    assert found == reference.cast(data.tobytes(), source, target)
    types = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
    values = torch.from_numpy(data).view(types[source])
    expected = values.masked_fill(values.isnan(), 0).to(types[target])
    assert found == expected.view(torch.uint8).numpy().tobytes()
