"""When a decode step is replayed, and what it gives. tests/cuda has the same with our kernels."""

import copy
import functools
import gc
import pickle
import threading
import weakref
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import unweight
from unweight.integrations.transformers.decoder import graphs
from unweight.integrations.transformers.text.sequence import CachedSequence
from unweight.torch.fusion import cuda_graph

from engine_models import IDS, SETTINGS, assert_near, make, pair, prefill, step
from ptx.graphs import Address, Graphs
from tensors import assert_same_bits

pytestmark = pytest.mark.usefixtures("no_grad")
HYBRIDS = ["qwen3_5", "qwen3_5_moe"]


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(graphs, "MIN_CAPACITY", 16)
    return Graphs(monkeypatch)


def path_of(model):
    report = unweight.explain(model)
    return report.reason or report.path


def decode(model, cache, start, end, ids=IDS):
    return torch.cat([step(model, cache, ids[:, at : at + 1]) for at in range(start, end)], 1)


def run(model, start=3, end=5, ids=IDS):
    return decode(model, prefill(model, ids[:, :start]), start, end, ids)


@pytest.mark.parametrize("family", sorted(SETTINGS.keys() - HYBRIDS))
def test_each_family_past_its_window_and_its_first_capacity(family, gpu):
    model, dense = pair(family, experts_implementation="batched_mm")
    assert_near(run(model, 13, 19), dense(IDS[:, :19]).logits[:, 13:], share=0.8)
    assert (path_of(model), gpu.captures, gpu.replays) == ("graph", 2, 6)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_a_cache_comes_back_as_transformers_would_have_left_it(family):
    model, dense = pair(family)
    caches = [prefill(each, IDS[:, :9]) for each in (model, dense)]
    held = caches[0].layers[0].keys
    before = held.clone()
    for each, cache in zip((model, dense), caches, strict=True):
        decode(each, cache, 9, 14)
    assert caches[0].get_seq_length() == 14
    for cache in (copy.deepcopy(caches[0]), pickle.loads(pickle.dumps(caches[0])), caches[0]):
        for ours, theirs in zip(cache.layers, caches[1].layers, strict=True):
            assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
            assert_near(ours.values, theirs.values)
    assert_same_bits(held, before)
    assert_near(step(model, caches[0], IDS[:, 14:17]), dense(IDS[:, :17]).logits[:, 14:])


def test_caches_take_turns_in_one_graph(gpu):
    (model, dense), texts = pair(), (IDS, IDS.flip(1))
    poisoned = prefill(model, IDS[:, :12])
    poisoned.layers[0].values.fill_(torch.nan)
    assert step(model, poisoned, IDS[:, :1]).isnan().all()
    caches = [prefill(model, text[:, :3]) for text in texts]
    logits = [
        decode(model, cache, at, at + 2, text)
        for at in (3, 5)
        for cache, text in zip(caches, texts, strict=True)
    ]
    for which, text in enumerate(texts):
        assert_near(torch.cat(logits[which::2], 1), dense(text[:, :7]).logits[:, 3:])
    assert (gpu.captures, gpu.replays) == (1, 9)


