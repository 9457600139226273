"""`unweight bench`."""

import click

from unweight.cli import show
from unweight.cli.console import Report, reporting
from unweight.cli.options import device_option, parse_counts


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
@device_option
@reporting(show.benchmarked)
def bench(shape: list[int], batch_sizes: list[int], threads: int | None, device_map: str) -> Report:
    """Time a compressed Linear against torch on this machine."""
    if len(shape) != 2:
        raise click.BadParameter("expected two sizes, as in 14336x4096", param_hint="'--shape'")
    from unweight.tuning.linear_bench import bench_linear

    return bench_linear(shape[0], shape[1], batch_sizes, threads, device_map)
