"""Runs `unweight tune` on a real model, and measures its plans afresh through `generate`.

Usage: python benchmarks/tuner.py [MODEL]
"""

import math
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

from unweight.archive.compress import compress
from unweight.bundle.presets import Preset
from unweight.checkpoint import hub
from unweight.checkpoint.folder import open_model
from unweight.codec.forms import RESIDENT_FORMS
from unweight.integrations.models import from_pretrained
from unweight.plans import Choice, read_plan
from unweight.tuning.search import noise, paired_gains
from unweight.tuning.tune_bundle import tune_bundle

BATCH_SIZES = (1, 16)
NEW_TOKENS = 4
ROUNDS = 60


def measure(bundle: Path, plan: Path) -> None:
    start = time.perf_counter()
    tune_bundle(bundle, plan, BATCH_SIZES, None, "cpu", lambda line: None, force=True)
    print(f"Tuning for batch sizes {BATCH_SIZES} took {time.perf_counter() - start:.0f} s")
    default, planned = from_pretrained(bundle), from_pretrained(bundle, plan=plan)
    options = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def seconds(size: int, model: Any) -> float:
        ids, start = torch.arange(10, 10 + size)[:, None], time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return time.perf_counter() - start

    for size, choices in read_plan(plan).batches.items():
        changed = {k.projection: c[:2] for k, c in choices.items() if c != Choice("direct")}
        (gains,) = paired_gains(default, [planned], partial(seconds, size), ROUNDS)
        ratio, error = math.exp(statistics.median(gains)), noise(gains)
        print(f"Batch {size}: {ratio:.2f} +- {error:.2f} times the default; changed: {changed}")

    sizes = [from_pretrained(bundle, form).get_memory_footprint() for form in RESIDENT_FORMS]
    budget = sum(sizes) // 2
    report = tune_bundle(bundle, plan, BATCH_SIZES, budget, "cpu", lambda line: None, force=True)
    held = from_pretrained(bundle, plan=plan).get_memory_footprint()
    print(f"Bytes as palette and as Huffman: {sizes[0]:,} and {sizes[1]:,}")
    print(f"A budget of {budget:,} makes {len(report['hard_layers'])} layers hard")
    print(f"That plan holds {held:,}, and {report['memory_bytes']:,} with its scratch")


@click.command(help=__doc__)
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--threads", default=2, show_default=True)
def main(model: str, threads: int) -> None:
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "bundle")
        compress(open_model(hub.locate(model)), bundle, Preset("inference"))
        measure(bundle, Path(folder, "plan.toml"))


if __name__ == "__main__":
    main()
