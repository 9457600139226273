"""The gated and the grouped matmuls, through the torch layers that use them."""

import copy

import pytest
import torch

import unweight
from unweight.cuda import selection
from unweight.torch import backends

from tensors import ROUTINGS, Mlp, assert_same_bits, dense_experts, expected_of_experts, normal


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def assert_near(actual, expected):
    assert torch.all((actual.cpu() - expected).norm(dim=1) <= 0.012 * expected.norm(dim=1))


def run_experts(dense, chosen, device, resident="palette"):
    inputs = normal(len(chosen), dense.down_proj.shape[1]), chosen, normal(*chosen.shape).abs()
    experts = unweight.compress_model(copy.deepcopy(dense), resident).to(device)
    assert_near(experts(*(t.to(device) for t in inputs)), expected_of_experts(dense, *inputs))


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.slow
def test_grouped(backend, target, torch_device, routing):
    run_experts(dense_experts(6, 136, 72), ROUTINGS[routing], torch_device)
    if target.stand_in:
        sorting = ["route"] * (len(ROUTINGS[routing]) > 1)
        matmul = {"hopper": "matmul", "triton": "grouped"}[backend]
        assert [name for name, *_ in target.stand_in.launches] == [*sorting, matmul, matmul]
        assert not [c for c in target.stand_in.calls if c.startswith(("cuMemcpy", "cuCtxSync"))]


@pytest.mark.parametrize(
    ("backend", "tokens", "variant"),
    [
        ("hopper", 9, "grouped_gated_t8_s6"),
        ("hopper", 40, "grouped_gated_t32_s5"),
        ("hopper", 131, "grouped_gated_t128_s6"),
        ("triton", 17, "triton_grouped_gated_t16"),
        ("triton", 67, "triton_grouped_gated_t64"),
    ],
    indirect=["backend"],
)
@pytest.mark.slow
def test_the_tile_follows_the_tokens_for_each_expert(backend, torch_device, tokens, variant):
    """The first expert has more routes than fit one group."""
    chosen = torch.stack([torch.zeros(tokens), 1 + torch.arange(tokens) % 5], 1).long()
    run_experts(dense_experts(6, 64, 16), chosen, torch_device)
    assert variant in selection.launcher_for(0).device.launched


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "target"), [("triton", "executor")], indirect=True)
def test_one_token_reads_little_more_than_its_experts(backend, target, torch_device):
    """Every load counts, also of activations, and also if a cache would have served it."""
    dense, chosen = dense_experts(5, 256, 256), torch.tensor([[3, 1]])
    matrices = [stack[expert] for stack in dense.parameters() for expert in chosen[0]]
    packed_bytes = sum(backends.cpu.pack(matrix).payloads[0].nbytes for matrix in matrices)
    run_experts(dense, chosen, torch_device)
    read_bytes = sum(region.bytes_read for region in target.stand_in.memory.regions)
    assert packed_bytes <= read_bytes <= 1.1 * packed_bytes
    launched = selection.launcher_for(0).device.launched
    assert launched == {"triton_grouped_gated_t16", "triton_grouped_t16"}


@pytest.mark.slow
def test_hard_experts_in_several_chunks(backend, torch_device, monkeypatch):
    monkeypatch.setattr(backends.cuda, "CHUNK_ROUTES", 4)
    run_experts(dense_experts(6, 64, 16), ROUTINGS["some empty"], torch_device, "huffman")


def test_without_a_grouped_kernel_the_experts_are_decoded(torch_device, monkeypatch):
    launcher = selection.launcher_for(0)
    monkeypatch.setattr(launcher, "group_sizes", ())
    run_experts(dense_experts(6, 64, 16), ROUTINGS["some empty"], torch_device)
    assert launcher.device.launched <= {"decode", "triton_decode"}


def test_experts_there_and_back(torch_device, monkeypatch):
    dense = dense_experts(3, 70, 20)
    experts = unweight.compress_model(copy.deepcopy(dense)).to(torch_device)
    monkeypatch.setitem(backends.BACKENDS, "cpu", backends.cpu)
    assert experts.cpu().runnable("gate_up_proj").format == ("cpu", "palette")
    assert_same_bits(experts.gate_up_proj, dense.gate_up_proj)


@pytest.mark.parametrize(
    ("backend", "tokens"), [("hopper", 1), ("hopper", 20), ("triton", 1)], indirect=["backend"]
)
def test_a_dense_network_takes_two_launches(backend, target, torch_device, tokens):
    dense, x = Mlp(200, 136), 3 * normal(tokens, 200)
    fused = unweight.compress_model(copy.deepcopy(dense)).to(torch_device)
    for _ in range(2):  # The second time, they start early.
        assert_near(fused(x.to(torch_device)), dense.double()(x.double()))
    if target.stand_in:
        assert target.stand_in.launches == [
            ("matmul", 7, early and backend == "hopper") for early in (False, False, True, True)
        ]
