"""A cache that the engine has filled behaves as transformers' own does."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

import unweight

from engine_models import IDS, assert_native, assert_near, make, pair, prefill, step

pytestmark = pytest.mark.usefixtures("no_grad")


def saved(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def states(cache):
    for layer in cache.layers:
        if hasattr(layer, "conv_states"):
            yield from (layer.conv_states[0], layer.recurrent_states[0])
        else:
            yield from (layer.keys, layer.values)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_it_holds_what_the_layers_would_leave(family):
    ours, stock = (prefill(model, IDS) for model in (pair(family)[0], make(family)))
    assert ours.get_mask_sizes(3, 1) == stock.get_mask_sizes(3, 1)
    assert [*map(int, map(ours.get_seq_length, (0, 1)))] == [45, 45]
    for actual, expected in zip(states(ours), states(stock), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert_near(actual.flatten(), expected.flatten().float())
    for actual, expected in zip(ours.layers, stock.layers, strict=True):
        assert (type(actual), vars(actual).keys()) == (type(expected), vars(expected).keys())


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, saved, lambda cache: pickle.loads(pickle.dumps(cache))],
    ids=["copy", "torch.save", "pickle"],
)
def test_a_copy_goes_its_own_way(family, duplicate):
    ours, dense = pair(family)
    cache = prefill(ours, IDS[:, :40])
    twin = duplicate(cache)
    step(ours, twin, IDS[:, :3])
    twin = duplicate(cache)
    for model, each in ((ours, cache), (make(family), twin)):
        assert_near(step(model, each, IDS[:, 40:42]), dense(IDS).logits[:, 40:42], 0.8)
    assert_native(ours)
    assert b"unweight" not in pickle.dumps(cache)


def test_copies_of_its_layers_and_tensors_are_not_written_over():
    ours, dense = pair()
    cache = prefill(ours, IDS[:, :10])
    shallow = copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    step(ours, cache, IDS[:, 10:12])
    step(ours, shallow, IDS[:, 30:33])
    rebuilt = transformers.DynamicCache(cache)
    for each in (cache, rebuilt):
        assert_near(step(ours, each, IDS[:, 12:13]), dense(IDS).logits[:, 12:13])


def scale_keys(cache):
    cache.layers[1].keys.mul_(0.2)


def replace_values(cache):
    cache.layers[0].values = -cache.layers[0].values


EDITS = {
    "crop": (lambda cache: cache.crop(-27), 3),
    "crop nothing": (lambda cache: cache.crop(0), 3),
    "crop all": (lambda cache: cache.crop(-500), 3),
    "reorder": (lambda cache: cache.reorder_cache(torch.tensor([2, 0, 0])), 3),
    "reorder to fewer": (lambda cache: cache.reorder_cache(torch.tensor([1])), 1),
    "select": (lambda cache: cache.batch_select_indices(torch.tensor([2, 1])), 2),
    "repeat": (lambda cache: cache.batch_repeat_interleave(2), 6),
    "reset": (lambda cache: cache.reset(), 3),
    "in place": (scale_keys, 3),
    "assign": (replace_values, 3),
}


@pytest.mark.parametrize(
    ("family", "edit"),
    [("llama", edit) for edit in EDITS]
    + [("mistral", edit) for edit in ("reorder", "select", "assign")]
    + [("qwen3_5", edit) for edit in ("reorder", "reset")],
)
def test_edits(family, edit):
    (ours, dense), (change, batch) = pair(family), EDITS[edit]
    logits = []
    for model in (ours, dense):
        change(cache := prefill(model, IDS.repeat(1, 2)))
        parts = IDS.repeat(2, 1)[:batch, :4].split([1, 3], dim=1)
        logits.append(torch.cat([step(model, cache, part) for part in parts], 1))
    assert_native(ours)
    assert_near(*logits)


def test_a_window_that_has_moved_cannot_be_cropped():
    for model in pair("mistral"):
        with pytest.raises((RuntimeError, ValueError), match="crop"):
            prefill(model, IDS).crop(-2)


@pytest.mark.parametrize(
    ("family", "options", "path"),
    [
        ("llama", {"num_beams": 3}, "native"),
        ("qwen3_5", {"num_beams": 3}, "native"),
        ("llama", {"prompt_lookup_num_tokens": 3}, "native"),
        ("llama", {"use_cache": False}, "native"),
        ("llama", {"cache_implementation": "static"}, "layers"),
    ],
)
def test_ways_to_generate(family, options, path):
    options = options | {"max_new_tokens": 4, "output_logits": True}
    models, prompt = pair(family), IDS[:1, :6].repeat(1, 2)
    ours, theirs = (m.generate(prompt, return_dict_in_generate=True, **options) for m in models)
    assert unweight.explain(models[0]).path == path
    assert_near(torch.stack(ours.logits[:2]), torch.stack(theirs.logits[:2]))


@pytest.mark.parametrize(
    ("family", "other"),
    [
        ("llama", {"num_key_value_heads": 1}),
        ("llama", {"head_dim": 8}),
        ("qwen3_5", {"linear_value_head_dim": 8}),
    ],
)
def test_another_models_cache_raises_as_it_does_in_the_dense_model(family, other):
    for model, small in zip(pair(family), pair(family, **other), strict=True):
        with pytest.raises(RuntimeError):
            step(model, prefill(small, IDS), IDS[:, :1])
        with pytest.raises(RuntimeError):
            step(model, prefill(model, IDS[:2]), IDS[:, :1])


@pytest.mark.parametrize("kind", [transformers.DynamicCache, transformers.cache_utils.DynamicLayer])
def test_a_patched_update_is_called(kind):
    (ours, dense), update = pair(), kind.update

    def halve_values(self, keys, values, *args, **kwargs):
        return update(self, keys, values / 2, *args, **kwargs)

    caches = [prefill(model, IDS[:, :5]) for model in (ours, dense)]
    with mock.patch.object(kind, "update", halve_values):
        assert_near(step(ours, caches[0], IDS[:, 5:]), step(dense, caches[1], IDS[:, 5:]), 0.9)
    assert unweight.explain(ours).reason == f"{kind.__name__}.update is patched"


@pytest.mark.parametrize("flag", ["record_past", "a_later_mode"])
def test_a_layer_in_a_mode_that_the_engine_does_not_know(flag):
    ours, dense = pair("mistral")
    cache = prefill(ours, IDS[:, :5])
    setattr(cache.layers[1], flag, True)
    assert_near(step(ours, cache, IDS[:, 5:6]), dense(IDS[:, :6]).logits[:, 5:])
    assert unweight.explain(ours).reason == f"a layer of the cache has {flag} set"


def test_threads_continue_copies_of_one_prefix():
    ours, _ = pair("gemma3")
    expected = step(ours, prefill(ours, IDS[:, :40]), IDS[:, 40:])
    cache = prefill(ours, IDS[:, :40])
    go_on = torch.no_grad()(lambda _: step(ours, copy.deepcopy(cache), IDS[:, 40:]))
    with ThreadPoolExecutor(8) as pool:
        assert all(torch.equal(logits, expected) for logits in pool.map(go_on, range(16)))
