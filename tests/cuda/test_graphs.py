"""Models that decode by replaying a graph of our GPU kernels."""

import contextlib
import copy
import gc
import sys
import weakref

import pytest
import torch
import transformers
from torch._dynamo.backends.common import aot_autograd

import unweight
from unweight.cuda import selection
from unweight.integrations.transformers.decoder import graphs
from unweight.integrations.transformers.text.sequence import CachedSequence
from unweight.torch import backends
from unweight.torch.fusion.cuda_graph import Graph
from unweight.torch.fusion.qkv import with_fused_qkv

from engine_models import assert_near, make, prefill, step
from real_models import cut_down
from tensors import assert_same_bits, normal

TINY = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
TINY |= {"num_attention_heads": 4, "vocab_size": 16}
IDS = torch.randint(3, 16, (3, 45), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def forwards_during(work):
    """The result of `work`, and the names of the modules whose own `forward` it ran."""
    called = []

    def note(frame, event, argument):
        if frame.f_code.co_name == "forward":
            called.append(frame.f_code.co_qualname)

    before = sys.gettrace()
    sys.settrace(note)
    try:
        return work(), called
    finally:
        sys.settrace(before)


def generate_by_replay(dense, device, stand_in_graphs):
    """Compares ./bundle with `dense`, and returns the variants that its captured step launches."""
    model = unweight.from_pretrained("bundle", device_map=device)
    launched, prompt = selection.launcher_for(0).device.launched, [57, 260, 314]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = dense.generate(torch.tensor([prompt]), do_sample=False, **options)

    sequence = CachedSequence(model)
    logits = [sequence.step(prompt)]
    launched.clear()
    logits.append(sequence.step([int(logits[-1].argmax())]))
    last, forwards = forwards_during(lambda: sequence.step([int(logits[-1].argmax())]))
    assert not forwards and unweight.explain(model).path == "graph"
    assert [*sequence.tokens, int(last.argmax())] == expected.sequences[0].tolist()
    assert_near(torch.cat([*logits, last]).cpu(), torch.cat(expected.logits))
    assert not stand_in_graphs or (stand_in_graphs.captures, stand_in_graphs.replays) == (1, 2)
    return launched


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_a_real_model_replays_its_step(backend, real_model, cli, torch_device, stand_in_graphs):
    sizes = {"num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 64}
    dense = cut_down(real_model, cli, **sizes if stand_in_graphs else {})
    launched = generate_by_replay(dense, torch_device, stand_in_graphs)
    assert {name.partition("_")[0] for name in launched} == {"decode", "gated", "palette"}
    if stand_in_graphs:
        # q, k and v; o; gate and up; down; the head.
        one_step = [("gather", False), *[("matmul", True)] * 5]
        assert [(n, early) for n, _, early in stand_in_graphs.replayed_launches] == 2 * one_step


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_a_real_mixture_of_experts_replays_its_step(
    backend, real_moe, cli, torch_device, stand_in_graphs
):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"intermediate_size": 64, "num_local_experts": 8, "num_experts_per_tok": 2}
    # So narrow a layer adds little, and the embedding would hide any fault in it.
    dense = cut_down(real_moe, cli, **sizes, residual_multiplier=1.0, embedding_multiplier=1.0)
    launched = generate_by_replay(dense, torch_device, stand_in_graphs)
    kinds = {"gather", "matmul_t16", "grouped_gated_t16", "grouped_t16"}
    assert launched == {f"triton_{kind}" for kind in kinds}
    if stand_in_graphs:
        # The embedding; q, k and v; o; the experts' gate and up; their down; the head.
        one_step = ["decode", "matmul", "matmul", "grouped", "grouped", "matmul"]
        assert [name for name, _, _ in stand_in_graphs.replayed_launches] == 2 * one_step
    before = dense(IDS).logits
    dense.model.layers[0].block_sparse_moe.experts.down_proj.zero_()
    assert (dense(IDS).logits - before).norm() > 0.1 * before.norm()  # The experts count.


@pytest.mark.slow
@pytest.mark.usefixtures("probes")
@pytest.mark.parametrize(("family", "resident"), [("llama", "huffman"), ("granitemoe", "palette")])
def test_generate(family, resident, torch_device, stand_in_graphs):
    dense = make(family, **TINY)
    model = unweight.compress_model(copy.deepcopy(dense), resident).to(torch_device)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(IDS[:2, :2].to(torch_device), **options)
    assert unweight.explain(model).reason is None
    expected = dense.float()(output.sequences[:, :-1].cpu()).logits[:, 1:]
    assert_near(torch.stack(output.logits, 1).cpu(), expected)
    if stand_in_graphs:
        streams = {stream for _, stream, _ in stand_in_graphs.replayed_launches}
        assert stand_in_graphs.replays == 2 and len(streams) == (3 if resident == "huffman" else 1)


@pytest.mark.parametrize("target", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_replay_never_waits_for_the_gpu(torch_device):
    dense = make()
    model, ids = unweight.compress_model(copy.deepcopy(dense)).cuda(), IDS.cuda()
    cache = prefill(model, ids[:, :3])
    logits = [step(model, cache, ids[:, 3:4])]
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits += [step(model, cache, ids[:, at : at + 1]) for at in range(4, 45)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert unweight.explain(model).path == "graph"
    assert_near(torch.cat(logits, 1).cpu(), dense.float()(IDS).logits[:, 3:])


@pytest.mark.parametrize("fate", ["dropped", "failed", "broken"])
def test_one_graphs_end_harms_no_other(fate, torch_device, stand_in_graphs):
    """For so deep a product, cuBLAS splits the sum and uses its workspace."""
    x = normal(16, 32 if stand_in_graphs else 1 << 18).to(torch_device)
    runs = []

    def run():
        runs.append(x @ x.T)
        if len(runs) == 2 and fate == "failed":
            raise torch.OutOfMemoryError
        return runs[-1].sum().item() if len(runs) == 2 and fate == "broken" else None

    survivor = Graph(lambda: x @ x.T, torch_device)
    with contextlib.nullcontext() if fate == "dropped" else pytest.raises(RuntimeError):
        Graph(run, torch_device)
    gc.collect()
    later = Graph(lambda: x @ x.T, torch_device)
    if not stand_in_graphs:
        torch._C._cuda_clearCublasWorkspaces()  # As Inductor does around its own graphs.
        torch.cuda.empty_cache()
    for graph in (survivor, later):
        x.normal_()
        graph.replay()
        assert_near(graph.result, x.float() @ x.float().T)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_a_dropped_graph_gives_its_counters_back(torch_device, stand_in_graphs, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 1)
    model, released = unweight.compress_model(make(**TINY)), []
    monkeypatch.setattr(selection.launcher_for(0).workspaces, "release", released.append)
    for batch in (1, 2):
        cache = prefill(make(**TINY), IDS[:batch, :2])
        step(model, cache, IDS[:batch, 2:3])
    assert released == [0, 1] and stand_in_graphs.captures == 2


@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_q_k_and_v_share_a_launch_unless_one_differs(torch_device, target):
    attention = unweight.compress_model(make(**TINY)).model.layers[0].self_attn
    names, x = ("q_proj", "k_proj", "v_proj"), normal(2, 32)

    def launches(*inputs):
        fused = with_fused_qkv(attention)
        expected = [getattr(attention, n)(x) for n, x in zip(names, inputs, strict=True)]
        target.stand_in.launches.clear()
        for name, x, product in zip(names, inputs, expected, strict=True):
            assert_same_bits(getattr(fused, name)(x), product)
        return len(target.stand_in.launches)

    assert launches(x, x, x) == 1
    assert launches(x, -x, x) == 3
    attention.k_proj.register_forward_hook(lambda module, args, output: -output)
    assert launches(x, x, x) == 3
    attention.v_proj = torch.nn.Sequential(attention.v_proj)  # As an adapter wraps it.
    assert with_fused_qkv(attention) is attention


@pytest.mark.slow
@pytest.mark.parametrize("target", ["executor"], indirect=True)
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_step_has_static_payloads_and_keeps_no_tensor(torch_device, monkeypatch):
    """Inductor's graphs copy any other input on each step, and reject what stays in their pool."""
    model, traced, made = unweight.compress_model(make(**TINY), "huffman"), [], []

    def note(graph, inputs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        traced.append([i in static for i, x in enumerate(inputs) if x.dtype is torch.uint8])
        return graph

    def noted(prepared, size, allocate=backends.cuda._Prepared.allocate):
        address, scratch = allocate(prepared, size)
        made.append(weakref.ref(scratch))
        return address, scratch

    config = transformers.CompileConfig(fullgraph=True, backend=aot_autograd(fw_compiler=note))
    config.mode, config._compile_all_devices = None, True
    monkeypatch.setattr(backends.cuda._Prepared, "allocate", noted)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(
        IDS[:1, :2], cache_implementation="static", compile_config=config, **options
    )
    assert traced == [[True] * 9]  # The embedding, the layer's seven, and the head.
    assert made and not any(tensor() is not None for tensor in made)
    expected = make(**TINY).float()(output.sequences[:, :-1]).logits[:, 1:]
    assert_near(torch.stack(output.logits, 1), expected)


@pytest.mark.parametrize("target", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.usefixtures("fresh_compiler")
def test_reduce_overhead_with_a_static_cache(torch_device):
    model, counters = unweight.compress_model(make()).cuda(), torch._dynamo.utils.counters
    counters.clear()
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    config = transformers.CompileConfig(fullgraph=True, mode="reduce-overhead")
    output = model.generate(
        IDS[:1, :3].cuda(), cache_implementation="static", compile_config=config, **options
    )
    assert counters["stats"]["unique_graphs"] and not counters["inductor"]["cudagraph_skips"]
    expected = make().float()(output.sequences[:, :-1].cpu()).logits[:, 2:]
    assert_near(torch.stack(output.logits, 1).cpu(), expected)