def test_threads_share_a_graph(gpu):
    (model, dense), results = pair(), {}
    run(model)

    def work(shift):
        with torch.inference_mode():
            results[shift] = run(model, 3, 7, IDS.roll(shift, 1))

    threads = [threading.Thread(target=work, args=(shift,)) for shift in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for shift in range(3):
        assert_near(results[shift], dense(IDS.roll(shift, 1)[:, :7]).logits[:, 3:])
    assert (gpu.captures, gpu.replays) == (1, 14)


def test_generate_with_padding_and_then_without(gpu):
    model, dense = pair()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    for padding in ([0, 2, 4], [0, 0, 0]):
        mask = (torch.arange(9) >= torch.tensor(padding)[:, None]).long()
        output = model.generate(IDS[:, :6], attention_mask=mask[:, :6], **options)
        positions = (mask.cumsum(1) - 1).clamp(0)
        expected = dense(output.sequences[:, :-1], mask, positions).logits[:, 5:]
        assert_near(torch.stack(output.logits, 1), expected)
    assert (path_of(model), gpu.captures, gpu.replays) == ("graph", 1, 6)


def test_beam_search(gpu):
    model, dense = pair()
    options = {"max_new_tokens": 4, "num_beams": 3, "output_scores": True}
    options |= {"return_dict_in_generate": True, "length_penalty": 0.0}
    output = model.generate(IDS[:1, :5], **options)
    odds = dense(output.sequences[:, :-1]).logits[0, 4:].log_softmax(-1)
    expected = odds.gather(1, output.sequences[0, 5:, None]).sum()
    assert float(output.sequences_scores) == pytest.approx(float(expected), abs=0.1)
    assert (gpu.captures, gpu.replays) == (1, 3)


def test_our_own_loop_replays_the_head_too(gpu, monkeypatch):
    (model, dense), tokens = pair(), IDS[0].tolist()
    sequence = CachedSequence(model)
    with torch.inference_mode():
        sequence.step(tokens[:4])
        sequence.step([9])
        sequence.crop(4)
        monkeypatch.setattr(unweight.torch.weight.ops, "multiply", None)
        logits = torch.cat([sequence.step([token]) for token in tokens[4:7]])
    assert_near(logits, dense(IDS[:1, :7]).logits[0, 4:])
    assert (path_of(model), gpu.captures, gpu.replays) == ("graph", 1, 4)


def double(module, args, output):
    return 2 * output


def hook(model, patch):
    model.model.layers[1].self_attn.v_proj.register_forward_hook(double)


def patch_a_function(model, patch):
    patch.setattr(modeling_llama, "rotate_half", lambda x: x)


def add_an_adapter(model, patch):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model).eval()


def refill(model, patch):
    layers = model.model.layers
    layers[0].mlp.up_proj.weight.copy_(layers[1].mlp.up_proj.weight)


def replace_a_norm(model, patch):
    model.model.norm.weight.data = model.model.norm.weight.data.flip(0)


CHANGES = {
    "a hook": (hook, "layers.1.self_attn.v_proj has the forward hook double"),
    "a patch": (patch_a_function, "modeling_llama.rotate_half is patched"),
    "an adapter": (add_an_adapter, "layers.0.self_attn.v_proj is a peft.tuners.lora.layer.Linear"),
    "training": (lambda model, _: model.train(), "LlamaModel is in training mode"),
    "a refill": (refill, "graph"),
    "a write": (lambda model, _: model.model.layers[0].mlp.up_proj.weight.mul_(2), "graph"),
    "new memory": (replace_a_norm, "graph"),
    "a setting": (lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 1), "graph"),
    "a move": (lambda model, _: model.float(), "graph"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_drops_the_graph(name, gpu, monkeypatch, caplog):
    (model, dense), (change, path) = pair(), CHANGES[name]
    before = run(model)
    (graph,) = map(weakref.ref, gpu.live)
    for each in (model, dense):
        change(each, monkeypatch)
    after = run(model)
    assert_near(after, dense(IDS[:, :5]).logits[:, 3:])
    assert not torch.equal(after, before)
    assert (path_of(model), graph()) == (path, None)
    assert caplog.text.count(f"decodes without CUDA graphs, as {path}") == (path != "graph")


def test_the_graph_returns_once_the_hook_has_gone():
    model, _ = pair()
    handle = model.model.norm.register_forward_hook(double)
    run(model)
    handle.remove()
    model(IDS, output_hidden_states=True)
    run(model)
    assert path_of(model) == "graph"


def test_exact_runs_eagerly(gpu):
    dense = make()
    model = unweight.compress_model(copy.deepcopy(dense), exact=True)
    assert_same_bits(run(model), run(dense))
    assert (path_of(model), gpu.captures) == ("exact is set", 0)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"attn_implementation": "eager"}, "the attention is eager"),
        ("qwen3_5", {}, "the cache has a LinearAttentionLayer"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "frequencies"),
    ],
)
def test_a_model_that_cannot_be_captured(family, settings, reason, gpu):
    model, dense = pair(family, **settings)
    assert_near(run(model), dense(IDS[:, :5]).logits[:, 3:])
    assert reason in path_of(model) and not gpu.captures


