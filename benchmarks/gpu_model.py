"""Times greedy decoding with a Llama-8B-shaped model, dense and compressed, under CUDA graphs.

Both run the graphs that `unweight generate` runs, and every token is read out before the next step.
The weights are random, so it needs no download. It prints one JSON object for each batch size.
With the argument `tune` it runs the tuner on four such layers instead, and prints the plan.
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
from unweight.integrations.transformers.decoder.graphs import replay_step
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
CONTEXT = 300  # With the tokens that are then added, it stays within one static cache of 512.
STEPS = 16  # In each timing.
ROUNDS = 7


def random_model(sizes: dict[str, Any], device: torch.device) -> Any:
    with device:
        config = transformers.LlamaConfig(**sizes)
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
        torch.manual_seed(0)
        self._ids = torch.randint(config.vocab_size, (batch, 1), device=device)
        shape = 2, batch, config.num_key_value_heads, CONTEXT, config.head_dim
        for layer in range(config.num_hidden_layers):
            keys, values = torch.randn(shape, dtype=torch.bfloat16, device=device)
            self._cache.update(keys, values, layer)

    def step(self) -> Tensor:
        inputs = {"input_ids": self._ids, "past_key_values": self._cache}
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
    model = compressed(random_model(sizes, device), huffman_every=2)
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
    dense = random_model(TOY if toy else LLAMA_8B, device)
    for form, huffman_every in (("palette", 0), ("every other layer Huffman", 2)):
        ours = compressed(dense, huffman_every)
        for batch in (1,) if toy else (1, 16, 64):
            row = compare(dense, ours, batch, *((1, 1) if toy else (STEPS, ROUNDS)))
            if not row["Logits differ by"] < (0.02 if toy else 0.2):
                raise click.ClickException(f"the logits differ from the dense model's: {row}")
            gpu_rows.emit(launcher, "A model beside dense", {"Weights": form} | row)
        del ours


if __name__ == "__main__":
    main()
