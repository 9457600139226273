"""The backends on a device that is not the CPU. test_third_device.py runs this file."""

import contextlib
import copy
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

import unweight
from unweight.plans import AUTO
from unweight.torch import backends
from unweight.torch.backends import slices
from unweight.torch.loading.device_map import one_device
from unweight.tuning import linear_bench

import metal_stand_in
from conformance import Conformance, assert_close
from samples import gaussian, read_folder, with_outliers
from tensors import (
    assert_same_bits,
    dense_experts,
    dense_linear,
    expected_of_experts,
    normal,
    save_llama,
    word_tokenizer,
)
from third_device import DEVICE, counting

IDS = torch.tensor([[1, 50, 7, 150, 3]])


class TestStock(Conformance):
    @pytest.fixture
    def backend(self):
        return "stock"

    @pytest.fixture
    def device(self):
        return DEVICE


class TestMetal(Conformance):
    @pytest.fixture
    def backend(self):
        return "metal"

    @pytest.fixture
    def device(self, monkeypatch):
        return metal_stand_in.install(monkeypatch, DEVICE)

    @torch.no_grad()
    def test_nothing_waits(self, place):
        dense = dense_experts(6, 64, 24)
        (metal, gate_up), (_, down) = place(dense.gate_up_proj, parts=2), place(dense.down_proj)
        matrix = place(dense.gate_up_proj[0])[1]
        inputs = normal(9, 64), torch.arange(18).view(9, 2) % 7, normal(9, 2)
        x, chosen, weights = (tensor.to(DEVICE) for tensor in inputs)
        with counting() as work:
            metal.experts(gate_up, down, x[:8], chosen[:8], weights[:8])
            metal.gather(matrix, chosen)
            metal.multiply(matrix, x, None, AUTO)
        assert not work.waits
        with counting() as work:
            metal.multiply(matrix, x[1:], None, AUTO)
        assert not work.traffic and not work.waits  # The kernel is all that runs.

    def test_doctor_and_auto(self, device, cli):
        assert "third:0: third: the metal backend runs" in cli("doctor").stdout
        assert one_device("auto").type == "third"


def on_device(bits, **options):
    return unweight.Linear.from_linear(dense_linear(bits, **options)).to(DEVICE)


@torch.no_grad()
def test_a_product_is_cheap_and_never_waits():
    layer, x = on_device(gaussian(512, 1024), bias=True), normal(1, 1024).to(DEVICE)
    with counting() as work:
        layer(x)
    assert not work.waits and len(work.traffic) <= 24 and sum(work.traffic) <= 28 * 512 * 1024
    rows = torch.tensor([3, 500]).to(DEVICE)
    with counting() as work:
        nn.functional.embedding(rows, layer.weight)
    assert not work.waits and max(work.allocations) < layer.packed.nbytes / 20