def test_a_call_that_cannot_be_replayed(gpu):
    (model, dense), token = pair(), IDS[:, 3:4]
    expected = dense(IDS[:, :4]).logits[:, 3:]

    def reason(cache=None, **options):
        assert_near(step(model, cache or prefill(model, IDS[:, :3]), token, **options), expected)
        return path_of(model)

    assert reason(output_hidden_states=True) == "output_hidden_states is set"
    assert "mask" in reason(attention_mask=torch.ones(3, 1, 1, 4, dtype=torch.bool))
    static = transformers.StaticCache(config=model.config, max_cache_len=8)
    step(model, static, IDS[:, :3])
    assert reason(static) == "the cache is a StaticCache"
    with torch.enable_grad():
        assert reason() == "autograd is recording"
    with torch.cuda.stream(torch.cuda.Stream()):
        assert reason() == "the current stream is not the default one"
    assert not gpu.captures


def test_a_capture_that_fails_is_not_tried_again(gpu):
    (model, dense), gpu.failure = pair(), RuntimeError("CUDA error: out of memory\nSearch for it")
    assert_near(run(model, 3, 6), dense(IDS[:, :6]).logits[:, 3:])
    assert path_of(model) == "the capture failed (CUDA error: out of memory)"
    assert gpu.captures == 2  # The second is empty, and puts torch's generator right.
    assert gc.isenabled()


