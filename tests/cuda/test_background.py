"""The schedule of side streams, under orders that are chosen to break it."""

import itertools
import random

import numpy as np
import pytest

from unweight.cuda import background, driver
from unweight.cuda.background import Job, Pass, SideStreams
from unweight.cuda.matmul import Matmul
from unweight.cuda.memory import Allocation
from unweight.cuda.selfcheck.trial import Trial

from samples import gaussian, with_outliers

MAIN = 0
HARD = (1, 2, 4)
IN_ORDER = [(layer, number) for layer in range(5) for number in range(2 if layer in HARD else 1)]
# Layer 2 is skipped while it decodes, layer 1 runs twice, and its matrices swap places.
JUMBLED = [(1, 1), (1, 0), (4, 1), (4, 0), (1, 0), (1, 0), (4, 0)]


class Model:
    def __init__(self, target):
        self.launcher, self.side_streams = target.launcher("hopper"), SideStreams(target.device)
        self.trials, self.layers = {}, {}
        for layer, number in IN_ORDER:
            # Unequal sizes, so that one layer's first matrix lies where another's last did.
            bits = with_outliers(16, 64 * (1 + (layer == 4)), seed=10 * layer + number)
            tile = ("palette", "exponent")[number] if layer in HARD else None
            trial = self.trials[layer, number] = Trial(self.launcher, bits, tile)
            if tile:
                self.layers.setdefault(layer, []).append(Job(trial.matrix, tile, 1))
        self.expected = {
            key: t.multiply(gaussian(1, t.bits.shape[1])) for key, t in self.trials.items()
        }

    def is_right(self, calls):
        device = self.launcher.device
        scratch = Allocation.upload(
            device, np.zeros(background.scratch_bytes(self.layers), np.uint8)
        )
        xs = {columns: Allocation.upload(device, gaussian(1, columns)) for columns in (64, 128)}
        outs = [Allocation.upload(device, np.zeros(16, np.uint16)) for _ in calls]
        run = Pass(self.launcher.huffman, self.side_streams, self.layers, scratch.address, MAIN)
        for (layer, number), out in zip(calls, outs, strict=True):
            matrix = self.trials[layer, number].matrix
            run.enter(layer)
            if layer in HARD:
                tile = self.layers[layer][number].tile
                high_parts = run.take(matrix, tile)
                assert high_parts
                matrix = matrix.with_high_parts(tile, high_parts)
            multiply = self.launcher.prepare(Matmul((matrix,), 1))
            multiply(xs[matrix.columns].address, [out.address], MAIN)
        run.end()
        # As an allocator may, give the scratch to someone else as soon as the pass has ended.
        device.call("cuMemsetD8Async", scratch.address, 0, scratch.size, MAIN)
        pairs = zip(calls, outs, strict=True)
        is_right = all(np.array_equal(out.download(), self.expected[k][0]) for k, out in pairs)
        return is_right and not scratch.download().any()

    def orders(self):
        """Every ranking of the streams, so that each starves and each runs ahead. Then chance."""
        for ranking in itertools.permutations(
            (MAIN, self.side_streams.early.handle, self.side_streams.last.handle)
        ):
            yield lambda ready, ranking=ranking: min(ready, key=ranking.index)
        yield from (random.Random(seed).choice for seed in range(2))


def outcomes(executor, model, calls):
    from ptx import Fault

    for executor.stand_in.streams.order in model.orders():
        try:
            yield model.is_right(calls)
        except Fault:
            yield False


@pytest.mark.parametrize("calls", [IN_ORDER, JUMBLED], ids=["in order", "jumbled"])
@pytest.mark.slow
def test_right_under_every_order(executor, calls):
    assert list(outcomes(executor, Model(executor), calls)) == [True] * 8


@pytest.mark.parametrize(
    ("removed", "calls"),
    [("free", IN_ORDER), ("ready", IN_ORDER), ("drain", JUMBLED)],
    ids=["free", "ready", "drain"],
)
def test_wrong_with_an_event_removed(executor, monkeypatch, removed, calls):
    model, wait, drain = Model(executor), driver.Event.wait, Pass._drain
    if removed == "drain":
        monkeypatch.setattr(
            Pass, "_drain", lambda s, slot: slot.unawaited.clear() or drain(s, slot)
        )
    else:
        kept = (lambda s: s == MAIN) if removed == "free" else (lambda s: s != MAIN)
        monkeypatch.setattr(
            driver.Event, "wait", lambda e, stream: kept(stream) and wait(e, stream)
        )
    assert not all(outcomes(executor, model, calls))


def test_decoding_runs_ahead_and_the_last_matrix_has_its_own_stream(executor):
    model = Model(executor)
    executor.stand_in.launches.clear()
    assert model.is_right(IN_ORDER)
    early, last = model.side_streams.early.handle, model.side_streams.last.handle
    streams = [stream for _, stream, _ in executor.stand_in.launches]
    assert streams == [early, last] * 2 + [MAIN] * 3 + [early, last] + [MAIN] * 5


@pytest.mark.gpu
@pytest.mark.parametrize("calls", [IN_ORDER, JUMBLED], ids=["in order", "jumbled"])
def test_on_a_gpu(gpu, calls):
    model = Model(gpu)
    assert all(model.is_right(calls) for _ in range(20))
