"""tune and bench: the commands that time compressed weights."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import click

from unweight.cli import show
from unweight.cli.bundles import PATH, revision_option
from unweight.cli.console import Report, plain, reporting
from unweight.errors import UnweightError
from unweight.sizes import parse_size


def parse_counts(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[1-9]\d*\s*([,x]\s*[1-9]\d*\s*)*", text):
        raise click.BadParameter(f"expected positive integers, as in {option.default}")
    return [int(number) for number in re.split("[,x]", text)]


@contextlib.contextmanager
def blaming(folder: Path, failure: str) -> Iterator[None]:
    """Turn whatever a model's files make a library raise into one line that names the model."""
    try:
        yield
    except (UnweightError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().partition("\n\n")[0].split())
        raise UnweightError(f"{folder}: {failure}: {type(error).__name__}: {cause}") from error


device_option = click.option(
    "--device",
    "device_map",
    default="cpu",
    show_default=True,
    metavar="D",
    help="cpu, cuda, cuda:N or auto.",
)


@click.command()
@click.argument("bundle")
@click.option(
    "--batch-sizes", default="1,16", show_default=True, metavar="N,N", callback=parse_counts
)
@click.option("-o", "--output", type=PATH, default="plan.toml", show_default=True, metavar="FILE")
@click.option(
    "--memory-budget",
    type=parse_size,
    metavar="SIZE",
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
    from unweight.bundle import hub, repo_files

    folder = hub.locate(bundle, revision, select=repo_files.to_load).path
    from unweight.tuning.tune_bundle import tune_bundle

    def say(line: str) -> None:
        click.echo(plain(line), err=True)

    with blaming(folder, "cannot be tuned"):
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
