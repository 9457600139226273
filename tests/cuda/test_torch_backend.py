import copy
import pickle
import runpy
import tomllib
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import unweight
from unweight.cuda import selection
from unweight.plans import Choice, Setting
from unweight.torch import backends
from unweight.torch.loading import planning
from unweight.tuning import graphs
from unweight.tuning.budget import Footprint

from conformance import Conformance
from samples import with_every_pattern, with_outliers
from tensors import assert_same_bits, dense_linear, normal, save_llama

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
IDS = torch.tensor([[1, 50, 7, 150, 3]])


@pytest.mark.slow
class TestConformance(Conformance):
    @pytest.fixture
    def device(self, backend, torch_device):
        return torch_device

    @pytest.fixture
    def is_emulated(self, target):
        return target.stand_in is not None


@pytest.mark.parametrize("target", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
class TestStockOperators(Conformance):
    @pytest.fixture
    def backend(self, monkeypatch):
        monkeypatch.setenv("UNWEIGHT_BACKEND", "stock")
        monkeypatch.setattr(backends.selection, "_chosen", {})
        return "stock"

    @pytest.fixture
    def device(self, backend, torch_device):
        return torch_device

    @torch.no_grad()
    def test_a_product_never_waits(self, device, monkeypatch):
        monkeypatch.setattr(backends.slices, "SLICE_WEIGHTS", 4096)
        dense = dense_linear(with_outliers(131, 200), bias=True).to(device)
        layer, x = unweight.Linear.from_linear(dense), normal(3, 200).to(device)
        rows = torch.tensor([130, 0], device=device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            out, looked_up = layer(x), F.embedding(rows, layer.weight)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_near(out, dense, x)
        assert_same_bits(looked_up, dense.weight[rows])

    @torch.no_grad()
    def test_a_model_generates(self, cpu_logits, device):
        model = unweight.from_pretrained("bundle", device_map=device)
        torch.testing.assert_close(
            model(IDS.to(device)).logits.cpu(), cpu_logits, atol=0.01, rtol=0.01
        )
        assert model.generate(IDS.to(device), min_new_tokens=3, max_new_tokens=3).shape == (1, 8)
        assert (unweight.explain(model).backend, unweight.explain(model).path) == (
            "stock",
            "layers",
        )


@pytest.fixture
def cpu_logits(cli):
    """Of a tiny random Llama, which is left in ./bundle."""
    save_llama("source")
    cli("compress", "source", "-o", "bundle")
    with torch.no_grad():
        return unweight.from_pretrained("bundle")(IDS).logits


@torch.no_grad()
@pytest.mark.slow
def test_llama_gives_the_cpu_backends_logits(cpu_logits, backend, resident, torch_device):
    model = unweight.from_pretrained("bundle", resident, device_map=torch_device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.packed.format == ("cuda", resident)
    assert selection.launcher_for(0).name == backend
    logits = model(IDS.to(torch_device)).logits.cpu()
    torch.testing.assert_close(logits, cpu_logits, atol=0.01, rtol=0.01)


@torch.no_grad()
def test_exact_logits_are_identical(cpu_logits, resident, torch_device):
    model = unweight.from_pretrained("bundle", resident, exact=True).to(torch_device)
    original = transformers.AutoModelForCausalLM.from_pretrained("source").to(torch_device)
    ids = IDS.to(torch_device)
    assert_same_bits(model(ids).logits, original(ids).logits)


def test_there_and_back(torch_device, resident, monkeypatch):
    dense = dense_linear(with_every_pattern(600, 129))
    layer = unweight.Linear.from_linear(dense, resident).to(torch_device)
    assert layer.packed.format == ("cuda", resident)
    monkeypatch.setitem(backends.BACKENDS, "cpu", backends.cpu)
    assert layer.cpu().packed.format == ("cpu", resident)
    assert_same_bits(layer.weight, dense.weight)


def test_offloading_moves_bytes_and_never_repacks(torch_device, resident, monkeypatch):
    dense = dense_linear(with_outliers(16, 16)).to(torch_device)
    layer = unweight.Linear.from_linear(dense, resident).to(torch_device)
    x, before = normal(1, 16).to(torch_device), layer.packed
    expected = layer(x)
    monkeypatch.setattr(backends.cpu, "pack", None)
    monkeypatch.setattr(backends.cuda, "repack", None)
    for _ in range(2):
        # With only the executor, `cpu` means the host for as long as this lasts.
        with mock.patch.dict(backends.BACKENDS, cpu=backends.cpu):
            on_host = layer.weight.to("cpu", copy=True)
        assert on_host.packed.format == ("cuda", resident)
        layer.weight = nn.Parameter(on_host.to(torch_device, copy=True), requires_grad=False)
        assert_same_bits(layer(x), expected)
    assert torch.equal(layer.packed.payloads[0], before.payloads[0])


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        pairs = (
            [dense_linear(with_outliers(16, 16, seed=2 * i + j)) for j in range(2)]
            for i in range(4)
        )
        self.layers = nn.ModuleList(nn.Sequential(*pair) for pair in pairs)

    def forward(self, x, order):
        return torch.stack([self.layers[i](x) for i in order])


@pytest.fixture
def stacks(torch_device):
    """A stack of hard layers with one easy one, and the same with all easy."""
    easy = unweight.compress_model(Stack())
    mixed = Stack()
    unweight.compress_model(mixed.layers[1])
    unweight.compress_model(mixed, "huffman")
    mixed.layers[2][0].choices = ((2, Choice("exponent", "t16", 1)),)
    return mixed.to(torch_device), easy.to(torch_device)


@torch.no_grad()
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 0, 0, 2, 1, 2), (0,)])
def test_hard_layers_in_any_order(stacks, torch_device, target, order):
    mixed, easy = stacks
    x = normal(2, 16).to(torch_device)
    expected = easy(x, order)
    if stand_in := target.stand_in:
        stand_in.streams.order, stand_in.streams.watched = (
            min,
            7,
        )  # Side streams run only if awaited.
        stand_in.launches.clear()
    assert_same_bits(copy.deepcopy(mixed)(x, order), expected)
    if stand_in:
        assert {stream == 7 for name, stream, _ in stand_in.launches if name != "matmul"} == {False}
        assert stand_in.streams.is_idle
    assert_same_bits(mixed.layers[order[0]](x), expected[0])  # Outside a pass it decodes in line.


