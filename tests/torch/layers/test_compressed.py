"""Casting or moving a compressed layer does what it does to a dense one."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import unweight
from unweight.torch.weight.parameter import packed_of

from samples import with_outliers
from tensors import assert_same_bits, dense_experts, dense_linear, normal

FP8 = torch.float8_e4m3fn
CASTS = [
    (torch.float16,),
    (torch.float16, torch.bfloat16),
    (torch.float16, torch.float32),
    (torch.float32, torch.float16, torch.float64),
    (torch.float64, torch.bfloat16),
    (FP8, torch.bfloat16),
    (torch.float32, torch.float8_e5m2, torch.float16),
]


def mixed_layers():
    """They have every finite BF16 value among them, and a tie."""
    every = np.arange(1 << 16, dtype=np.uint16)
    finite = np.where(every & 0x7F80 == 0x7F80, 0, every).astype(np.uint16).reshape(-1, 256)
    head = dense_linear(np.concatenate([finite, with_outliers(512, 256)]), bias=True)
    embedding = nn.Embedding(768, 256)
    embedding.weight = head.weight
    return nn.ModuleList([embedding, head, dense_experts(2, 512, 256)]).requires_grad_(False)


@pytest.mark.parametrize("dtypes", CASTS, ids=str)
def test_a_cast_rounds_and_takes_no_more_room(dtypes, resident):
    dense = mixed_layers()
    ours = unweight.compress_model(copy.deepcopy(dense), resident)
    for dtype in dtypes:
        dense.to(dtype), ours.to(dtype)
        for pair in zip(ours.parameters(), dense.parameters(), strict=True):
            assert pair[0].untyped_storage().nbytes() <= pair[1].untyped_storage().nbytes()
    for actual, expected in zip(ours.parameters(), dense.parameters(), strict=True):
        assert_same_bits(actual, expected)
        stays = actual.ndim > 1 and min(dtype.itemsize for dtype in dtypes) > 1
        assert bool(packed_of(actual)) == stays
    assert ours[0].weight is ours[1].weight


def test_a_narrow_layer_is_dense_after_a_cast_that_makes_that_smaller():
    dense = dense_linear(with_outliers(64, 8))
    layer = unweight.Linear.from_linear(dense)
    assert layer.packed.nbytes > dense.weight.nbytes and not layer.half().packed
    assert_same_bits(layer.weight, dense.half().weight)


def test_the_kernel_multiplies_by_the_rounded_weights():
    tiny = torch.full((64, 64), 1.4 * 2.0**-24, dtype=torch.bfloat16)  # FP16 makes it 2 ** -24.
    layer = unweight.Linear.from_linear(dense_linear(tiny.view(torch.uint16).numpy())).half()
    x = torch.full((1, 64), 2.0**14, dtype=torch.float16)
    assert layer(x).unique().item() == 1 / 16
    layer.weight = -tiny
    assert layer(x).unique().item() == -1 / 16 and layer.packed


def test_a_move_that_changes_nothing_never_takes_a_weight_away():
    """The check runs inside the move, where another thread might."""
    layer = unweight.Linear.from_linear(dense_linear(with_outliers(64, 64), bias=True))
    x, store, outputs = normal(1, 64), layer.weight.store, []
    expected = layer(x)
    layer._apply(lambda tensor: outputs.append(layer(x)) or tensor)
    assert len(outputs) == 2 and layer.to("cpu").bfloat16().weight.store is store
    for output in outputs:
        assert_same_bits(output, expected)
