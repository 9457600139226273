"""A compressed model goes to other processes, and its weights to collectives."""

import copy
import pickle
import sys
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional

import unweight
from unweight.torch.weight.parameter import packed_of

from samples import with_outliers
from tensors import assert_same_bits, dense_experts, dense_linear, normal

X = normal(3, 128)


@pytest.fixture
def layer(resident):
    return unweight.Linear.from_linear(dense_linear(with_outliers(64, 128)), resident)


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def test_another_process_maps_the_same_compressed_bytes(layer):
    expected, experts = layer(X), unweight.compress_model(dense_experts(3, 64, 40))
    twin, state, other = sent((layer, layer.state_dict(), experts))
    assert twin.packed.payloads[0].data_ptr() == layer.packed.payloads[0].data_ptr()
    assert packed_of(state["weight"]) and packed_of(other.down_proj)
    assert_same_bits(other.down_proj, experts.down_proj)
    for module in (layer, twin):
        assert_same_bits(module(X), expected)


def test_a_write_that_others_would_miss_is_refused(layer):
    before = layer.weight.clone()
    assert layer.share_memory().weight.is_shared()
    for module in (layer, sent(layer)):
        for write in (torch.Tensor.zero_, lambda w: w.copy_(-before), lambda w: w.requires_grad_()):
            with pytest.raises(unweight.UnweightError, match="decompress_model before share"):
                write(module.weight)
        assert_same_bits(module.weight, before)
    assert not copy.deepcopy(layer).weight.zero_().any()
    assert unweight.decompress_model(layer).share_memory().weight.is_shared()


def exchange(w, rank):
    out = torch.empty(w.shape, dtype=w.dtype)
    operations = [dist.P2POp(dist.isend, w, 1 - rank), dist.P2POp(dist.irecv, out, 1 - rank)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return out


def into(out, collective, *inputs, **options):
    work = collective(out, *inputs, **options)
    if isinstance(work, dist.Work):
        work.wait()
    return torch.stack(out) if isinstance(out, list) else out


def blank(rows=64):
    return torch.zeros(rows, 128, dtype=torch.bfloat16)


def objects(w, rank):
    found = [None, None]
    dist.all_gather_object(found, w)
    return torch.stack(found)


def gathered(part, parts, rank):
    dist.gather(part, None if rank else parts)
    return torch.stack(parts)


READS = {
    "all_gather": lambda w, r: into([blank(), blank()], dist.all_gather, w),
    "all_gather, later": lambda w, r: into([blank(), blank()], dist.all_gather, w, async_op=True),
    "all_gather_single": lambda w, r: into(blank(128), dist.all_gather_single, w),
    "all_gather_object": objects,
    "all_to_all_single": lambda w, r: into(blank(), dist.all_to_all_single, w),
    "reduce_scatter": lambda w, r: into(blank(32), dist.reduce_scatter, list(w.chunk(2))),
    "reduce_scatter_single": lambda w, r: into(blank(32), dist.reduce_scatter_single, w),
    "gather": lambda w, r: gathered(w, [blank(), blank()], r),
    "scatter": lambda w, r: into(blank(), dist.scatter, None if r else [w, w], 0),
    "send": lambda w, r: into(blank(), dist.recv, 0) if r else (dist.send(w, 1), w)[1],
    "isend": exchange,
    "functional all_reduce": lambda w, r: functional.all_reduce(w, "sum", dist.group.WORLD) * 1,
}
WRITES = {
    "broadcast": lambda w, r: into(w, dist.broadcast, 0),
    "all_reduce": lambda w, r: into(w, dist.all_reduce),
    "all_reduce of data, later": lambda w, r: into(w.data, dist.all_reduce, async_op=True),
    "all_reduce of rows": lambda w, r: into(w[8:], dist.all_reduce),
    "reduce": lambda w, r: into(w, dist.reduce, 0),
    "all_gather to it": lambda w, r: into(list(w.chunk(2)), dist.all_gather, blank(32) + r),
    "all_gather_single to it": lambda w, r: into(w, dist.all_gather_single, blank(32) + r),
    "scatter to it": lambda w, r: into(w, dist.scatter, None if r else [blank(), blank()], 0),
    "gather to it": lambda w, r: gathered(blank(32) + r, list(w.zero_().chunk(2)), r),
    "recv": lambda w, r: into(w, dist.recv, 0) if r else into(w.zero_(), dist.send, 1),
}


def run_rank(rank, folder, models, expected):
    """`models` has come through the arguments of a spawned process."""
    assert_same_bits(models[0](X), expected)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    for name, collective in (READS | WRITES).items():
        ours = copy.deepcopy(models[rank])
        dense = unweight.decompress_model(copy.deepcopy(ours)).requires_grad_(False)
        results = [collective(model[0].weight, rank) for model in (dense, ours)]
        assert torch.equal(*results) and torch.equal(ours[0].weight, dense[0].weight), name
        assert bool(ours[0].packed) == (name in READS), name
    model = models[rank].append(nn.LayerNorm(64, dtype=torch.bfloat16))
    nn.parallel.DistributedDataParallel(model)(X).sum().backward()
    assert_same_bits(model[0](X), expected)
    assert model[0].packed
    dist.destroy_process_group()


@pytest.mark.slow
def test_spawned_processes_and_collectives(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dense = [nn.Sequential(dense_linear(with_outliers(64, 128, seed=i))) for i in range(2)]
    models = list(map(unweight.compress_model, dense))
    torch.multiprocessing.spawn(run_rank, (tmp_path, models, models[0](X)), nprocs=2)
