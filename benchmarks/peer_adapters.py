"""Prints the sizes and times of merged adapters' deltas, beside plain deltas and lmzip's.

It is the `adapters` part of benchmarks/compare. With the `peers` group installed, it runs alone.
"""

import filecmp
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import click
import peft
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import codec_tools as tools
from peer_codecs import BASE, ROUNDS, TUNED, size_of, timed, weights_of, write_next_checkpoint
from race import THREADS, race

LARGE_MODEL, LAYER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "model.layers.12."
CUT_LAYERS, TRAINING_STEPS, STEP_TOKENS = 8, 40, 128
LARGE, FAINT = 0.05, 0.001  # An update's deviation, as a share of its matrix's.
# No option turns the search for a low rank off, so this takes it out of the command.
_WITHOUT_TERMS = """
import os
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # As the command does, before it loads NumPy.
from unweight.cli import main
from unweight.delta.terms import TermFinder
TermFinder.add_terms = lambda self, jobs, pool: jobs
main()
"""


class Case(NamedTuple):
    label: str
    source: Path
    base: Path
    is_timed: bool = False


def _cut_model(dtype: torch.dtype = torch.bfloat16) -> Any:
    return AutoModelForCausalLM.from_pretrained(TUNED, dtype=dtype, num_hidden_layers=CUT_LAYERS)


def _save(model: Any, folder: Path) -> Path:
    model.save_pretrained(folder)
    return folder / "model.safetensors"


def _merge_trained_lora(rank: int, tokens: torch.Tensor) -> Any:
    """Train a LoRA on every projection in FP32, and let PEFT merge it into the BF16 model."""
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    trained = peft.get_peft_model(_cut_model(torch.float32), config)
    optimizer = torch.optim.AdamW(filter(lambda p: p.requires_grad, trained.parameters()), 2e-3)
    for start in torch.randint(len(tokens) - STEP_TOKENS, (TRAINING_STEPS,)):
        batch = tokens[None, start : start + STEP_TOKENS]
        optimizer.zero_grad()
        trained(batch, labels=batch).loss.backward()
        optimizer.step()
    served = peft.get_peft_model(_cut_model(), config)
    peft.set_peft_model_state_dict(served, peft.get_peft_model_state_dict(trained))
    return served.merge_and_unload()


def _trained_cases(folder: Path) -> Iterator[Case]:
    logging.set_verbosity_error()  # It would list the layers that are cut.
    logging.disable_progress_bar()
    torch.manual_seed(0)
    text = "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(TUNED)(text).input_ids)
    base = _save(model := _cut_model(), folder / "cut")
    for rank in (8, 16):
        source = _save(_merge_trained_lora(rank, tokens), folder / "tuned")
        yield Case(f"8 layers of the 135M, a trained LoRA of rank {rank}", source, base)
    direction = torch.randn(model.config.hidden_size)
    projection = torch.outer(direction, direction) / direction.square().sum()
    for layer in model.model.layers:
        for linear in (layer.self_attn.o_proj, layer.mlp.down_proj):
            linear.weight.data -= projection @ linear.weight.data.float()
    yield Case("The same, with a direction projected out", _save(model, folder / "tuned"), base)


def _layer_cases(folder: Path) -> Iterator[Case]:
    with safe_open(weights_of(LARGE_MODEL), "pt") as file:
        names = file.keys()
        layer = {name: file.get_tensor(name) for name in names if name.startswith(LAYER)}
    base, source = folder / "layer.safetensors", folder / "merged.safetensors"
    save_file(layer, base)
    for label, rank, size, update_type, dtype in (
        ("A layer of the 1.7B, a random update of rank 16", 16, LARGE, None, torch.bfloat16),
        ("The same, a fiftieth as large", 16, FAINT, None, torch.bfloat16),
        ("The first, rounded twice", 16, LARGE, torch.bfloat16, torch.bfloat16),
        ("The first, saved as F16", 16, LARGE, None, torch.float16),
        ("The first, at rank 64", 64, LARGE, None, torch.bfloat16),
    ):
        torch.manual_seed(0)
        merged = {name: weight.float() for name, weight in layer.items()}
        for weight in (weight for weight in merged.values() if weight.dim() == 2):
            update = torch.randn(len(weight), rank) @ torch.randn(rank, weight.shape[1])
            weight += (update * size * weight.std() / rank**0.5).to(update_type)
        save_file({name: weight.to(dtype) for name, weight in merged.items()}, source)
        yield Case(label, source, base, (rank, update_type, dtype) == (16, None, torch.bfloat16))


def _full_rank_cases(folder: Path) -> Iterator[Case]:
    tuned = Path(shutil.copyfile(weights_of(TUNED), folder / "tuned.safetensors"))
    yield Case("SmolLM2-135M-Instruct, a full fine-tune", tuned, weights_of(BASE), True)
    moved = write_next_checkpoint(tuned, folder / "moved.safetensors")
    yield Case("It with 3% of its weights moved a step", moved, tuned, True)


def _plain_delta(base: Path) -> tools.Tool:
    def compress(source: Path, target: Path) -> None:
        options = "--base", base, "--threads", THREADS
        tools.run(sys.executable, "-c", _WITHOUT_TERMS, "compress", source, "-o", target, *options)

    return tools.unweight()._replace(compress=compress)


def _measure(case: Case, folder: Path) -> list[str]:
    """Its size, and perhaps its seconds each way: ours, those of a plain delta, and lmzip's."""
    their_base, restored = folder / "base.lmz", folder / "restored"
    source = Path(shutil.copyfile(case.source, folder / "source.safetensors"))
    tools.remove(their_base)
    tools.lmzip().compress(case.base, their_base)
    rivals = {
        "ours": tools.unweight("--base", case.base),
        "plain": _plain_delta(case.base),
        "lmzip": tools.lmzip_delta(source.name),
    }

    def write(name: str) -> float:
        seed = their_base if name == "lmzip" else None
        return timed(rivals[name].compress, source, folder / name, seed)

    def restore(name: str) -> float:
        seconds = timed(rivals[name].decompress, folder / name, restored)
        if not filecmp.cmp(
            source, restored / source.name if restored.is_dir() else restored, False
        ):
            raise click.ClickException(f"{name} did not restore {case.label}")
        return seconds

    times = []
    for run in (write, restore):
        if case.is_timed:
            seconds, _ = race({name: partial(run, name) for name in rivals}, ROUNDS)
            times.append(", ".join(f"{taken:.2f}" for taken in seconds.values()))
        else:
            list(map(run, rivals))
            times.append("")
    sizes = [size_of(folder / name) - (name == "lmzip") * size_of(their_base) for name in rivals]
    return [case.label, *(f"{size / size_of(source):.2%}" for size in sizes), *times]


def table(folder: Path) -> Iterator[str]:
    """Each time is three figures, in the order of the sizes."""
    rows = [["Weights", "Delta", "Plain delta", "lmzip", "`compress`, s", "`decompress`, s"]]
    rows.append(["---"] * len(rows[0]))
    for cases in (_trained_cases, _layer_cases, _full_rank_cases):
        for case in cases(folder):
            rows.append(_measure(case, folder))
            click.echo(rows[-1], err=True)
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        click.echo(next(table(Path(scratch))))
