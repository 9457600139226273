"""Apple's kernels, behind the stand-in and, where there is one, on a Mac's GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import unweight
from unweight.errors import UnweightError
from unweight.plans import AUTO
from unweight.torch import backends
from unweight.torch.backends import metal, offsets, slices
from unweight.torch.loading.device_map import DeviceMap, one_device

import metal_stand_in
from conformance import Conformance, assert_close, bf16
from real_models import cut_down
from samples import DISTRIBUTIONS, gaussian, with_outliers
from tensors import assert_same_bits, dense_experts, dense_linear, normal, save_llama

pytestmark = pytest.mark.usefixtures("fresh_choice")


@pytest.fixture
def stand_in(monkeypatch):
    return metal_stand_in.install(monkeypatch, torch.device("cpu"))


@pytest.fixture
def mac():
    if not torch.backends.mps.is_available():
        pytest.skip("needs a Mac's GPU")
    return torch.device("mps", 0)


@pytest.fixture(params=["stand_in", pytest.param("mac", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("UNWEIGHT_BACKEND", "metal")  # A failed self-check is then an error.
    return request.getfixturevalue(request.param)


@pytest.fixture
def launched(device, monkeypatch):
    """The names of the kernels that have been launched since the self-check."""
    backends.backend_for(device)
    names, kernel = [], metal._kernel
    monkeypatch.setattr(metal, "_kernel", lambda name: names.append(name) or kernel(name))
    with torch.no_grad():
        yield names


class TestMetal(Conformance):
    @pytest.fixture
    def backend(self, monkeypatch):
        monkeypatch.setattr(slices, "SLICE_WEIGHTS", 20_000)
        return "metal"


@pytest.mark.gpu
class TestStockOperatorsInPlaceOfMetal(Conformance):
    @pytest.fixture
    def backend(self, monkeypatch):
        monkeypatch.setenv("UNWEIGHT_BACKEND", "stock")
        return "stock"

    @pytest.fixture
    def device(self, mac):
        return mac


def test_the_metal_self_check_runs_every_kernel(stand_in):
    assert backends.backend_for(stand_in) is metal
    assert set(metal_stand_in.launches) == set(metal._library()._kernels)


def test_metal_fuses_up_to_eight_tokens(device, launched):
    dense = dense_linear(with_outliers(37, 70), bias=True)
    layer = unweight.Linear.from_linear(dense).to(device)
    for tokens in range(1, 10):
        x = normal(tokens, 70)
        expected = F.linear(x.double(), dense.weight.double(), dense.bias.double())
        assert_close(layer(x.to(device)), expected)
    assert launched == [*(f"multiply_{tokens}" for tokens in range(1, 9)), "decode_groups"]


def test_a_metal_product_finds_every_weight(device, launched):
    """An input of one 1 picks a column out, so no weight can hide in the sum's rounding."""
    dense = bf16(gaussian(6, 296))
    dense[1, ::37], dense[2, 5], dense[5, ::13] = 0, 3e20, 2**-30
    dense[4] *= 2**-20
    dense[4, 1::7] = 3  # More exceptions in one group than it has lanes.
    packed = backends.place(backends.cpu.pack(dense), device, "palette")
    inputs = torch.eye(296).bfloat16().to(device).split(8)
    columns = [metal.multiply(packed, x, None, AUTO) for x in inputs]
    assert_same_bits(torch.cat(columns).cpu().T, dense)
    assert set(launched) == {"multiply_8"}


def test_metal_rounds_as_torch_does(device):
    dense = torch.ones(8, 8).bfloat16()
    dense[:, 1:] = 2**-9
    dense[:, 0] += torch.arange(8) / 128  # The sums lie halfway between BF16 values.
    x = torch.tensor([[1, 1, 1, 0, 0, 0, 0, 0], [torch.nan] * 8]).bfloat16()
    packed = backends.place(backends.cpu.pack(dense), device, "palette")
    ties, nans = metal.multiply(packed, x.to(device), None, AUTO).cpu()
    assert not offsets.is_raw(packed) and nans.isnan().all()
    assert_same_bits(ties, (dense.float() @ x[0].float()).bfloat16())


def test_metal_routes_on_the_device(device, launched, monkeypatch):
    experts = unweight.compress_model(dense_experts(6, 64, 24)).to(device)
    inputs = normal(8, 64), torch.arange(16).view(8, 2) % 7, normal(8, 2).sigmoid()
    inputs = [tensor.to(device) for tensor in inputs]
    experts(*inputs)  # Its first call is probed.
    launched.clear()
    for wait in ("cpu", "tolist", "item"):
        monkeypatch.setattr(torch.Tensor, wait, None)
    experts(*inputs)
    assert launched == ["multiply_routes"] * 2


def test_a_metal_look_up_out_of_range_gives_nans(device):
    dense = bf16(gaussian(30, 64))
    packed = backends.place(backends.cpu.pack(dense), device, "palette")
    rows = metal.gather(packed, torch.tensor([29, -1, 30, 32, 1 << 32]).to(device)).cpu()
    assert_same_bits(rows[0], dense[29])
    assert rows[1:].isnan().all()


def test_metal_leaves_a_raw_matrix_to_torch(device, launched):
    dense = bf16(DISTRIBUTIONS["half pruned"](np.random.default_rng(0), (30, 70)))
    packed, x = backends.place(backends.cpu.pack(dense), device, "palette"), normal(2, 70)
    assert_close(metal.multiply(packed, x.to(device), None, AUTO), x.double() @ dense.double().T)
    assert_same_bits(metal.gather(packed, torch.tensor([29]).to(device)).cpu(), dense[29:])
    assert not launched


