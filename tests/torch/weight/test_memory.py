"""A weight's pointers, storages and undeclared views act as a dense one's do, or are refused."""

import copy
import ctypes
import gc
import weakref

import accelerate
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from huggingface_hub import save_torch_model
from torch import nn

import unweight

from samples import with_outliers
from tensors import assert_same_bits, dense_experts, dense_linear, normal

X = normal(3, 128)
pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


@pytest.fixture
def pair():
    dense = dense_linear(with_outliers(64, 128)).requires_grad_(False)
    return dense, unweight.Linear.from_linear(dense, exact=True)


def clear(address):
    gc.collect(0)
    ctypes.memset(address, 0, 4096)


def loaded_meanwhile(layer):
    data = layer.weight.data
    layer.load_state_dict({"weight": normal(64, 128)})
    data[0].zero_()


WRITES = {
    "pointer": lambda m: clear(m.weight.data_ptr()),
    "pointer of data": lambda m: clear(m.weight.data.data_ptr()),
    "pointer of a row": lambda m: clear(m.weight[3].data_ptr()),
    "pointer of a state dict": lambda m: clear(m.state_dict()["weight"].data_ptr()),
    "pointer of the storage": lambda m: clear(m.weight.untyped_storage().data_ptr()),
    "number of the storage": lambda m: clear(int(m.weight.data.untyped_storage().data_ptr())),
    "storage": lambda m: m.weight.untyped_storage().fill_(0),
    "storage of data": lambda m: m.weight.data.untyped_storage().fill_(0),
    "storage of a view": lambda m: m.weight.T[2:].untyped_storage().__setitem__(9, 0),
    "slice of the storage": lambda m: m.weight.untyped_storage()[:64].fill_(1),
    "copy to the storage": lambda m: m.weight.untyped_storage().copy_(
        normal(64, 128).untyped_storage()
    ),
    "typed storage": lambda m: m.weight.storage().fill_(1.5),
    "set": lambda m: torch.empty(0).bfloat16().set_(m.weight.data).zero_(),
    "shallow copy": lambda m: copy.copy(m.weight.data).zero_(),
    "unsafe_chunk": lambda m: m.weight.data.unsafe_chunk(2)[1].zero_(),
    "unsafe_split_with_sizes": lambda m: m.weight.unsafe_split_with_sizes([8, 120], 1)[1].zero_(),
    "_unsafe_view": lambda m: torch.ops.aten._unsafe_view(m.weight[2:], [-1])[5:].zero_(),
    "atleast_3d": lambda m: torch.atleast_3d(m.weight).zero_(),
    "broadcast_tensors": lambda m: torch.broadcast_tensors(X[0], m.weight)[1].zero_(),
    "einsum": lambda m: torch.einsum("ij->ji", m.weight)[1].zero_(),
    "dropout": lambda m: F.dropout(m.weight, training=False).zero_(),
    "type_as": lambda m: m.weight.type_as(X).zero_(),
    "data from before a load": loaded_meanwhile,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_write_is_lost_or_reaches_the_compressed_bytes(pair, write, mode):
    dense, layer = pair
    twin, before = copy.deepcopy(layer), dense.weight.clone()
    with mode():
        for module in pair:
            write(module)
        assert_same_bits(layer(X), dense(X))
    assert not torch.equal(dense.weight, before)
    assert_same_bits(layer.weight, dense.weight)
    assert_same_bits(twin.weight, before)


@pytest.mark.parametrize("method", ["data_ptr", "const_data_ptr"])
def test_a_pointer_outlives_the_alias_that_gave_it(pair, method):
    dense, layer = pair
    address = getattr(layer.weight.detach()[1], method)()
    layer(X)
    assert address == layer.weight.data_ptr() + 256
    assert ctypes.string_at(address, 256) == dense.weight[1].view(torch.int16).numpy().tobytes()


def test_native_code_refuses_it(pair):
    weight = pair[1].weight
    with pytest.raises(TypeError, match="CompressedStorage"):
        torch.empty(0).bfloat16().set_(weight.untyped_storage())
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(weight)
    with pytest.raises(ValueError, match="read-only"):
        weight.view(torch.int16).numpy()[0] = 0


def tied_model():
    model = nn.Sequential(*(dense_linear(with_outliers(64, 128, seed=i)) for i in range(3)))
    model[1].weight = model[0].weight
    return model


def test_counting_memory_decodes_nothing(monkeypatch):
    model = unweight.compress_model(tied_model().append(dense_experts(4, 64, 64)))
    monkeypatch.delattr("unweight.torch.backends.cpu.decode_rows")
    storages = [p.untyped_storage() for _, p in model.named_parameters(remove_duplicate=False)]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    assert list(sizes.values()) == [p.packed.nbytes for p in model.parameters()]
    assert len({t.untyped_storage().data_ptr() for t in model.state_dict().values()}) == 4
    weight = model[0].weight
    assert weight.storage().size() == weight.packed.nbytes // 2 and not weight.is_shared()
    assert not weight.untyped_storage().is_cuda
    assert weight[3:].untyped_storage().data_ptr() == weight.storage().data_ptr() != 0


SAVERS = {
    "safetensors": lambda model, folder: safetensors.torch.save_model(model, folder / "a"),
    "hub": lambda model, folder: save_torch_model(model, folder),
    "accelerate": lambda model, folder: accelerate.utils.save(
        model.state_dict(), folder / "a", safe_serialization=True
    ),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_saving_leaves_it_compressed(save, tmp_path):
    dense = tied_model()
    model = unweight.compress_model(copy.deepcopy(dense))
    save(model, tmp_path)
    (file,) = tmp_path.iterdir()
    saved = safetensors.torch.load_file(file)
    assert len(saved) == 2 and all(layer.packed for layer in model)
    for name, tensor in saved.items():
        assert_same_bits(tensor, dense.get_parameter(name))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_leaves_it_compressed(pair, tmp_path):
    dense, layer = pair
    dcp.save(layer.state_dict(), checkpoint_id=tmp_path)
    other = unweight.Linear.from_linear(dense_linear(with_outliers(64, 128, seed=1)))
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    assert_same_bits(other.weight, dense.weight)
    assert layer.packed


def test_a_saved_state_dict_takes_its_dense_copy_with_it(pair):
    layer = pair[1]
    state = layer.state_dict()
    safetensors.torch.save(state)
    held = weakref.ref(layer.weight.store.decoded())
    del state
    assert held() is None
