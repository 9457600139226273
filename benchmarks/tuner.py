"""Runs `unweight tune` on a real model, and measures its plans afresh through `generate`.

Usage: python benchmarks/tuner.py [MODEL]
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import click
import torch

from unweight.bundle import hub
from unweight.bundle.checkpoint import open_checkpoint
from unweight.bundle.compress import compress
from unweight.bundle.presets import Preset
from unweight.plans import RESIDENT_FORMS
from unweight.torch.pretrained import from_pretrained
from unweight.tuning.timing import median_seconds
from unweight.tuning.tune_bundle import tune_bundle

BATCH_SIZES = (1, 16)
NEW_TOKENS = 16
ROUNDS = 9


def measure(bundle: Path, plan: Path) -> None:
    start = time.perf_counter()
    tune_bundle(bundle, plan, BATCH_SIZES, None, "cpu", lambda line: None)
    print(f"Tuning for batch sizes {BATCH_SIZES} took {time.perf_counter() - start:.0f} s")
    models = {"default": from_pretrained(bundle), "plan": from_pretrained(bundle, plan=plan)}
    options = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for size in BATCH_SIZES:
        ids = torch.arange(10, 10 + size)[:, None]
        rivals = {name: partial(m.generate, ids, **options) for name, m in models.items()}
        for name, seconds in median_seconds(rivals, ROUNDS).items():
            print(f"Batch {size}, {name}: {size * NEW_TOKENS / seconds:.1f} tokens/s")

    sizes = [from_pretrained(bundle, form).get_memory_footprint() for form in RESIDENT_FORMS]
    budget = sum(sizes) // 2
    report = tune_bundle(bundle, plan, BATCH_SIZES, budget, "cpu", lambda line: None)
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
        compress(open_checkpoint(hub.locate(model)), bundle, Preset("inference"))
        measure(bundle, Path(folder, "plan.toml"))


if __name__ == "__main__":
    main()
