"""Measures Python's share of a token, in the commands' loop and in transformers' `generate`.

Usage: python benchmarks/token_loop.py [MODEL] [--threads N] [--tokens N] [--rounds N]
It prints a Markdown table, then the first token's wait for a follow-up with and without the cache.
"Python" is all the time outside the native calls for the layers and the head, so it includes
torch's work to pick a token. It is a mean over the answer, so it includes the occasional checks.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import click
import torch

from unweight import _native
from unweight.checkpoint import hub, repo_files
from unweight.integrations.transformers.text.generation import TextModel
from unweight.integrations.transformers.text.load import load_text_model
from unweight.torch.engine.model import NativeModel

HISTORY = "The history of the printing press is long. " * 100
SETTINGS: dict[str, dict[str, Any]] = {
    "Greedy": {"do_sample": False},
    "Sampled, top-k 50 and top-p 0.9": {"do_sample": True, "top_k": 50, "top_p": 0.9},
}


def timed(owner: type, name: str, spans: list[tuple[float, float]]) -> Any:
    """A patch that adds the start and the end of each call of a native method to `spans`."""
    method = getattr(owner, name)

    def call(*args: Any) -> None:
        start = time.perf_counter()
        method(*args)
        spans.append((start, time.perf_counter()))

    return mock.patch.object(owner, name, call)


def token_milliseconds(run: Callable[[], object]) -> tuple[float, float]:
    """The mean time of a token after the first, and of its part that is not native."""
    steps: list[tuple[float, float]] = []
    heads: list[tuple[float, float]] = []
    with timed(_native.Model, "run", steps), timed(_native.Matrix, "multiply", heads):
        run()
    if len(steps) < 2:
        raise click.ClickException("the native engine did not decode with this model")
    first, last = steps[0][1], steps[-1][1]
    native = sum(end - start for start, end in steps + heads if first <= start < last)
    scale = 1e3 / (len(steps) - 1)
    return (last - first) * scale, (last - first - native) * scale


def calls_a_token(run: Callable[[], object]) -> int:
    """The median count of functions that Python calls between two steps of the engine."""
    counts = [0]

    def count(frame: Any, event: str, _: Any) -> None:
        counts[-1] += event in ("call", "c_call")
        if event == "call" and frame.f_code is NativeModel.run.__code__:
            counts.append(0)

    sys.setprofile(count)
    try:
        run()
    finally:
        sys.setprofile(None)
    return statistics.median_low(counts[2:-1])


@torch.inference_mode()
def compare_loops(ours: TextModel, tokens: int, rounds: int) -> None:
    model, prompt = ours.model, ours.encode_prompt("Tell me a long story.")
    ids = torch.tensor([prompt])
    stock = partial(model.generate, ids, attention_mask=torch.ones_like(ids))
    loops: dict[str, Callable[[int], object]] = {
        "Unweight's": lambda limit: ours.generate(prompt, limit, lambda _: None),
        "`model.generate`": lambda limit: stock(max_new_tokens=limit),
    }
    print("| Picking | Loop | Calls a token | ms a token | Of those, Python | Python's share |")
    print("| --- | --- | --- | --- | --- | --- |")
    for picking, settings in SETTINGS.items():
        model.generation_config.update(**settings)
        # Counting also warms up, and leaves our loop one step of the prompt to compute.
        calls = [calls_a_token(partial(loop, 10)) for loop in loops.values()]
        times = [
            [token_milliseconds(partial(loop, tokens)) for loop in loops.values()]
            for _ in range(rounds)
        ]
        for name, count, own in zip(loops, calls, zip(*times, strict=True), strict=True):
            whole, python = map(statistics.median, zip(*own, strict=True))
            figures = f"{count} | {whole:.1f} | {python:.2f} | {python / whole:.1%}"
            print(f"| {picking} | {name} | {figures} |")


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
@click.option("--tokens", default=128)
@click.option("--rounds", default=3)
def main(model: str, threads: int, tokens: int, rounds: int) -> None:
    torch.set_num_threads(threads)
    ours = load_text_model(hub.locate(model, select=repo_files.to_load).path, keeps_cache=True)
    compare_loops(ours, tokens, rounds)
    time_follow_up(ours)


if __name__ == "__main__":
    main()
