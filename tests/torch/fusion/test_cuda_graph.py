"""Capturing a function as a graph, in the stand-in for torch's graphs."""

import gc

import pytest
import torch

from unweight.torch.fusion import cuda_graph

from ptx import Fault
from ptx.graphs import Graphs

X = torch.arange(12).view(3, 4)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return Graphs(monkeypatch)


@pytest.mark.parametrize(
    "wait", [lambda x: x.sum().item(), lambda x: x[x > 0], torch.unique, lambda x: x.to("meta")]
)
def test_the_rehearsal_refuses_what_would_break_a_capture(wait, gpu):
    with pytest.raises(cuda_graph.Uncapturable, match="the host"):
        cuda_graph.Graph(lambda: wait(X), X.device)
    assert not gpu.captures


def test_the_stand_in_frees_a_workspace_that_graphs_share():
    stream, shared = torch.cuda.Stream(), [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph in shared:
        with torch.cuda.graph(graph, stream=stream):
            X.neg()
    del shared[0]
    with pytest.raises(Fault, match="workspace"):
        graph.replay()


def test_more_graphs_than_torch_has_streams_outlive_each_other(gpu):
    def capture(count):
        return [cuda_graph.Graph(X.neg, X.device) for _ in range(count)]

    survivors = capture(40)
    streams = {graph.stream for graph in gpu.live}
    del survivors[20:]
    for graph in survivors + capture(20):
        graph.replay()
        assert torch.equal(graph.result, -X)
        assert {live.stream for live in gpu.live} == streams  # None is made while one is idle.


def test_a_failed_capture_that_a_traceback_keeps_harms_no_later_one(gpu):
    gpu.failure = RuntimeError("out of memory")
    with pytest.raises(RuntimeError) as kept:
        cuda_graph.Graph(X.neg, X.device)
    later = cuda_graph.Graph(X.neg, X.device)
    del kept
    gc.collect()
    later.replay()
    assert torch.equal(later.result, -X)
