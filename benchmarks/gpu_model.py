"""Times one decode step of a Llama-8B-shaped model, dense and compressed, under CUDA graphs.

The weights are random, so it needs no download. It prints one JSON object for each batch size.
"""

import copy
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unweight.torch.convert import compress_model
from unweight.tuning.graphs import graph_seconds


class Sizes(NamedTuple):
    layers: int = 32
    hidden: int = 4096
    mlp: int = 14336
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256
    context: int = 512


class Layer(nn.Module):
    """The work of a Llama layer for the last token of a full cache."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden, self.head_size = sizes.hidden, sizes.hidden // sizes.heads
        linear = partial(nn.Linear, bias=False, dtype=torch.bfloat16)
        self.q, self.o = (linear(hidden, hidden) for _ in range(2))
        self.k, self.v = (linear(hidden, sizes.key_heads * self.head_size) for _ in range(2))
        self.gate, self.up = (linear(hidden, sizes.mlp) for _ in range(2))
        self.down = linear(sizes.mlp, hidden)

    def forward(self, x: Tensor, cache: Tensor, turn: Tensor) -> Tensor:
        normed = F.rms_norm(x, x.shape[-1:])
        q, k, v = (p(normed).view(len(x), -1, 1, self.head_size) for p in (self.q, self.k, self.v))
        q, k = (t * turn[0] + t.roll(self.head_size // 2, -1) * turn[1] for t in (q, k))
        cache[0, :, :, -1:], cache[1, :, :, -1:] = k, v
        attended = F.scaled_dot_product_attention(q, cache[0], cache[1], enable_gqa=True)
        x = x + self.o(attended.flatten(1))
        normed = F.rms_norm(x, x.shape[-1:])
        return torch.add(x, self.down(F.silu(self.gate(normed)) * self.up(normed)))


class Model(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.hidden, dtype=torch.bfloat16)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.head = nn.Linear(sizes.hidden, sizes.vocabulary, bias=False, dtype=torch.bfloat16)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor, caches: Tensor, turn: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cache, turn)
        logits: Tensor = self.head(F.rms_norm(x, x.shape[-1:]))
        return logits


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))


@torch.no_grad()
def bench_model(
    sizes: Sizes, batch_sizes: Sequence[int], device: torch.device
) -> Iterator[dict[str, Any]]:
    with device:
        models = {"dense": Model(sizes)}
    start = time.perf_counter()
    models["unweight"] = compress_model(copy.deepcopy(models["dense"]))
    packing_seconds = time.perf_counter() - start
    head_size = sizes.hidden // sizes.heads
    noise = partial(torch.randn, dtype=torch.bfloat16, device=device)
    for batch in batch_sizes:
        tokens = torch.randint(sizes.vocabulary, (batch,), device=device)
        caches = noise(sizes.layers, 2, batch, sizes.key_heads, sizes.context, head_size)
        inputs = tokens, caches, noise(2, head_size).tanh()
        dense, ours = (model(*inputs).float() for model in models.values())
        seconds = graph_seconds({name: partial(model, *inputs) for name, model in models.items()})
        yield {
            "batch": batch,
            "tokens_per_second": {name: batch / taken for name, taken in seconds.items()},
            "weight_bytes": {name: weight_bytes(model) for name, model in models.items()},
            "logits_relative_difference": float((ours - dense).norm() / dense.norm()),
            "packing_seconds": packing_seconds,
        }


if __name__ == "__main__":
    for result in bench_model(Sizes(), (1, 16, 64), torch.device("cuda")):
        print(json.dumps(result), flush=True)
