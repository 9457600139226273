"""`unweight tune`."""

from pathlib import Path

import click

from unweight.cli import show
from unweight.cli.console import Report, blaming, plain, reporting
from unweight.cli.options import PATH, device_option, force_option, parse_counts, revision_option
from unweight.sizes import parse_size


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
@force_option
@reporting(show.tuned)
def tune(
    bundle: str,
    batch_sizes: list[int],
    output: Path,
    memory_budget: int | None,
    device_map: str,
    revision: str | None,
    force: bool,
) -> Report:
    """Find the fastest plan for BUNDLE on this machine."""
    from unweight.checkpoint import hub, repo_files

    folder = hub.locate(bundle, revision, select=repo_files.to_load).folder
    from unweight.tuning.tune_bundle import tune_bundle

    def say(line: str) -> None:
        click.echo(plain(line), err=True)

    with blaming(folder, "cannot be tuned"):
        return tune_bundle(folder, output, batch_sizes, memory_budget, device_map, say, force)
