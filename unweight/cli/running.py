"""generate, tune and bench: the commands that run compressed weights."""

import dataclasses
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from unweight.cli import show
from unweight.cli.bundles import PATH, revision_option
from unweight.cli.console import Report, plain, reporting, wants_json


def parse_counts(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[1-9]\d*\s*([,x]\s*[1-9]\d*\s*)*", text):
        raise click.BadParameter(f"expected positive integers, as in {option.default}")
    return [int(number) for number in re.split("[,x]", text)]


def parse_size(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(
        r"\s*(\d[\d_]*(?:\.\d+)?|\d{1,3}(?:,\d{3})+)\s*(?:([kmgt])(i?))?b?\s*", text.lower()
    )
    if not found:
        raise click.BadParameter("expected a size, as in 600MB, 14.5GB or 12GiB")
    number, prefix, binary = found.groups()
    unit = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return int(Decimal(re.sub("[_,]", "", number)) * unit)


device_option = click.option(
    "--device",
    "device_map",
    default="cpu",
    show_default=True,
    metavar="D",
    help="cpu, cuda, cuda:N or auto.",
)


def loading_options(command: Callable[..., Any]) -> Any:
    """The options that go to `from_pretrained`."""
    for option in (
        click.option("--plan", type=PATH, metavar="FILE", help="A plan from `unweight tune`."),
        device_option,
        click.option(
            "--resident",
            type=click.Choice(["palette", "huffman"]),
            default="palette",
            show_default=True,
            help="huffman takes a tenth less memory, and is slower.",
        ),
        click.option("--exact", is_flag=True, help="Give the original's very logits, more slowly."),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("bundle")
@click.argument("prompt")
@click.option(
    "--max-new-tokens", type=click.IntRange(min=1), default=128, show_default=True, metavar="N"
)
@loading_options
@revision_option
@reporting(show.generated)
def generate(
    bundle: str, prompt: str, max_new_tokens: int, revision: str | None, **options: Any
) -> Report:
    """Stream an answer to PROMPT from the compressed weights."""
    from unweight.bundle import hub

    folder = hub.locate(bundle, revision).path
    from unweight.torch import generation

    write = (lambda text: None) if wants_json() else show.generated_text
    return dataclasses.asdict(generation.generate(folder, prompt, max_new_tokens, write, **options))


@click.command()
@click.argument("bundle")
@click.option(
    "--batch-sizes", default="1,16", show_default=True, metavar="N,N", callback=parse_counts
)
@click.option("-o", "--output", type=PATH, default="plan.toml", show_default=True, metavar="FILE")
@click.option(
    "--memory-budget",
    metavar="SIZE",
    callback=parse_size,
    help="The most for weights and their scratch, as in 14GB. The cache and activations are extra.",
)
@device_option
@revision_option
@reporting(show.tuned)
def tune(
    bundle: str,
    batch_sizes: list[int],
    output: Path,
    memory_budget: int | None,
    device_map: str,
    revision: str | None,
) -> Report:
    """Find the fastest plan for BUNDLE on this machine."""
    from unweight.bundle import hub

    folder = hub.locate(bundle, revision).path
    from unweight.tuning.tune_bundle import tune_bundle

    def say(line: str) -> None:
        click.echo(plain(line), err=True)

    return tune_bundle(folder, output, batch_sizes, memory_budget, device_map, say)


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
