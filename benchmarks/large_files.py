"""The time and peak memory of `compress`, `verify` and `decompress` on large checkpoints.

Usage: python benchmarks/large_files.py [MODEL ...]
After the models come files of one Gaussian tensor, the last of over 2^31 weights. It needs 12 GB of
temporary disk, and prints a Markdown table.
"""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from unweight.checkpoint import hub

MODELS = ("ibm-granite/granite-3.1-1b-a400m-instruct",)
COLUMNS = 1 << 14
BLOCK_ROWS = 256
BLOCKS = (129, 257, 513)


def write_one_tensor(path: Path, blocks: int) -> None:
    values = np.random.default_rng(0).standard_normal((BLOCK_ROWS, COLUMNS), np.float32) * 0.02
    bits = (values.view(np.uint32) >> 16).astype(np.uint16)
    shape, offsets = [blocks * BLOCK_ROWS, COLUMNS], [0, blocks * bits.nbytes]
    header = json.dumps({"w": {"dtype": "BF16", "shape": shape, "data_offsets": offsets}}).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for block in range(blocks):
            file.write(np.roll(bits, block).data)


def run(*arguments: object) -> str:
    command, start = (
        [sys.executable, "-P", "-m", "unweight", *map(str, arguments)],
        time.perf_counter(),
    )
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise click.ClickException(f"unweight {arguments[0]} failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - start:.1f} s, {peak_bytes / 1e6:.0f} MB"


def measure(name: str, source: Path) -> None:
    size = sum(path.stat().st_size for path in (source, *source.rglob("*")))
    with tempfile.TemporaryDirectory() as folder:
        bundle, restored = Path(folder, "bundle"), Path(folder, "restored")
        cells = [
            run("compress", source, "-o", bundle),
            run("verify", bundle, source),
            run("decompress", bundle, "-o", restored),
        ]
    print(f"| {name} | {size / 1e9:.2f} GB | {' | '.join(cells)} |", flush=True)


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
def main(models: tuple[str, ...]) -> None:
    print(
        "| | Size | `compress` | `verify` with the source | `decompress` |\n" + "| --- " * 5 + "|"
    )
    for model in map(hub.locate, models or MODELS):
        measure(model.name, model.path)
    for blocks in BLOCKS:
        with tempfile.TemporaryDirectory() as folder:
            write_one_tensor(path := Path(folder, "one.safetensors"), blocks)
            measure(f"One tensor of {blocks * BLOCK_ROWS * COLUMNS:,} weights", path)


if __name__ == "__main__":
    main()
