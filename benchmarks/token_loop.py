"""Times the commands' token loop against transformers' `generate`, on one compressed model.

Usage: python benchmarks/token_loop.py [MODEL] [--threads N]
It prints a Markdown table, then the first token's wait for a follow-up with and without the cache.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch

from unweight.bundle import hub, repo_files
from unweight.integrations.transformers.text.generation import TextModel
from unweight.integrations.transformers.text.load import load_text_model

NEW_TOKENS = 64
ROUNDS = 5
HISTORY = "The history of the printing press is long. " * 100
SETTINGS: dict[str, dict[str, Any]] = {
    "Greedy": {"do_sample": False},
    "Sampled, top-k 50 and top-p 0.9": {"do_sample": True, "top_k": 50, "top_p": 0.9},
}


def decode_milliseconds(model: torch.nn.Module, run: Callable[[], object]) -> tuple[float, float]:
    """The median time of a token, and of its part that lies between two forward passes."""
    starts: list[float] = []
    ends: list[float] = []
    with (
        model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter())),
        model.register_forward_hook(lambda *_: ends.append(time.perf_counter())),
        torch.inference_mode(),
    ):
        run()
    steps = range(2, len(starts))
    return (
        1e3 * statistics.median(starts[i] - starts[i - 1] for i in steps),
        1e3 * statistics.median(starts[i] - ends[i - 1] for i in steps),
    )


def compare_loops(ours: TextModel) -> None:
    model, prompt = ours.model, ours.encode_prompt("Tell me a story.")
    ids = torch.tensor([prompt])
    loops = {
        "Unweight's": partial(ours.generate, prompt, NEW_TOKENS, lambda _: None),
        "`model.generate`": partial(
            model.generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS
        ),
    }
    print("| Picking | Loop | ms a token | Of those, between forward passes |")
    print("| --- | --- | --- | --- |")
    for picking, settings in SETTINGS.items():
        model.generation_config.update(eos_token_id=None, **settings)
        rounds = [
            [decode_milliseconds(model, run) for run in loops.values()] for _ in range(ROUNDS)
        ]
        for name, times in zip(loops, zip(*rounds, strict=True), strict=True):
            whole, between = map(statistics.median, zip(*times, strict=True))
            print(f"| {picking} | {name} | {whole:.1f} | {between:.2f} |")


def time_follow_up(ours: TextModel) -> None:
    messages = [{"role": "user", "content": HISTORY}]
    first = ours.generate(ours.encode_chat(messages), 16, lambda _: None)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}]
    for model in (ours, TextModel(ours.model, ours.tokenizer)):
        done = model.generate(ours.encode_chat(messages), 1, lambda _: None)
        print(
            f"A follow-up of {done.prompt_tokens} tokens, {done.cached_tokens} of them cached: "
            f"the first token after {done.first_token_seconds:.2f} s"
        )


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--threads", default=2)
def main(model: str, threads: int) -> None:
    torch.set_num_threads(threads)
    ours = load_text_model(hub.locate(model, select=repo_files.to_load).path, keeps_cache=True)
    compare_loops(ours)
    time_follow_up(ours)


if __name__ == "__main__":
    main()
