"""generate and bench: the commands that run compressed weights."""

import dataclasses
import re

import click

from unweight.cli import show
from unweight.cli.bundles import revision_option
from unweight.cli.console import Report, reporting, wants_json


def parse_counts(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[1-9]\d*\s*([,x]\s*[1-9]\d*\s*)*", text):
        raise click.BadParameter(f"expected positive integers, as in {option.default}")
    return [int(number) for number in re.split("[,x]", text)]


@click.command()
@click.argument("bundle")
@click.argument("prompt")
@click.option(
    "--max-new-tokens", type=click.IntRange(min=1), default=128, show_default=True, metavar="N"
)
@click.option("--exact", is_flag=True, help="Give the original's very logits, more slowly.")
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda, cuda:N or auto.")
@revision_option
@reporting(show.generated)
def generate(
    bundle: str, prompt: str, max_new_tokens: int, exact: bool, device: str, revision: str | None
) -> Report:
    """Stream an answer to PROMPT from the compressed weights."""
    from unweight.bundle import hub

    folder = hub.locate(bundle, revision).path
    from unweight.torch import generation

    write = (lambda text: None) if wants_json() else show.generated_text
    return dataclasses.asdict(
        generation.generate(folder, prompt, max_new_tokens, exact, device, write)
    )


@click.command()
@click.option(
    "--shape", default="14336x4096", show_default=True, metavar="OUTxIN", callback=parse_counts
)
@click.option(
    "--batch-sizes",
    default="1,4,16,64,512",
    show_default=True,
    metavar="N,N",
    callback=parse_counts,
)
@click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="[default: torch's]")
@reporting(show.benchmarked)
def bench(shape: list[int], batch_sizes: list[int], threads: int | None) -> Report:
    """Time a compressed Linear against torch on this machine."""
    if len(shape) != 2:
        raise click.BadParameter("expected two sizes, as in 14336x4096", param_hint="'--shape'")
    from unweight.tuning.linear_bench import bench_linear

    return bench_linear(shape[0], shape[1], batch_sizes, threads)
