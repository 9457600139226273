import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unweight
from unweight import _native
from unweight.torch.backends import cpu
from unweight.torch.fusion.swiglu import SwiGlu

from tensors import Mlp, assert_same_bits, normal


@pytest.mark.parametrize("tokens", [1, 3, 7, 13, 40, 600])
@torch.no_grad()
def test_one_pass_gives_the_formula(isa, resident, tokens, monkeypatch):
    dense, x = Mlp(200, 333), 30 * normal(tokens, 200).float()
    x[0, 0] = 1e4  # Far enough for the exponential to overflow either way.
    fused = unweight.compress_model(copy.deepcopy(dense), resident)
    fused(x)  # The probe also runs the products apart.
    monkeypatch.delattr(_native.Matrix, "multiply")
    expected = dense.double()(x.double())
    assert torch.all((fused(x) - expected).norm(dim=1) <= 1e-5 * expected.norm(dim=1))


class Wrapped(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return 2 * self.base(x)


CHANGES = {
    "hook": lambda m: m.w1.register_forward_hook(lambda _, args, y: 2 * y),
    "pre-hook": lambda m: m.w2.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "hook on the activation": lambda m: m.act.register_forward_hook(lambda _, args, y: -y),
    "adapter": lambda m: setattr(m, "w3", Wrapped(m.w3)),
    "activation": lambda m: setattr(m, "act", nn.GELU()),
    "patched forward": lambda m: setattr(m.w2, "forward", lambda x: x[:, :64]),
    "bias": lambda m: setattr(m.w1, "bias", nn.Parameter(normal(96))),
    "exact": lambda m: setattr(m.w2, "exact", True),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_whatever_is_attached_still_runs(change):
    fused, x = unweight.compress_model(Mlp(64, 96)), normal(3, 64)
    assert isinstance(fused, SwiGlu)
    CHANGES[change](fused)
    assert_same_bits(fused(x), Mlp.forward(fused, x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.w2(F.gelu(m.w1(x)) * m.w3(x)),
        lambda m, x: m.w2(m.act(m.w1(x)) * m.w3(x)) * 0.5,
        lambda m, x: m.w2(m.act(m.w1(x).clamp(max=7)) * m.w3(x)),
        lambda m, x: m.w2(m.act(m.w1(x)) * m.w1(x)),
        lambda m, x: m.w2(m.act(m.w1(F.dropout(x) if m.training else x)) * m.w3(x)),
    ],
)
def test_other_formulas_are_not_fused(forward):
    module = type("Other", (Mlp,), {"forward": forward})(64, 96).eval()
    assert not isinstance(unweight.compress_model(module), SwiGlu)


def halved_for_tensors(m, x):
    """Symbols take it for SwiGLU."""
    y = m.w2(m.act(m.w1(x)) * m.w3(x))
    return y / 2 if torch.is_tensor(y) else y


@pytest.mark.parametrize("fault", ["module", "kernel"])
@torch.no_grad()
def test_a_fusion_that_disagrees_is_not_used(fault, monkeypatch, caplog):
    kind = type(
        f"Wrong_{fault}", (Mlp,), {"forward": halved_for_tensors} if fault == "module" else {}
    )
    if fault == "kernel":
        monkeypatch.setattr(cpu, "swiglu", lambda *a, right=cpu.swiglu: 0.94 * right(*a))
    model, x = unweight.compress_model(nn.Sequential(kind(64, 96), kind(64, 96))), normal(3, 64)
    for fused in model:
        assert isinstance(fused, SwiGlu)
        assert_same_bits(fused(x), kind.forward(fused, x))
    words = f"{kind.__name__} is not fused: in a probe, its own forward differs by"
    assert caplog.text.count(words) == 1 and words in unweight.explain(model).reason