@pytest.mark.parametrize("fate", ["dropped", "evicted", "failed"])
def test_one_graphs_end_harms_no_other(fate, gpu, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    (model, _), (second, _) = pair(), pair()
    run(model, ids=IDS[:1])
    expected = run(model)
    run(second)
    if fate == "dropped":
        del second
    else:
        gpu.failure = RuntimeError("out of memory") if fate == "failed" else None
        run(model, ids=IDS[:2])
    gc.collect()
    captures = gpu.captures
    for survivor in [model] if fate == "dropped" else [model, second]:
        assert_same_bits(run(survivor), expected)
        assert path_of(survivor) == "graph"
    assert gpu.captures == captures


@pytest.mark.parametrize("family", ["llama", "gemma3", "phi3"])
def test_a_step_reads_each_cached_key_and_value_once(family, gpu):
    model, _ = pair(family)
    run(model)
    (graph,) = gpu.live
    uses = [
        (func.__name__, address)
        for func, (args, _, _) in graph.operators
        for address in tree_leaves(args)
        if isinstance(address, Address)
    ]
    caches = [a for name, a in uses if "index_copy" in name and a.tensor().shape[2:] == (16, 16)]
    assert len(caches) == 2 * model.config.num_hidden_layers
    for cache in caches:
        (_, _), (reader, read) = (use for use in uses if use[1].storage() is cache.storage())
        assert "scaled_dot_product" in reader and read.layout == cache.layout


def scale_by_length(attend, module, query, key, *args, **options):
    return attend(module, query * 8 / key.shape[2], key, *args, **options)


def scale_each_head(attend, module, query, *args, **options):
    scales = torch.arange(query.shape[1], dtype=query.dtype)[:, None, None]
    return attend(module, query * scales, *args, **options)


def hide_the_last_key(attend, module, query, key, value, mask, **options):
    parts = key[:, :, :-1], value[:, :, :-1], None if mask is None else mask[..., :-1]
    return attend(module, query, *parts, **options)


@pytest.mark.parametrize("change", [scale_by_length, scale_each_head, hide_the_last_key])
def test_a_later_attention_that_a_graph_would_get_wrong(change, gpu, monkeypatch):
    """A release of transformers is no patch, so only the probe can notice it."""
    monkeypatch.setattr(graphs, "patch_obstacle", lambda *_: None)
    later = functools.partial(change, ALL_ATTENTION_FUNCTIONS["sdpa"])
    monkeypatch.setitem(type(ALL_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", later)
    model, dense = pair()
    assert_near(run(model), run(dense), share=0.8)
    assert "step's attention differs" in path_of(model) and not gpu.replays


def test_a_later_norm_that_a_graph_would_get_wrong(gpu, monkeypatch):
    def later(self, x, forward=modeling_llama.LlamaRMSNorm.forward):
        return forward(self, x) + 0.1

    monkeypatch.setattr(graphs, "patch_obstacle", lambda *_: None)
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", later)
    model, _ = pair()
    run(model)
    assert "input_layernorm differs" in path_of(model) and not gpu.replays


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3"])
def test_a_layer_more_adds_no_mask_and_no_stock_rope(family, gpu):
    counts = []
    for layers in (1, 2):
        model = unweight.compress_model(make(family, num_hidden_layers=layers))
        run(model)
        (graph,) = gpu.live
        counts.append(Counter(func.overloadpacket.__name__ for func, _ in graph.operators))
        del model, graph
    added = counts[1] - counts[0]
    assert added["bmm"] == 2 and not {"neg", "cat", "where", "log"} & set(added)


def test_a_later_decoder_that_a_graph_would_get_wrong(gpu, monkeypatch):
    def later(self, *args, forward=modeling_llama.LlamaModel.forward, **kwargs):
        output = forward(self, *args, **kwargs)
        if (mask := kwargs.get("attention_mask")) is not None:
            output.last_hidden_state /= mask.shape[1]
        return output

    monkeypatch.setattr(graphs, "patch_obstacle", lambda *_: None)
    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", later)
    model, _ = pair()
    run(model)
    assert "last_hidden_state differs" in path_of(model) and not gpu.replays


@pytest.mark.parametrize(("family", "window"), [("llama", 14), ("qwen2", 6)])
def test_a_cache_whose_windows_the_models_masks_lack(family, window, gpu):
    model, dense = pair(family)
    logits = []
    for each in (model, dense):
        cache = transformers.DynamicCache()
        cache.layers += [DynamicSlidingWindowLayer(window), DynamicLayer()]
        step(each, cache, IDS[:, :3])
        logits.append(decode(each, cache, 3, 16))
    assert_near(*logits)
    assert "capture" in path_of(model) and not gpu.replays


def test_a_cache_passes_between_the_engine_and_a_graph(gpu, monkeypatch):
    model, dense = pair("gemma3")
    cache, logits, paths = prefill(model, IDS[:, :9]), [], []
    for at in range(9, 15):
        monkeypatch.setattr(cuda_graph, "is_gpu", lambda device, at=at: at % 2)
        logits.append(decode(model, cache, at, at + 1))
        paths.append(path_of(model))
    assert paths == 3 * ["graph", "native"]
    assert_near(torch.cat(logits, 1), dense(IDS[:, :15]).logits[:, 9:], share=0.8)


def test_a_capture_leaves_the_random_state_alone():
    model, _ = pair()
    before = torch.get_rng_state()
    run(model)
    assert path_of(model) == "graph" and torch.equal(torch.get_rng_state(), before)


def test_memory_is_bounded(gpu, monkeypatch):
    model, _ = pair()
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    for batch in (1, 2, 1, 3, 1):
        run(model, 3, 4, IDS[:batch])
    assert (gpu.captures, len(gpu.live)) == (3, 2)

    model, _ = pair()
    row_bytes = 16 * 2 * 2 * 2 * 16 * 2  # Tokens, layers, keys and values, heads, size, BF16.
    gpu.spare_bytes = 2 * row_bytes / graphs.MEMORY_SHARE
    for batch in (1, 2, 3):
        run(model, 3, 4, IDS[:batch])
    assert len(gpu.live) == 1 and "too much of the free memory" in path_of(model)


def test_the_model_is_still_a_plain_object(gpu):
    model, _ = pair()
    logits = run(model)
    CachedSequence(model).step([1, 2])
    assert type(model) is transformers.LlamaForCausalLM
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(run(twin), logits)
    del twin
    sequence = CachedSequence(model)
    sequence.step([1, 2]), sequence.step([3])
    weight = weakref.ref(model.model.layers[0].self_attn.q_proj.packed)
    gc.disable()
    try:
        del model, sequence
        assert weight() is None and not gpu.live
    finally:
        gc.enable()