@torch.no_grad()
def test_a_large_matrix_goes_in_slices(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_WEIGHTS", 64 * 1024)
    layer, x = on_device(gaussian(512, 1024)), normal(1, 1024).to(DEVICE)
    with counting() as work:
        layer(x)
    assert not work.waits and len(work.traffic) <= 8 * 24 and sum(work.traffic) <= 28 * 512 * 1024
    assert max(work.allocations) <= 2 * slices.SLICE_WEIGHTS + 4


@torch.no_grad()
def test_only_the_chosen_experts_are_decoded():
    dense = dense_experts(32, 128, 128)
    experts = unweight.compress_model(copy.deepcopy(dense)).to(DEVICE)
    inputs = normal(1, 128), torch.tensor([[30, 4]]), normal(1, 2).sigmoid()
    moved = [tensor.to(DEVICE) for tensor in inputs]
    experts(*moved)  # Its first call is probed.
    with counting() as work:
        actual = experts(*moved)
    assert_close(actual, expected_of_experts(dense, *inputs))
    assert sum(work.traffic) < 32 * 2 * 3 * 128 * 128  # A sixteenth of the weights.


@torch.no_grad()
def test_experts_are_all_decoded_while_a_graph_is_captured(monkeypatch):
    dense = dense_experts(4, 64, 32)
    experts = unweight.compress_model(copy.deepcopy(dense)).to(DEVICE)
    inputs = normal(1, 64), torch.tensor([[3, 1]]), normal(1, 2).sigmoid()
    moved, decode = [tensor.to(DEVICE) for tensor in inputs], mock.Mock(wraps=slices.decode)
    experts(*moved)  # Its first call is probed.
    monkeypatch.setattr(backends.stock, "may_wait_for", lambda _: False)
    monkeypatch.setattr(slices, "decode", decode)
    assert_close(experts(*moved), expected_of_experts(dense, *inputs), 0.02)
    assert [call.args[2] for call in decode.call_args_list] == [None, None]


def test_there_and_back(resident):
    dense = dense_linear(with_outliers(70, 200))
    layer = unweight.Linear.from_linear(dense, resident).to("third")
    assert layer.packed.format == ("offset", resident) and layer.weight.device == DEVICE
    assert ('also serves resident="huffman"' in str(unweight.explain(layer))) == (
        resident == "huffman"
    )
    assert "Backend on third:0: stock, as Unweight has no kernels" in str(unweight.explain(layer))
    assert layer.cpu().packed.format == ("cpu", resident)
    assert_same_bits(layer.weight, dense.weight)


def test_a_write_through_data_is_not_lost():
    layer, other = on_device(gaussian(8, 64)), torch.ones(8, 64).bfloat16().to(DEVICE)
    with contextlib.suppress(RuntimeError):  # torch goes on to allow it only on its own devices.
        other.data = layer.weight
    assert layer.packed is None
    layer = on_device(gaussian(8, 64))
    layer.weight.data.zero_()
    assert not layer(normal(1, 64).to(DEVICE)).cpu().any()


@torch.no_grad()
def test_offloading_repacks_once(monkeypatch):
    layer = unweight.Linear.from_linear(dense_linear(with_outliers(70, 200)))
    x, expected = normal(2, 200), normal(2, 200).double() @ layer.weight.double().T
    accelerate.cpu_offload(layer, DEVICE)
    assert_close(layer(x), expected)
    monkeypatch.setattr(backends.stock, "repack", None)
    monkeypatch.setattr(backends.stock, "decode", None)
    assert_close(layer(x), expected)
    assert layer.weight.is_meta
    assert "weight" in str(unweight.explain(layer))


@pytest.fixture
def dense_model(cli):
    """A tiny random Llama, which is left in ./source and ./bundle."""
    save_llama("source")
    cli("compress", "source", "-o", "bundle")
    return transformers.AutoModelForCausalLM.from_pretrained("source")


@torch.no_grad()
def test_a_model_is_loaded_split_and_saved(dense_model, tmp_path):
    expected = dense_model(IDS).logits
    model = unweight.from_pretrained("bundle", device_map="third")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(model(IDS.to(DEVICE)).logits, expected.double())
    model.save_pretrained("saved")
    saved, source = (read_folder(tmp_path / name) for name in ("saved", "source"))
    assert saved["model.safetensors"] == source["model.safetensors"]
    assert unweight.explain(model).backend == "stock"

    split = unweight.from_pretrained("bundle", device_map={"": "cpu", "model.layers.1": 0})
    assert_close(split(IDS).logits, expected.double())
    assert unweight.explain(split).backend == "cpu, stock"
    assert one_device("auto").type != "third"


def test_lora_trains_as_on_the_dense_model(dense_model):
    gradients = []
    for model in (dense_model, unweight.from_pretrained("bundle")):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config).to(DEVICE)
        model(IDS.to(DEVICE), labels=IDS.to(DEVICE)).loss.backward()
        trained = [p.grad.cpu().flatten() for p in model.parameters() if p.requires_grad]
        gradients.append(torch.cat(trained))
    assert_close(gradients[1], gradients[0].double())
    assert model.model.model.layers[0].mlp.up_proj.base_layer.packed.device == DEVICE


def test_doctor_names_the_backend(cli):
    text = cli("doctor").stdout
    assert "third:0: third: the stock backend runs\n  Unweight has no kernels for third" in text


def test_the_commands_take_the_device(dense_model, cli, monkeypatch):
    monkeypatch.setattr(linear_bench, "COLD_BYTES", 1 << 16)
    options = ["--device", "third", "--shape", "64x128", "--batch-sizes", "1,20"]
    assert "third, the stock backend" in cli("bench", *options).stdout
    report = cli.json("bench", *options)
    for batch in report["batches"]:
        assert batch["milliseconds"].keys() == {"unweight", "bf16", "fp32"}
        assert batch["relative_error"] < 0.01
    word_tokenizer().save_pretrained("source")
    cli("compress", "source", "-o", "talking")
    options = ["generate", "talking", "w5 w9", "--max-new-tokens", 3]
    assert cli(*options, "--device", "third").stdout == cli(*options).stdout


def test_a_real_model_gives_the_dense_ones_tokens(real_model, cli):
    cli("compress", real_model, "--for", "inference", "-o", "bundle")
    model = unweight.from_pretrained("bundle", device_map="third")
    assert unweight.explain(model).backend == "stock"
    assert 8 * model.get_memory_footprint() <= 12.1 * model.num_parameters()
    ids = transformers.AutoTokenizer.from_pretrained("bundle")("The capital of France is").input_ids
    options = {"max_new_tokens": 3, "do_sample": False}
    dense = transformers.AutoModelForCausalLM.from_pretrained(real_model)
    expected = dense.generate(torch.tensor([ids]), **options)
    assert (
        model.generate(torch.tensor([ids], device=DEVICE), **options).tolist() == expected.tolist()
    )
