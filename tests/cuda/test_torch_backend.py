import copy
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import unweight
from unweight.cuda import selection
from unweight.torch import backends
from unweight.tuning import graphs

from samples import with_every_pattern, with_outliers
from tensors import assert_same_bits, dense_linear, normal

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
IDS = torch.tensor([[1, 50, 7, 150, 3]])


@pytest.fixture(params=["hopper", "triton"])
def backend(request, place, monkeypatch):
    place.launcher(request.param)
    monkeypatch.setenv("UNWEIGHT_BACKEND", request.param)
    return request.param


@pytest.fixture
def cpu_logits(cli):
    """Of a tiny random Llama, which is left in ./bundle."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=151,
        hidden_size=64,
        intermediate_size=140,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained("source")
    cli("compress", "source", "-o", "bundle")
    with torch.no_grad():
        return unweight.from_pretrained("bundle")(IDS).logits


@torch.no_grad()
def test_llama_gives_the_cpu_backends_logits(cpu_logits, backend, torch_device):
    model = unweight.from_pretrained("bundle", device_map=torch_device)
    assert model.lm_head.packed is model.model.embed_tokens.packed
    assert model.lm_head.packed.payload.dtype == backends.cuda.PAYLOAD_DTYPE
    assert selection.launcher_for(0).name == backend
    logits = model(IDS.to(torch_device)).logits.cpu()
    torch.testing.assert_close(logits, cpu_logits, atol=0.01, rtol=0.01)


@torch.no_grad()
def test_exact_logits_are_identical(cpu_logits, torch_device):
    model = unweight.from_pretrained("bundle", exact=True).to(torch_device)
    original = transformers.AutoModelForCausalLM.from_pretrained("source").to(torch_device)
    ids = IDS.to(torch_device)
    assert_same_bits(model(ids).logits, original(ids).logits)


def test_there_and_back(torch_device, monkeypatch):
    dense = dense_linear(with_every_pattern(600, 129))
    layer = unweight.Linear.from_linear(dense).to(torch_device)
    assert layer.packed.payload.dtype == backends.cuda.PAYLOAD_DTYPE
    monkeypatch.setitem(backends.BACKENDS, "cpu", backends.cpu)
    assert layer.cpu().packed.payload.dtype == backends.cpu.PAYLOAD_DTYPE
    assert_same_bits(layer.weight, dense.weight)


@pytest.fixture
def pair(torch_device):
    dense = dense_linear(with_outliers(131, 200), bias=True).to(torch_device).requires_grad_(False)
    return dense, unweight.Linear.from_linear(dense).to(torch_device)


def assert_near(actual, dense, x):
    expected = F.linear(x.float(), dense.weight.float(), dense.bias.float())
    assert actual.dtype == x.dtype and actual.is_contiguous()
    torch.testing.assert_close(actual.float(), expected, atol=1e-2, rtol=1e-2)


def test_any_input(pair, torch_device, monkeypatch):
    dense, layer = pair
    monkeypatch.setattr(selection.launcher_for(0), "most_fused_tokens", 8)
    on_device = normal(9, 401).to(torch_device)
    inputs = [on_device[0, 1:201], on_device[:3, :400:2], on_device[:0, :200], on_device[:, :200]]
    for x in (*inputs, inputs[0].float(), inputs[0].half()):
        assert_near(layer(x), dense, x)


@pytest.mark.parametrize("place", ["executor"], indirect=True)
def test_a_product_only_queues_work_and_starts_early_once_that_is_safe(pair, place):
    _, layer = pair
    place.stand_in.calls.clear()
    for _ in range(2):
        layer(normal(1, 200))
        layer(normal(1, 200))
        layer = copy.deepcopy(layer)
    assert place.stand_in.launches == [("matmul", 7, early) for early in (False, True, False, True)]
    assert not [c for c in place.stand_in.calls if c.startswith(("cuMem", "cuMod", "cuCtxSync"))]


@pytest.mark.parametrize("place", ["executor"], indirect=True)
def test_each_stream_and_graph_has_its_own_counters(pair, place):
    launcher, payload, addresses = selection.launcher_for(0), pair[1].packed.payload, []
    for stream, capture in [(1, 0), (2, 0), (1, 41), (1, 42), (1, 42), (1, 0)]:
        place.stand_in.capture = capture
        addresses.append(backends.cuda.Workspace(launcher, payload, stream).arrivals(96))
    assert [addresses.index(address) for address in addresses] == [0, 1, 2, 3, 3, 0]


@pytest.mark.parametrize("place", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_streams_and_graphs_with_no_synchronisation(backend, pair):
    dense, layer = pair
    x, graph = normal(3, 200).cuda(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            eager = layer(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_near(eager, dense, x)
    with torch.cuda.graph(graph):
        outs = [layer(x * scale) for scale in (1, 2, 4)]
    for _ in range(3):
        x.normal_()
        graph.replay()
        for scale, out in zip((1, 2, 4), outs, strict=True):
            assert_near(out, dense, x * scale)


@pytest.mark.parametrize("place", ["executor"], indirect=True)
def test_the_gpu_benchmarks_compute_the_right_things(torch_device, monkeypatch):
    def run_each(rivals):
        for run in rivals.values():
            run()
        return dict.fromkeys(rivals, 1.0)

    monkeypatch.setattr(graphs, "graph_seconds", run_each)
    layers, model = (runpy.run_path(BENCHMARKS / f"gpu_{n}.py") for n in ("layers", "model"))
    monkeypatch.setitem(layers["Rivals"].__init__.__globals__, "ROTATED_BYTES", 0)
    (result,) = layers["bench_layer"]((64, 32, 128), [3], torch_device)
    assert set(result["times_cublas"]) == {"cublas", "fused", "control"}
    assert result["relative_error"] < 3e-3
    (result,) = model["bench_model"](model["Sizes"](1, 64, 128, 4, 2, 100, 8), [2], torch_device)
    assert result["logits_relative_difference"] < 2e-2


def test_a_device_that_is_not_there(cli, cpu_logits, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "torch finds no GPU" in cli.error("generate", "bundle", "hello", "--device", "cuda")
    assert "must name one device" in cli.error("generate", "bundle", "hello", "--device", "gpu")
