import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import unweight
from unweight.torch.modules import Embedding

from tensors import assert_same_bits, normal


@pytest.fixture
def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6000, 100), nn.Linear(100, 100), nn.Linear(100, 6000))
    model[2].weight = model[0].weight
    return model.bfloat16()


def test_in_place_with_ties_and_hooks_kept(tied):
    ids, calls = torch.tensor([[0, 5999, 17]]), []
    expected, dense_weight = tied(ids).detach(), weakref.ref(tied[0].weight)
    tied[1].register_forward_hook(lambda *_: calls.append(1))
    assert unweight.compress_model(tied, exact=True) is tied
    assert [type(layer) for layer in tied] == [Embedding, unweight.Linear, unweight.Linear]
    assert_same_bits(tied(ids), expected)
    assert calls == [1]
    for model in (tied, copy.deepcopy(tied)):
        assert model[0].packed is model[2].packed
    gc.collect()
    assert dense_weight() is None


def test_embedding_look_up(isa, resident, tied):
    dense = copy.deepcopy(tied[0])
    embedding = unweight.compress_model(tied, resident)[0]
    everything = torch.randperm(6000).view(60, 100)
    for ids in (everything, everything.T.int(), torch.tensor(3), everything[:0]):
        assert_same_bits(embedding(ids), dense(ids))
    for bad in (6000, -1):
        with pytest.raises(IndexError):
            embedding(torch.tensor([bad]))
    assert_same_bits(embedding.float()(everything), dense.float()(everything))


def test_what_cannot_be_replaced_is_left_alone():
    class Scaled(nn.Embedding):
        pass

    model = nn.ModuleList(
        [Scaled(9, 64), nn.Linear(64, 9), nn.Embedding(9, 64, max_norm=1), nn.Embedding(9999, 4)]
    ).bfloat16()
    model[1].weight = model[0].weight
    model.append(nn.Linear(64, 64))
    types = [type(module) for module in model]
    assert [type(module) for module in unweight.compress_model(model)] == types


def test_a_parent_that_reads_its_childs_weight():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).bfloat16().eval()
    with torch.no_grad():
        expected = layer(normal(2, 5, 64))
        unweight.compress_model(layer, exact=True)
        assert type(layer.linear1) is unweight.Linear
        assert_same_bits(layer(normal(2, 5, 64)), expected)
