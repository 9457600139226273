"""Times this checkout beside another: decode, prefill, loading and memory, as a Markdown table.

PYTHON is an interpreter that has the other checkout installed. Both load the same bundles.
"""

import tempfile
from functools import partial
from pathlib import Path

import click

from unweight.checkpoint import hub

from peer_models import DENSE_MODEL, MOE_MODEL, PREFILL_TOKENS, SHORT_TOKENS, bundle_of
from race import THREADS, race
from runners import NEW_TOKENS, Remote, Transformers, prompt

ROUNDS = 5
# A method of the runner, the length of its prompt, and the units in a second of its time.
WORKS = {
    "decode, ms a token": ("decode", SHORT_TOKENS, 1e3 / NEW_TOKENS),
    f"prefill of {PREFILL_TOKENS} tokens, ms": ("prefill", PREFILL_TOKENS, 1e3),
    "loading to the first token, ms": ("first_token", SHORT_TOKENS, 1e3),
}


def print_row(work: str, this: float, other: float) -> None:
    click.echo(f"| {work} | {this:,.1f} | {other:,.1f} | {this / other:.2f} |")


def compare(label: str, model: Path, bundle: Path, python: str) -> None:
    start = partial(Remote, Transformers, bundle, THREADS)
    with start() as this, start(python=python) as other:
        memory = [runner("added_memory", prompt(model, SHORT_TOKENS)) for runner in (this, other)]
        for i, work in enumerate(("memory added, MB", "peak of memory added, MB")):
            print_row(f"{label}: {work}", memory[0][i] / 1e6, memory[1][i] / 1e6)
        for work, (method, length, units) in WORKS.items():
            call = method, prompt(model, length)
            seconds, _ = race(
                {"this": partial(this, *call), "other": partial(other, *call)}, ROUNDS
            )
            print_row(f"{label}: {work}", units * seconds["this"], units * seconds["other"])


@click.command(help=__doc__)
@click.argument("python", type=click.Path(exists=True))
@click.argument("models", nargs=-1)
def main(python: str, models: tuple[str, ...]) -> None:
    click.echo("| Less is better | This checkout | The other | Ratio |\n" + "| --- " * 4 + "|")
    for name in models or (DENSE_MODEL, MOE_MODEL):
        source = hub.locate(name)
        with tempfile.TemporaryDirectory() as scratch:
            compare(source.name, source.path, bundle_of(source.path, Path(scratch)), python)


if __name__ == "__main__":
    main()
