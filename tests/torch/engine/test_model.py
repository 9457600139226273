"""The native model and its KV cache check all that they are given."""

import _thread
import signal
import threading
import time
from dataclasses import replace

import pytest
import torch

from unweight import _native
from unweight.torch.engine import kv_cache, spec
from unweight.torch.engine.model import NativeModel, Positions
from unweight.torch.engine.tensors import check_shareable, share

WIDTH = 8


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def linear(rows=WIDTH, columns=WIDTH, **rest):
    return spec.Linear(ones(rows, columns), **rest)


ATTENTION = spec.Attention((linear(), linear(4), linear(4)), linear(), 2, 1, 4, 0.5)
NET = spec.DeltaNet(
    (linear(16), linear(), linear(2), linear(2)),
    linear(),
    *(1, 2, 4, 4),
    *(ones(16, 1, 4), ones(2), ones(2)),
    spec.RmsNorm(ones(4), 1e-6),
)
MLP = spec.Mlp((linear(6), linear(6)), linear(WIDTH, 6), "silu")
LAYERS = [spec.LayerSpec(ATTENTION, MLP), spec.LayerSpec(NET, MLP)]


@pytest.mark.parametrize(
    ("block", "changes"),
    [
        (ATTENTION, {"heads": 4}),
        (ATTENTION, {"kv_heads": 0}),
        (ATTENTION, {"head_size": 1 << 63}),
        (ATTENTION, {"qkv": ()}),
        (ATTENTION, {"qkv": (linear(15),)}),
        (ATTENTION, {"is_gated": True}),
        (ATTENTION, {"key_norm": spec.RmsNorm(ones(3), 0.0)}),
        (ATTENTION, {"output": linear(bias=ones(7))}),
        (ATTENTION, {"output": linear(adapters=(spec.Lora(ones(2, 8), ones(8, 3), 1.0),))}),
        (NET, {"inputs": (linear(28),)}),
        (NET, {"conv_weight": ones(16, 1, 3)}),
        (NET, {"a_log": ones(1)}),
        (NET, {"norm": None}),
    ],
)
def test_parts_that_do_not_fit(block, changes):
    with pytest.raises(spec.Unsupported, match=r"in layer 2, .* has the wrong shape"):
        NativeModel([*LAYERS, spec.LayerSpec(replace(block, **changes), MLP)])


def test_a_final_norm_that_does_not_fit():
    with pytest.raises(spec.Unsupported, match="the final norm has the wrong shape"):
        NativeModel(LAYERS, spec.RmsNorm(ones(WIDTH - 1), 0.0))


def run(**changes):
    cache = _native.KvCache(1, 1, 4, 0, 0)
    given = {
        "hidden": ones(1, 3, WIDTH),
        "mask": torch.ones(1, 1, 3, 3, dtype=torch.bool),
        "cosines": ones(1, 3, 4),
        "padding": torch.ones(1, 3, dtype=torch.bool),
        "which": [0, 1],
        "cache": cache,
        "state": (ones(1, 16, 4), torch.ones(1, 2, 4, 4)),
    } | changes
    hidden, mask, cosines, padding, which, *states = given.values()
    positions = [Positions(mask, cosines, ones(1, 3, 4)), Positions(padding, None, None)]
    try:
        return NativeModel(LAYERS).run(hidden, positions, which, states)
    except spec.Unsupported:
        assert cache.end == 0
        raise


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden": ones(1, 3, 7)},
        {"hidden": ones(3, WIDTH)},
        {"hidden": ones(2, 3, WIDTH)},
        {"mask": torch.ones(1, 1, 3, 2, dtype=torch.bool)},
        {"cosines": None},
        {"cosines": ones(1, 2, 4)},
        {"padding": torch.ones(1, 2, dtype=torch.bool)},
        {"which": [0, 2]},
        {"cache": _native.KvCache(1, 1, 2, 0, 0)},
        {"cache": (ones(1), ones(1))},
        {"state": _native.KvCache(1, 1, 4, 0, 0)},
        {"state": (ones(1, 16, 3), torch.ones(1, 2, 4, 4))},
        {"state": (ones(1, 16, 4), ones(1, 2, 4, 4))},
    ],
)
def test_a_step_that_does_not_fit(changes):
    assert run().isfinite().all()
    with pytest.raises(spec.Unsupported):
        run(**changes)


@pytest.mark.parametrize("reads_the_cache", [False, True])
def test_ctrl_c_ends_a_long_step_between_layers(reads_the_cache):
    layers, tokens = 2000, 1024
    model = NativeModel([spec.LayerSpec(ATTENTION, MLP)] * layers)
    caches = [_native.KvCache(1, 1, 4, 0, 0) for _ in range(layers)]
    positions = [Positions(None, ones(1, tokens, 4), ones(1, tokens, 4))]

    def interrupt():
        deadline = time.monotonic() + 60
        while not caches[0].end and time.monotonic() < deadline:
            time.sleep(0.001)
        _thread.interrupt_main()

    def read_cache(*_):
        kv_cache.to_tensors(caches[0])

    before = signal.signal(
        signal.SIGINT, read_cache if reads_the_cache else signal.default_int_handler
    )
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(RuntimeError if reads_the_cache else KeyboardInterrupt):
            model.run(ones(1, tokens, WIDTH), positions, [0] * layers, caches)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (caches[0].end, caches[-1].end) == (tokens, 0)
    assert kv_cache.to_tensors(caches[0])[0].shape[2] == tokens and run().isfinite().all()


def test_a_tensor_whose_storage_was_freed():
    tensor = ones(8)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(spec.Unsupported, match="has no memory"):
        check_shareable(tensor, "it")


def test_the_kv_cache_keeps_every_bit():
    keys = torch.arange(2 * 3 * 521 * 21).short().view(2, 3, 521, 21)
    cache = kv_cache.from_tensors(keys.view(torch.bfloat16), (~keys).view(torch.bfloat16), 0, 600)
    cache.crop(100)
    cache.reorder([1, 0])
    assert (cache.begin, cache.end) == (79, 500)
    for actual, expected in zip(kv_cache.to_tensors(cache), (keys, ~keys), strict=True):
        assert torch.equal(actual.view(torch.int16), expected.flip(0)[:, :, :421])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda cache: cache.append(share(ones(2, 1, 3, 4)), share(ones(2, 1, 2, 4))),
        lambda cache: cache.append(share(ones(2, 1, 3, 4).float()), share(ones(2, 1, 3, 4))),
        lambda cache: cache.read(share(ones(2, 1, 3, 4)), share(ones(2, 1, 3, 4))),
        lambda cache: cache.reorder([0, 2]),
        lambda cache: cache.reorder([]),
        lambda cache: _native.KvCache(1 << 62, 4, 4, 0, 0),
    ],
)
def test_misuse_of_the_kv_cache(misuse):
    with pytest.raises(ValueError):
        misuse(_native.KvCache(2, 1, 4, 0, 0))
