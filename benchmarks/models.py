"""Measures real models end to end: bundle sizes, round trips, memory, exactness and decode speed.

Usage: python benchmarks/models.py [MODEL ...]
It prints Markdown tables. Memory is read from /proc, so it needs Linux.
"""

import filecmp
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
import transformers

from unweight import _native
from unweight.archive.compress import compress
from unweight.archive.decompress import decompress
from unweight.bundle.presets import PURPOSES, Preset
from unweight.checkpoint import hub
from unweight.checkpoint.folder import open_model
from unweight.codec.forms import RESIDENT_FORMS
from unweight.integrations.models import from_pretrained
from unweight.torch.backends.cpu import processor_name
from unweight.tuning.timing import COLD_BYTES, median_seconds, memory_reader

from runners import Remote, Transformers

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
PROMPT = "The history of the printing press begins"
NEW_TOKENS = 64
ROUNDS = 5


def measure_bundle(
    source: hub.Location, bundle: Path, purpose: str, threads: int
) -> dict[str, str]:
    checkpoint, restored = open_model(source), bundle.with_suffix(".restored")
    start = time.perf_counter()
    opened = compress(checkpoint, bundle, Preset(purpose, threads=threads))
    middle = time.perf_counter()
    decompress(opened, hub.Location.at(opened.storage), restored, force=True)
    end = time.perf_counter()
    same = all(filecmp.cmp(f.path, restored / f.name, shallow=False) for f in checkpoint.files)
    with Remote(Transformers, bundle, threads) as fresh:
        held, peak = fresh("added_memory", list(range(8)))
    dense = opened.source_bytes
    return {
        f"{purpose}: size": f"{opened.bundle_bytes / dense:.2%}",
        f"{purpose}: compress, decompress": f"{middle - start:.1f} s, {end - middle:.1f} s",
        f"{purpose}: files restored": "identical" if same else "DIFFERENT",
        f"{purpose}: memory added, and its peak": f"{held / dense:.1%}, {peak / dense:.1%}",
    }


@torch.inference_mode()
def measure_running(source: Path, bundles: dict[str, Path], threads: int) -> dict[str, str]:
    models = {
        "transformers BF16": transformers.AutoModelForCausalLM.from_pretrained(source),
        **{f"{purpose} bundle": from_pretrained(path) for purpose, path in bundles.items()},
        "Huffman-resident": from_pretrained(bundles["distribution"], "huffman"),
        "`exact=True`": from_pretrained(bundles["inference"], exact=True),
    }
    inputs = transformers.AutoTokenizer.from_pretrained(source)(PROMPT, return_tensors="pt")

    def run(model: Any, **options: Any) -> Any:
        lengths = {"eos_token_id": None, "max_new_tokens": NEW_TOKENS}
        return model.generate(**inputs, do_sample=False, **lengths, **options)

    def logit_bits(model: Any) -> torch.Tensor:
        output = run(model, output_logits=True, return_dict_in_generate=True)
        return torch.stack(output.logits).view(torch.int32)

    exact = (from_pretrained(bundles["inference"], form, exact=True) for form in RESIDENT_FORMS)
    expected = logit_bits(models["transformers BF16"])
    same = all(torch.equal(expected, logit_bits(model)) for model in exact)
    bits = 8 * models["Huffman-resident"].get_memory_footprint()
    bits /= models["transformers BF16"].num_parameters()
    rivals = {name: partial(run, model) for name, model in models.items()}
    seconds = median_seconds({**rivals, "memory": memory_reader(threads)}, ROUNDS)
    ceiling = COLD_BYTES / seconds.pop("memory")
    results = {
        "Huffman-resident: bits per weight": f"{bits:.2f}",
        "`exact=True`: logits, in both forms": "identical" if same else "DIFFERENT",
    }
    for name, taken in seconds.items():
        rate, speedup = NEW_TOKENS / taken, seconds["transformers BF16"] / taken
        read = rate * models[name].get_memory_footprint()
        results[f"decode, {name}"] = f"{rate:.1f} tokens/s ({speedup:.2f}x), {read / 1e9:.1f} GB/s"
    return results | {"memory-read ceiling": f"{ceiling / 1e9:.1f} GB/s"}


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--threads", default=2, show_default=True)
def main(models: tuple[str, ...], threads: int) -> None:
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    columns: dict[str, dict[str, str]] = {}
    for model in models or MODELS:
        source = hub.locate(model)
        results = columns[source.name] = {}
        with tempfile.TemporaryDirectory() as folder:
            bundles = {purpose: Path(folder, f"model.{purpose}") for purpose in PURPOSES}
            for purpose, bundle in bundles.items():
                results |= measure_bundle(source, bundle, purpose, threads)
            results |= measure_running(source.path, bundles, threads)
    print(
        f"{processor_name()}, {_native.active_isa()}, {threads} threads, "
        f"torch {torch.__version__}, transformers {transformers.__version__}\n"
    )
    print("| |", " | ".join(columns), "|")
    print("| --- " * (1 + len(columns)) + "|")
    for row in results:
        print("|", row, "|", " | ".join(column[row] for column in columns.values()), "|")


if __name__ == "__main__":
    main()
