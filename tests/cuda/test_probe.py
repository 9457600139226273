"""The fused MLP and experts are probed on a GPU too, against the kernels that run there."""

import copy

import pytest
import torch

import unweight
from unweight.torch import backends

from tensors import ROUTINGS, Mlp, dense_experts, normal

pytestmark = pytest.mark.usefixtures("probes")

CHOSEN = ROUTINGS["one token"]
CASES = {
    "swiglu": lambda: (Mlp(64, 64), [normal(1, 64)]),
    "experts": lambda: (dense_experts(6, 64, 16), [normal(1, 64), CHOSEN, normal(1, 3).abs()]),
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("factor", [1, 0.94])
@pytest.mark.parametrize("kernel", CASES)
@torch.no_grad()
def test_the_probe_refuses_only_a_wrong_kernel(backend, torch_device, kernel, factor, monkeypatch):
    right = getattr(backends.cuda, kernel)
    monkeypatch.setattr(backends.cuda, kernel, lambda *arguments: factor * right(*arguments))
    dense, inputs = CASES[kernel]()
    ours = unweight.compress_model(copy.deepcopy(dense)).to(torch_device)
    actual, expected = ours(*(t.to(torch_device) for t in inputs)).cpu(), dense(*inputs)
    assert (actual - expected).norm() < 0.02 * expected.norm()
    assert ("is not fused" in unweight.explain(ours).reason) == (factor != 1)
