"""Prepared launches, and the memory and driver calls around them."""

import gc

import numpy as np
import pytest

from unweight.cuda.matmul import Matmul
from unweight.cuda.memory import Allocation
from unweight.cuda.selfcheck.trial import Trial, check_products, poisoned
from unweight.cuda.tiles import TiledMatrix
from unweight.cuda.workspace import MAX_KEPT_BYTES

from ptx import Fault
from samples import gaussian, with_outliers

MATRIX = TiledMatrix(256, 128, 64)


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_q_k_and_v_together(target, backend, tokens):
    launcher = target.launcher(backend)
    trials = [Trial(launcher, with_outliers(rows, 136, seed=rows)) for rows in (260, 33, 34)]
    check_products(trials, gaussian(tokens, 136), [None, gaussian(33), gaussian(34)])
    if target.stand_in:
        assert len(target.stand_in.launches) == 1


@pytest.mark.parametrize(
    ("matmul", "message"),
    [
        (Matmul((), 1), "1 to 3 matrices"),
        (Matmul((MATRIX,) * 4, 1), "1 to 3 matrices"),
        (Matmul((MATRIX,) * 2, 1, (0,)), "a bias for each"),
        (Matmul((MATRIX, MATRIX._replace(columns=128)), 1), "agree in columns"),
        (Matmul((MATRIX,), 0), "empty"),
        (Matmul((MATRIX._replace(resident="huffman"),), 1), "decoded first"),
        (Matmul((MATRIX, MATRIX._replace(rows=2)), 1, is_gated=True), "of one shape"),
    ],
)
def test_a_matmul_that_no_launch_can_serve(executor, matmul, message):
    with pytest.raises(ValueError, match=message):
        executor.launcher("hopper", ()).prepare(matmul)


def test_a_repeated_call_asks_the_driver_only_to_launch(executor):
    launcher, device = executor.launcher("hopper"), executor.device
    trial = Trial(launcher, gaussian(16, 640))
    x, outs = Allocation.upload(device, gaussian(1, 640)), [poisoned(device, 1, 16) for _ in "ab"]
    with device.current():
        for out in outs:
            executor.stand_in.calls.clear()
            launcher.prepare(Matmul((trial.matrix,), 1))(x.address, [out.address], 0)
        assert executor.stand_in.calls == ["cuCtxGetCurrent", "cuLaunchKernelEx"]
    assert launcher.prepare.cache_info().misses == 1
    assert np.array_equal(*(out.download() for out in outs))


def test_each_stream_and_graph_has_its_own_counters(executor):
    workspaces, addresses = executor.launcher("hopper", ()).workspaces, []
    for stream, capture in [(5, 0), (6, 0), (5, 41), (5, 42), (5, 42), (5, 0), (5, 43)]:
        executor.stand_in.capture = capture
        if capture == 43:
            workspaces.release(41)
        addresses.append(workspaces.take(stream, 96, None)[1])
    assert [addresses.index(address) for address in addresses] == [0, 1, 2, 3, 3, 0, 2]


@pytest.mark.parametrize(
    ("capture", "size", "is_callers"),
    [(0, 96, False), (7, 96, True), (0, MAX_KEPT_BYTES + 1, True)],
)
def test_whose_partial_sums(executor, capture, size, is_callers):
    workspaces = executor.launcher("hopper", ()).workspaces
    executor.stand_in.capture = capture
    assert (workspaces.take(5, size, lambda size: (64, None))[0] == 64) == is_callers


def test_memory_dropped_during_a_capture_is_freed_after_it(executor):
    memory, stand_in = Allocation(executor.device, 64), executor.stand_in
    stand_in.capture = 1
    stand_in.calls.clear()
    del memory
    gc.collect()
    assert not [call for call in stand_in.calls if call.startswith(("cuMem", "cuCtxSync"))]
    with pytest.raises(Fault, match="breaks a capture"):
        executor.device.synchronize()
    stand_in.capture = 0
    kept = Allocation.upload(executor.device, gaussian(4))
    assert [region.address for region in stand_in.memory.regions] == [kept.address]


def test_kernels_that_share_an_sm_ask_for_its_largest_carve_out(executor):
    executor.launcher("hopper")
    assert executor.stand_in.carve_outs == {"matmul": 100, "to_codes": 100, "to_high_bytes": 100}
