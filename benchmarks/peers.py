"""Runs Unweight beside its peers, and prints the table as Markdown.

Run it through benchmarks/compare, which installs the peers and passes llama.cpp's source as
LLAMA_CPP. With no PARTS, those of the table in docs/benchmarks.md run.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import click

from unweight import _native
from unweight.torch.backends.cpu import processor_name

import peer_adapters
import peer_codecs
import peer_models
from race import THREADS, Row, table

DOCS = Path(__file__).parents[1] / "docs"
PARTS: dict[str, Callable[[peer_models.Setup], Iterator[Row | str]]] = {
    **peer_models.ENGINE_PARTS,
    "linear": peer_models.linear,
    "neighbour": peer_models.neighbour,
    "families": peer_models.new_families,
    "first-token": peer_models.first_token,
    "gain": peer_models.gain,
    "files": lambda setup: peer_codecs.speeds(setup.scratch),
    "sizes": lambda setup: peer_codecs.sizes(setup.scratch),
    "adapters": lambda setup: peer_adapters.table(setup.scratch),
}
USUAL_PARTS = "decode", "large", "four", "sixteen", "prefill", "first-token", "files"
PACKAGES = "torch", "transformers", "lmzip", "openzl", "zipnn"
ISAS = _native.available_isas()[:-1] or ["portable"]


def describe_processor() -> str:
    return f"{processor_name()}, with {ISAS[0]} at best, on {THREADS} threads"


def against_the_best(rows: list[Row]) -> list[Row]:
    """For each work, the row of its fastest peer, on the best instruction set."""
    rows = [row for row in rows if row.isa in ("", ISAS[0])]
    works = dict.fromkeys(row.work for row in rows)
    return [min((r for r in rows if r.work == work), key=lambda r: r.ratio) for work in works]


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 0.9 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    works = (re.sub(r"`|, (m?s|GB/s)$", "", row.work) for row in rows)
    labels = [f"{work}, against {row.peer}" for work, row in zip(works, rows, strict=True)]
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
    axes.set_xlabel(f"Unweight's speed over the fastest peer's\n{describe_processor()}")
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.argument("llama_cpp", type=click.Path(exists=True, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--isa",
    "isas",
    multiple=True,
    type=click.Choice(ISAS),
    default=ISAS,
    help="Measure only these instruction sets.",
)
@click.option("--write", is_flag=True, help="Replace the table and plot of docs/benchmarks.md.")
def main(llama_cpp: Path, parts: tuple[str, ...], isas: tuple[str, ...], write: bool) -> None:
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        setup = peer_models.Setup(llama_cpp, Path(scratch), list(isas))
        for part in parts or USUAL_PARTS:
            for result in PARTS[part](setup):
                results.append(result)
                click.echo(result, err=True)
    rows = [result for result in results if isinstance(result, Row)]
    versions = [f"{name} {version(name)}" for name in PACKAGES]
    versions += (path.stem for path in llama_cpp.parent.glob("openvino/lib/*/*/openvino_genai-*"))
    machine = f"{describe_processor()}. {', '.join(versions)}, {llama_cpp.name}."
    tables = [
        table(part) for part in ([r for r in rows if r.isa], [r for r in rows if not r.isa]) if part
    ]
    if ceilings := [row.ceiling / 1e9 for row in rows]:
        machine += f" Memory read at {min(ceilings):.0f} to {max(ceilings):.0f} GB/s."
    report = "\n\n".join([machine, *tables, *(r for r in results if isinstance(r, str))])
    click.echo(report)
    if write:
        page = DOCS / "benchmarks.md"
        between_markers = r"(?s)(?<=<!-- peers -->\n).*(?=\n<!-- /peers -->)"
        page.write_text(re.sub(between_markers, report, page.read_text()))
        plot(against_the_best(rows), DOCS / "peers.png")


if __name__ == "__main__":
    main()
