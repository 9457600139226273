"""Another library's tensor is read by its values, or refused."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import unweight

from tensors import assert_same_bits, normal

STORED = normal(64, 64)


class Doubled(torch.Tensor):
    """Its values are twice what it stores, and its views show what it stores."""

    @staticmethod
    def __new__(cls, stored):
        tensor = torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=stored.dtype)
        tensor.stored = stored
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Doubled(args[0].stored)
        if func.is_view:
            return func(args[0].stored, *args[1:])
        return func(*tree_map_only(Doubled, lambda t: 2 * t.stored, args), **kwargs or {})


@pytest.fixture
def foreign():
    layer = nn.Linear(64, 64, bias=False)
    layer.weight = nn.Parameter(Doubled(STORED))
    return layer


def test_it_is_copied_and_encoded_by_its_values():
    layer = unweight.Linear.from_linear(nn.Linear(64, 64, bias=False).bfloat16())
    with pytest.raises(TypeError, match="a Doubled cannot be compressed"):
        layer.weight = Doubled(STORED)
    layer.load_state_dict({"weight": Doubled(STORED)})
    assert_same_bits(layer.weight, 2 * STORED)
    bits = unweight.decode(unweight.encode(Doubled(STORED)))
    assert np.array_equal(bits, (2 * STORED).view(torch.uint16).numpy())


def test_it_is_not_compressed_or_replaced(foreign, tmp_path):
    with pytest.raises(unweight.UnweightError, match="its weight is a Doubled"):
        unweight.Linear.from_linear(foreign)
    safetensors.torch.save_file({"weight": STORED}, tmp_path / "model.safetensors")
    with pytest.raises(unweight.UnweightError, match="cannot fill weight, a Doubled"):
        unweight.load_model(foreign, tmp_path)
    assert type(unweight.compress_model(foreign).weight) is Doubled


def test_it_is_not_sent(tmp_path):
    with pytest.raises(unweight.UnweightError, match="it is a Doubled"):
        unweight.WeightSender(tmp_path / "steps").send({"weight": Doubled(STORED)})


def test_a_copy_would_lose_a_layers_own_forward():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(unweight.UnweightError, match="Scaled: has a forward of its own"):
        unweight.Linear.from_linear(Scaled(64, 64).bfloat16())
    patched = nn.Linear(64, 64).bfloat16()
    patched.forward = lambda x: 2 * nn.Linear.forward(patched, x)
    with pytest.raises(unweight.UnweightError, match="Linear: has a forward of its own"):
        unweight.Linear.from_linear(patched)
