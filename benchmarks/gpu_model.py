"""Times greedy decoding with a model of Llama 8B's sizes, dense and compressed, under CUDA graphs.

Both run the graphs that `unweight generate` runs, and every token is read out before the next step.
Both have Phi-3's layer, which is Llama's with one matrix for q, k and v and one for gate and up. So
each side runs four matmuls a layer, and they differ only in compression. The weights are random, so
it needs no download, and a small card gets fewer layers. It prints one JSON object for each batch
size. With the argument `tune` it runs the tuner on four Llama layers instead, and prints the plan.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import click
import torch
import transformers
from torch import Tensor

from unweight.cuda import selection
from unweight.integrations.models import compress_model
from unweight.integrations.transformers.decoder.graphs import MEMORY_SHARE, replay_step
from unweight.integrations.transformers.decoder.lending import cache_argument
from unweight.tuning import graphs
from unweight.tuning.timing import median_seconds
from unweight.tuning.tuner import tune

import gpu_rows

LLAMA_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
TOY = dict(zip(LLAMA_8B, (1, 64, 128, 4, 2, 100), strict=True))
BATCHES = (1, 16, 64)
CONTEXT = 300
CAPACITY = 512  # Of the static cache, which also holds the tokens that are then added.
STEPS = 16  # In each timing.
ROUNDS = 7


def fitted(sizes: dict[str, int], free_bytes: int) -> dict[str, int]:
    """`sizes` with as many layers as fit. The vocabulary shrinks with them, to keep its share."""
    layers, hidden, inner, heads, kv_heads, vocabulary = sizes.values()
    kv_width = 2 * kv_heads * hidden // heads
    weight_bytes = 2 * hidden * (2 * hidden + kv_width + 3 * inner + 2 * vocabulary // layers)
    cache_bytes = 2 * kv_width * CAPACITY * sum(BATCHES)
    # Our copy starts dense. Each side has its caches, and graphs take only a share of what is free.
    layer_bytes = int(2 * weight_bytes + (2 + 1 / MEMORY_SHARE) * cache_bytes)
    kept = gpu_rows.layers_that_fit(layers, layer_bytes, free_bytes)
    return sizes | {"num_hidden_layers": kept, "vocab_size": vocabulary * kept // layers}


def random_model(family: str, sizes: dict[str, Any], device: torch.device) -> Any:
    with device:
        no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        config = transformers.AutoConfig.for_model(family, **sizes, **no_tokens)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def compressed(dense: Any, huffman_every: int = 0) -> Any:
    model = copy.deepcopy(dense)
    for layer in model.model.layers[::-huffman_every] if huffman_every else ():
        compress_model(layer, "huffman")
    return compress_model(model)


class Decoding:
    """A batch of sequences whose contexts are noise. A step that cannot be replayed raises."""

    def __init__(self, model: Any, batch: int) -> None:
        config, device = model.config, model.device
        self._model, self._cache = model, transformers.DynamicCache(config=config)
        self._cache_argument = cache_argument(model)
        torch.manual_seed(0)
        self._ids = torch.randint(config.vocab_size, (batch, 1), device=device)
        head_size = config.hidden_size // config.num_attention_heads
        shape = 2, batch, config.num_key_value_heads, CONTEXT, head_size
        for layer in range(config.num_hidden_layers):
            keys, values = torch.randn(shape, dtype=torch.bfloat16, device=device)
            self._cache.update(keys, values, layer)

    def step(self) -> Tensor:
        inputs = {"input_ids": self._ids, self._cache_argument: self._cache}
        logits: Tensor = replay_step(self._model, inputs).logits
        self._ids = logits.argmax(-1)
        self._ids.tolist()  # A server has to see each token.
        return logits

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.step()


@torch.no_grad()
def compare(dense: Any, ours: Any, batch: int, steps: int, rounds: int) -> dict[str, Any]:
    decodings = {"dense": Decoding(dense, batch), "ours": Decoding(ours, batch)}
    expected, logits = (decoding.step().float() for decoding in decodings.values())
    seconds = median_seconds({name: partial(d.run, steps) for name, d in decodings.items()}, rounds)
    return {
        "Batch": batch,
        "Dense tokens/s": batch * steps / seconds["dense"],
        "Tokens/s": batch * steps / seconds["ours"],
        "Times dense": seconds["dense"] / seconds["ours"],
        "Share of memory": ours.get_memory_footprint() / dense.get_memory_footprint(),
        "Logits differ by": float((logits - expected).norm() / expected.norm()),
    }


@torch.no_grad()
def tune_model(
    sizes: dict[str, Any], batch_sizes: Sequence[int], device: torch.device
) -> dict[str, Any]:
    model = compressed(random_model("llama", sizes, device), huffman_every=2)
    ones = partial(torch.ones, device=device)
    steps = {
        batch: partial(
            model,
            input_ids=ones(batch, 1, dtype=torch.int64),
            attention_mask=ones(batch, 1, 1, 1, dtype=torch.bool),  # None would be searched.
            use_cache=False,
        )
        for batch in batch_sizes
    }

    def timer(batch: int) -> float:
        return graphs.graph_seconds({"step": steps[batch]}, rounds=1, replays=3)["step"]

    plan, rates, _ = tune(model, device, batch_sizes, timer)
    return {"tokens_per_second": rates, "plan": plan.to_toml()}


@click.command(help=__doc__)
@click.argument("mode", type=click.Choice(["tune"]), required=False)
@click.option("--toy", is_flag=True, help="Tiny sizes, to try the benchmark itself.")
def main(mode: str | None, toy: bool) -> None:
    launcher, device = selection.launcher_for(0), gpu_rows.device()
    if mode == "tune":
        sizes = TOY if toy else LLAMA_8B | {"num_hidden_layers": 4, "vocab_size": 4096}
        tuned = tune_model(sizes, (1,), device)
        before, after = tuned["tokens_per_second"][1]
        figures = {"Tokens/s before": before, "Tokens/s after": after, "plan": tuned["plan"]}
        gpu_rows.emit(launcher, "The tuner", figures)
        return
    whole = TOY if toy else LLAMA_8B
    sizes = fitted(whole, torch.cuda.mem_get_info(device)[0])
    layers = f"{sizes['num_hidden_layers']} of {whole['num_hidden_layers']}"
    dense = random_model("phi3", sizes, device)
    for form, huffman_every in (("palette", 0), ("every other layer Huffman", 2)):
        ours = compressed(dense, huffman_every)
        for batch in (1,) if toy else BATCHES:
            row = compare(dense, ours, batch, *((1, 1) if toy else (STEPS, ROUNDS)))
            if not row["Logits differ by"] < (0.02 if toy else 0.2):
                raise click.ClickException(f"the logits differ from the dense model's: {row}")
            labels = {"Layers": layers, "Weights": form}
            gpu_rows.emit(launcher, "A model beside dense", labels | row)
        del ours


if __name__ == "__main__":
    main()