def test_a_model_runs_on_metal(device, cli):
    save_llama("source")
    cli("compress", "source", "-o", "bundle")
    ids = torch.tensor([[1, 50, 7, 150, 3]])
    model = unweight.from_pretrained("bundle", "huffman", device_map=device)
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained("source")(ids).logits
        assert_close(model(ids.to(device)).logits, expected.double(), 0.03)
    assert unweight.explain(model).backend == "metal"


@pytest.mark.slow
def test_a_compiler_sees_metal_as_one_operator(device, launched, fresh_compiler):
    dense, x = dense_linear(with_outliers(37, 70)), normal(2, 70)
    layer = unweight.Linear.from_linear(dense).to(device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x.to(device)), x.double() @ dense.weight.double().T)
    assert launched == ["multiply_2"]


@pytest.mark.gpu
def test_the_commands_use_metal(mac, cli):
    assert one_device("auto").type == "mps"
    assert "the metal backend runs" in cli("doctor").stdout
    report = cli.json("bench", "--device", "mps", "--shape", "4096x4096", "--batch-sizes", "1,16")
    assert report["backend"] == "metal"


def test_auto_fills_what_metal_recommends(stand_in, monkeypatch):
    gpu = torch.device("mps", 0)
    monkeypatch.setattr(backends.selection, "gpus_with_kernels", lambda: [gpu])
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 200 << 20)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 50 << 20)
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="meta") for _ in range(4)))
    devices = [device.type for device in DeviceMap(model, "auto", None, {}).devices.values()]
    assert devices == ["mps", "mps", "cpu", "cpu"]


FAULTS = {
    "a wrong shift": (">> 7u", ">> 6u", "decoding gives wrong weights"),
    "a lost sign": ("fourth += kSpareBits;", "", "decoding gives wrong weights"),
    "an exception missed": ("[middle] < first", "[middle] <= first", "gives wrong weights"),
    "a wrong row": ("rows[row % kGroupRows]", "rows[0]", "a look-up gives wrong weights"),
    "exceptions left out": ("+= missing *", "+= 0 * missing *", "product of 1 tokens is wrong"),
    "no barrier": ("threadgroup_barrier(mem_flags::mem_threadgroup);", "", "1 tokens is wrong"),
    "lanes leave early": ("  float own[", "  if (lane > 23) return 0;\n  float own[", "a barrier"),
    "a store too far": ("token < tokens && row", "row", "a store is out of bounds"),
    "a route to no expert": ("expert < experts", "expert <= experts", "a load is out of bounds"),
    "a wrong input": ("route / uint(routes_per_input)", "route % 2", "sum of experts is wrong"),
    "no address space": ("const device uint4* input", "const uint4* input", "SyntaxError"),
    "a double": ("const float missing", "const double missing", "poisoned"),
    "a 32-bit size": ("constant long& first_group", "constant int& first_group", "cannot take"),
    "a misspelt attribute": ("thread_position_in_grid", "thread_pos_in_grid", "unknown attribute"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_metal_gives_way_to_stock_operators(stand_in, monkeypatch, caplog, fault):
    right, wrong, message = FAULTS[fault]
    source = metal.source()
    assert right in source
    monkeypatch.setattr(metal, "source", lambda: source.replace(right, wrong))
    layer, x = unweight.Linear.from_linear(dense_linear(with_outliers(20, 64))), normal(2, 64)
    assert_close(layer(x), x.double() @ layer.weight.double().T)
    (warning,) = caplog.messages
    assert "the metal backend fails its self-check" in warning and message in warning
    assert unweight.explain(layer).backend == "stock"


def test_forced_metal_never_gives_way(stand_in, monkeypatch):
    monkeypatch.setenv("UNWEIGHT_BACKEND", "metal")
    monkeypatch.setattr(metal, "source", lambda: "#error no such compiler")
    with pytest.raises(UnweightError, match=r"is 'metal', but .*no such compiler"):
        backends.backend_for(stand_in)


def assert_generates_as(dense, device):
    """./bundle gives the tokens and logits of `dense`, after a prompt too long to be fused."""
    model = unweight.from_pretrained("bundle", device_map=device)
    prompt = torch.tensor([[57, 260, 314, 30, 198, 99, 101, 282, 355]])
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = dense.generate(prompt, do_sample=False, **options)
    actual = model.generate(prompt.to(device), do_sample=False, **options)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.cat(actual.logits), torch.cat(expected.logits).double(), 0.03)
    assert unweight.explain(model).backend == "metal"
    assert 8 * model.get_memory_footprint() <= 12.1 * model.num_parameters()


@pytest.mark.slow
def test_a_real_model_generates_on_metal(real_model, cli, device, launched):
    assert_generates_as(cut_down(real_model, cli), device)
    assert set(launched) == {"gather_rows", "decode_groups", "multiply_1"}


@pytest.mark.slow
def test_a_real_mixture_of_experts_generates_on_metal(real_moe, cli, device, launched):
    sizes = {"num_local_experts": 8, "num_experts_per_tok": 2}
    # One layer adds little, and the embedding would hide any fault in it.
    dense = cut_down(real_moe, cli, **sizes, residual_multiplier=1.0, embedding_multiplier=1.0)
    assert_generates_as(dense, device)
    assert {"gather_rows", "decode_groups", "multiply_1", "multiply_routes"} <= set(launched)