@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_a_pass_that_fails_leaves_nothing_running(stacks, target):
    target.stand_in.streams.order, target.stand_in.streams.watched = min, 7
    with torch.no_grad(), pytest.raises(IndexError):
        stacks[0](normal(2, 16), (0, 9))
    assert target.stand_in.streams.is_idle


@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_the_budget_counts_the_slots_that_a_pass_takes(stacks, torch_device):
    mixed, _ = stacks
    choices = {Setting("layers.*.0", "huffman"): Choice("exponent")}
    planning.set_choices(planning.linears_by_setting(mixed), {2: choices})
    sizes = []
    mixed.layers[3].register_forward_hook(
        lambda *_: sizes.append(backends.prefetch._thread.run._scratch.nbytes)
    )
    with torch.no_grad():
        mixed(normal(2, 16), range(4))
    hard = ("layers.0", "layers.2", "layers.3")
    assert sizes == [Footprint(mixed, torch_device).scratch_bytes(hard, 2, choices)]


@pytest.mark.parametrize("target", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@torch.no_grad()
def test_background_decoding_in_a_graph(stacks):
    (mixed, easy), x, graph = stacks, normal(2, 16).cuda(), torch.cuda.CUDAGraph()
    mixed(x, range(4))
    with torch.cuda.graph(graph):
        out = mixed(x, range(4))
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same_bits(out, easy(x, range(4)))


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
    monkeypatch.setattr(selection.launcher_for(0), "max_fused_tokens", 8)
    on_device = normal(9, 401).to(torch_device)
    inputs = [on_device[0, 1:201], on_device[:3, :400:2], on_device[:0, :200], on_device[:, :200]]
    for x in (*inputs, inputs[0].float(), inputs[0].half()):
        assert_near(layer(x), dense, x)


@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_a_product_only_queues_work_and_starts_early_once_that_is_safe(pair, target):
    _, layer = pair
    selection.launcher_for(0).workspaces.take(7, 1 << 20, None)  # Made once for each stream.
    target.stand_in.calls.clear()
    for _ in range(2):
        layer(normal(1, 200))
        layer(normal(1, 200))
        layer = pickle.loads(pickle.dumps(layer))
    assert target.stand_in.launches == [
        ("matmul", 7, early) for early in (False, True, False, True)
    ]
    assert not [c for c in target.stand_in.calls if c.startswith(("cuMem", "cuMod", "cuCtxSync"))]


@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_the_first_matmul_after_a_refill_or_on_a_stream_waits_in_full(pair, target, monkeypatch):
    (dense, layer), x = pair, normal(1, 200)

    def is_early(stream, capture=0):
        found = selection.launcher_for(0), stream
        monkeypatch.setattr(backends.cuda, "launcher_and_stream", lambda _: found)
        target.stand_in.capture = capture
        assert_near(layer(x), dense, x)
        target.stand_in.capture = 0
        return target.stand_in.launches[-1][2]

    assert [is_early(1, capture=41), is_early(1), is_early(1)] == [False, False, True]
    assert [is_early(2, capture=42), is_early(2), is_early(2)] == [True, False, True]
    layer.weight.copy_(dense.weight.neg_())
    assert [is_early(2), is_early(2)] == [False, True]


@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_a_launch_is_prepared_once_for_each_shape(torch_device, monkeypatch):
    dense = dense_linear(with_outliers(16, 16))
    layer, launcher = unweight.Linear.from_linear(dense), selection.launcher_for(0)
    monkeypatch.setattr(launcher, "prepare", mock.Mock(wraps=launcher.prepare))
    monkeypatch.setattr(backends.cuda, "MAX_MATMULS", 2)
    for x in (normal(1, 16), normal(1, 1, 16), normal(1, 32)[:, ::2], normal(1, 1, 16)):
        torch.testing.assert_close(layer(x), dense(x), atol=1e-2, rtol=1e-2)
    assert launcher.prepare.call_count == 2
    assert layer(normal(1, 16).float()).dtype is torch.float32
    with pytest.raises(RuntimeError, match="an input on meta"):
        layer(normal(1, 16).to("meta"))
    layer(normal(2, 16))
    assert len(layer.packed.matmuls) <= 2

    payload = weakref.ref(layer.packed.payloads[0])
    del layer
    assert payload() is None  # With no wait for the garbage collector.


@pytest.mark.parametrize("target", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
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


@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_the_gpu_benchmark_tunes_a_plan(torch_device, monkeypatch):
    def planted(rivals, rounds=0, replays=0):
        down = next(iter(rivals.values())).func.model.layers[-1].mlp.down_proj
        return dict.fromkeys(rivals, 1 if down.choice_for(2) == Choice("exponent", "t16", 1) else 2)

    monkeypatch.setattr(graphs, "graph_seconds", planted)
    monkeypatch.syspath_prepend(BENCHMARKS)
    model = runpy.run_path(BENCHMARKS / "gpu_model.py")
    report = model["tune_model"](model["TOY"], [2], torch_device)
    assert report["tokens_per_second"] == {2: (1, pytest.approx(2))}
    chosen = tomllib.loads(report["plan"])["batch"]["2"]["huffman"]["model.layers.*.mlp.down_proj"]
    assert chosen == {"pipeline": "exponent", "kernel": "t16", "decoder_sms": 1}


def test_a_device_that_is_not_there(cli, cpu_logits, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "torch finds no GPU" in cli.error("generate", "bundle", "hello", "--device", "cuda")
    assert "is no device" in cli.error("generate", "bundle", "hello", "--device", "gpu")
