"""The parts of benchmarks/compare that set Unweight beside other compressors, on real weights."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import click
import numpy as np

import unweight
from unweight.checkpoint import hub

import codec_tools as tools
from codec_tools import Tool
from race import THREADS, Row, race, seconds_of

ROUNDS = 3
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TUNED, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
MOVED_SHARE = 0.03
PEERS = {
    "lmzip": tools.lmzip(),
    "zstd -3": tools.ZSTD,
    "ZipNN": tools.ZIPNN,
    "OpenZL, Huffman": tools.openzl_bf16("Huffman"),
}
OURS = {"Distribution": tools.unweight(), "Archive": tools.unweight("--for", "archive")}
# Each peer at the settings that leave the least, of those that are about as fast.
SMALLEST = {
    "Archive": OURS["Archive"],
    "Distribution": OURS["Distribution"],
    "lmzip": tools.lmzip("--shared-tables"),
    "OpenZL": tools.openzl_bf16("Fse"),
    "ZipNN": tools.ZIPNN,
    "zstd -3": tools.ZSTD,
}

Cells = list[str]


@cache
def weights_of(model: str) -> Path:
    return hub.locate(model, select=lambda names: ["model.safetensors"]).path / "model.safetensors"


def tensor_bits(weights: Path) -> np.ndarray:
    data = np.fromfile(weights, np.uint8)
    return data[8 + int(data[:8].view(np.uint64)[0]) :].view(np.uint16)


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def write_next_checkpoint(weights: Path, target: Path) -> Path:
    """A copy in which a few of the weights have moved to a neighbouring value."""
    shutil.copyfile(weights, target)
    bits, random = tensor_bits(weights), np.random.default_rng(0)
    moved = random.choice(bits.size, round(MOVED_SHARE * bits.size), replace=False)
    bits[moved] += random.choice(np.array([1, 0xFFFF], np.uint16), moved.size)
    with target.open("r+b") as file:
        file.seek(-bits.nbytes, os.SEEK_END)
        file.write(bits.data)
    return target


def _size_rows(folder: Path) -> Iterator[Cells]:
    yield ["Weights", *SMALLEST]
    yield ["---"] * (1 + len(SMALLEST))
    packed = folder / "packed"

    def share(tool: Tool, source: Path) -> float:
        before = size_of(packed) if packed.exists() else 0
        tool.compress(source, packed)
        added = size_of(packed) - before
        tools.remove(packed)
        return added / source.stat().st_size

    for model in (MODEL, MOE):
        shares = (share(tool, weights_of(model)) for tool in SMALLEST.values())
        yield [model.partition("/")[2], *(f"{s:.2%}" for s in shares)]

    tuned = Path(shutil.copyfile(weights_of(TUNED), folder / "tuned.safetensors"))
    moved = write_next_checkpoint(tuned, folder / "moved.safetensors")
    for label, source, base in (
        ("SmolLM2-135M-Instruct, against SmolLM2-135M", tuned, weights_of(BASE)),
        (f"It with {MOVED_SHARE:.0%} of its weights moved a step, against it", moved, tuned),
    ):
        ours = share(tools.unweight("--base", base), source)
        PEERS["lmzip"].compress(base, packed)
        theirs = share(tools.lmzip_delta(source.name), source)
        others = [""] * (len(SMALLEST) - 3)
        yield [label, f"{ours:.2%}", "", f"{theirs:.2%}", *others]


def sizes(folder: Path) -> Iterator[str]:
    """A table of each compressor's output, as a share of the weights file."""
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in _size_rows(folder))


def _sync(target: Path) -> None:
    for path in (*(target.iterdir() if target.is_dir() else ()), target, target.parent):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def timed(step: tools.Step, source: Path, target: Path, seed: Path | None = None) -> float:
    tools.remove(target)
    if seed:
        shutil.copyfile(seed, target)
    os.sync()  # No tool pays for what came before it.
    return seconds_of(partial(step, source, target)) + seconds_of(partial(_sync, target))


def _race_both_ways(
    ours: Mapping[str, Tool],
    peers: Mapping[str, Tool],
    source: Path,
    folder: Path,
    seeds: Mapping[str, Path] = {},
) -> Iterator[Row]:
    """Each is timed until its output is on the disk. One with a seed compresses into its copy."""
    rivals = {**ours, **peers}
    packed = {name: folder / f"packed-{i}" for i, name in enumerate(rivals)}
    restored, checked = folder / "restored", set()

    def write(name: str) -> float:
        return timed(rivals[name].compress, source, packed[name], seeds.get(name))

    def restore(name: str) -> float:
        seconds = timed(rivals[name].decompress, packed[name], restored)
        if name not in checked:
            file = restored / source.name if restored.is_dir() else restored
            if not filecmp.cmp(source, file, shallow=False):
                raise click.ClickException(f"{name} did not restore {source}")
            checked.add(name)
        return seconds

    for command, run in (("compress", write), ("decompress", restore)):
        seconds, ceiling = race({name: partial(run, name) for name in rivals}, ROUNDS)
        for name in ours:
            for peer in peers if name == "Distribution" else ["lmzip"]:
                yield _row(f"{name}, `{command}`", seconds[name], peer, seconds[peer], ceiling)
    for path in (restored, *packed.values()):
        tools.remove(path)


def _row(work: str, ours: float, peer: str, theirs: float, ceiling: float) -> Row:
    return Row(f"{work}, s", peer, f"{ours:.2f}", f"{theirs:.2f}", theirs / ours, ceiling)


def _deltas(folder: Path) -> Iterator[Row]:
    """lmzip's base is inside its archive, so ours is an archive too."""
    tuned = Path(shutil.copyfile(weights_of(TUNED), folder / "tuned.safetensors"))
    base, our_base, their_base = weights_of(BASE), folder / "base", folder / "base.lmz"
    OURS["Archive"].compress(base, our_base)
    PEERS["lmzip"].compress(base, their_base)
    ours = {"Delta": tools.unweight("--base", our_base)}
    peers = {"lmzip": tools.lmzip_delta(tuned.name)}
    yield from _race_both_ways(ours, peers, tuned, folder, {"lmzip": their_base})


def _in_memory(weights: Path) -> Iterator[Row]:
    bits, zipnn = tensor_bits(weights), tools.new_zipnn
    ours, theirs = unweight.encode(bits, THREADS), zipnn().compress(bytearray(bits.data))
    works: dict[str, dict[str, Callable[[], float]]] = {
        "`unweight.encode`, in memory": {
            "ours": partial(seconds_of, partial(unweight.encode, bits, THREADS)),
            # It overwrites its input, so it gets a copy, which is made before the clock starts.
            "ZipNN": lambda: seconds_of(partial(zipnn().compress, bytearray(bits.data))),
        },
        "`unweight.decode`, in memory": {
            "ours": partial(seconds_of, partial(unweight.decode, ours, threads=THREADS)),
            "ZipNN": partial(seconds_of, partial(zipnn().decompress, theirs)),
        },
    }
    for work, rivals in works.items():
        seconds, ceiling = race(rivals, ROUNDS)
        yield _row(work, seconds["ours"], "ZipNN", seconds["ZipNN"], ceiling)


def speeds(folder: Path) -> Iterator[Row]:
    source = Path(shutil.copyfile(weights_of(MODEL), folder / "model.safetensors"))
    yield from _race_both_ways(OURS, PEERS, source, folder)
    yield from _deltas(folder)
    yield from _in_memory(source)
