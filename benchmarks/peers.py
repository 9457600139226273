"""Runs Unweight and its peers in turn, and writes the table and the plot of docs/benchmarks.md.

Run it through benchmarks/compare, which installs them. CONVERTER is llama.cpp's GGUF converter.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import click

from unweight import _native
from unweight.bundle import hub
from unweight.bundle.checkpoint import open_checkpoint
from unweight.bundle.compress import compress
from unweight.bundle.presets import PURPOSES, Preset
from unweight.torch.backends.cpu import processor_name
from unweight.tuning.linear_bench import bench_linear

import peer_codecs
import peer_models
from race import THREADS, Row

DOCS = Path(__file__).parents[1] / "docs"
MODELS = {
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite MoE": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
PACKAGES = ("torch", "transformers", "llama-cpp-python", "zipnn", "lmzip")


def measure(converter: Path) -> Iterator[Row]:
    sources = {label: hub.locate(name) for label, name in MODELS.items()}
    main = next(iter(sources.values()))
    yield from peer_codecs.in_memory(main.path / "model.safetensors")
    with tempfile.TemporaryDirectory() as folder:
        yield from peer_codecs.file_to_file(main.path / "model.safetensors", Path(folder))
    (batch,) = bench_linear(14336, 4096, [1], THREADS)["batches"]
    read, ceiling = batch["weight_gb_per_second"], batch["ceiling_gb_per_second"]
    yield Row(
        "Batch-1 matmul",
        "memory-read ceiling",
        f"{read:.1f} GB/s",
        f"{ceiling:.1f} GB/s",
        read / ceiling,
        0.9,
        1e9 * ceiling,
    )
    for label, source in sources.items():
        with tempfile.TemporaryDirectory() as folder:
            bundles = {
                p: compress(open_checkpoint(source), Path(folder, p), Preset(p)).folder
                for p in PURPOSES
            }
            yield from peer_models.whole_model(
                label, source.path, bundles, converter, source is main
            )


def table_line(row: Row) -> str:
    target = f"{row.target:.2g}x" + ", **missed**" * (row.ratio < row.target)
    cells = *row[:4], f"{row.ratio:.2f}x", target, f"{row.ceiling / 1e9:.0f} GB/s"
    return f"| {' | '.join(map(str, cells))} |"


def describe_processor() -> str:
    return f"{processor_name()}, {_native.active_isa()}, {THREADS} threads"


def describe_machine() -> str:
    zstd = re.search(r"v([\d.]+)", subprocess.check_output(["zstd", "--version"], text=True))
    versions = [
        *(f"{name} {version(name)}" for name in PACKAGES),
        f"zstd {zstd[1] if zstd else ''}",
    ]
    return f"{describe_processor()}. {', '.join(versions)}."


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 0.9 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.work.replace('`', '')}, against {row.peer}" for row in rows]
    colours = ["#2a6f97" if row.ratio >= 1 else "#c8553d" for row in rows]
    axes.bar_label(
        axes.barh(labels, [row.ratio for row in rows], color=colours),
        fmt="%.2fx",
        padding=3,
        bbox={"color": "white", "pad": 1},
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Unweight's speed over the peer's\n{describe_processor()}")
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.argument("converter", type=click.Path(exists=True, path_type=Path))
def main(converter: Path) -> None:
    rows = []
    for row in measure(converter):
        rows.append(row)
        click.echo(table_line(row))
    heading = (
        "| Work | Peer | Unweight | The peer | Ratio | Target | Ceiling |\n" + "| --- " * 7 + "|"
    )
    table = "\n".join([describe_machine(), "", heading, *map(table_line, rows)])
    page = DOCS / "benchmarks.md"
    page.write_text(
        re.sub(r"(?s)(?<=<!-- peers -->\n).*(?=<!-- /peers -->)", table + "\n", page.read_text())
    )
    plot(rows, DOCS / "peers.png")


if __name__ == "__main__":
    main()
