"""Unweight beside ZipNN, zstd and lmzip on one real weights file."""

import filecmp
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from zipnn import ZipNN

import unweight

from race import THREADS, Row, race, seconds_of

ROUNDS = 5


def _zipnn() -> Any:
    return ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=THREADS)


def in_memory(weights: Path) -> Iterator[Row]:
    data = weights.read_bytes()
    bits = np.frombuffer(data, np.uint16, offset=8 + int.from_bytes(data[:8], "little"))
    ours, theirs = unweight.encode(bits, THREADS), _zipnn().compress(bytearray(bits.data))
    assert (
        np.array_equal(unweight.decode(ours), bits)
        and _zipnn().decompress(theirs) == bits.tobytes()
    )
    works: dict[str, dict[str, Callable[[], float]]] = {
        "Encode in memory": {
            "ours": partial(seconds_of, partial(unweight.encode, bits, THREADS)),
            # It overwrites its input, so it gets a copy, which is made before the clock starts.
            "ZipNN": lambda: seconds_of(partial(_zipnn().compress, bytearray(bits.data))),
        },
        "Decode in memory": {
            "ours": partial(seconds_of, partial(unweight.decode, ours, threads=THREADS)),
            "ZipNN": partial(seconds_of, partial(_zipnn().decompress, theirs)),
        },
    }
    for work, rivals in works.items():
        seconds, ceiling = race(rivals, ROUNDS)
        a, b = (f"{bits.nbytes / taken / 1e9:.2f} GB/s" for taken in seconds.values())
        yield Row(work, "ZipNN", a, b, seconds["ZipNN"] / seconds["ours"], 2, ceiling)


def _command(*words: object) -> Callable[[Path, Path], object]:
    """The source and the target follow the words."""
    return lambda source, target: subprocess.run(
        [*map(str, words), target, source], check=True, capture_output=True
    )


def _zipnn_compress(source: Path, target: Path) -> None:
    target.write_bytes(_zipnn().compress(np.fromfile(source, np.uint8).data))


# Each runs as its own command, except that ZipNN has none, and is spared the start of Python.
TOOLS: dict[str, tuple[Callable[[Path, Path], object], Callable[[Path, Path], object]]] = {
    "ours": (
        _command("unweight", "compress", "--threads", THREADS, "-o"),
        _command("unweight", "decompress", "-o"),
    ),
    "ZipNN": (
        _zipnn_compress,
        lambda source, target: target.write_bytes(_zipnn().decompress(source.read_bytes())),
    ),
    "zstd -3": (_command("zstd", "-3", f"-T{THREADS}", "-o"), _command("zstd", "-d", "-o")),
    "lmzip": (
        lambda source, target: _command("lmz", "compress", "-j", THREADS)(target, source),
        lambda source, target: _command("lmz", "decompress", "-j", THREADS)(target, source),
    ),
}


def _files(path: Path) -> list[Path]:
    return sorted(path.iterdir()) if path.is_dir() else [path]


def _timed(tool: Callable[[Path, Path], object], source: Path, target: Path) -> float:
    shutil.rmtree(target) if target.is_dir() else target.unlink(missing_ok=True)
    os.sync()  # No tool pays for what the one before left unwritten.
    return seconds_of(partial(tool, source, target))


def file_to_file(weights: Path, folder: Path) -> Iterator[Row]:
    source = Path(shutil.copy(weights, folder))
    packed = {name: folder / f"packed-{i}" for i, name in enumerate(TOOLS)}
    restored = {name: folder / f"restored-{i}" for i, name in enumerate(TOOLS)}
    works = {
        "`compress`, file to file": {
            n: partial(_timed, t[0], source, packed[n]) for n, t in TOOLS.items()
        },
        "`decompress`, file to file": {
            n: partial(_timed, t[1], packed[n], restored[n]) for n, t in TOOLS.items()
        },
    }
    for work, rivals in works.items():
        seconds, ceiling = race(rivals, ROUNDS)
        shares = {
            n: sum(f.stat().st_size for f in _files(p)) / source.stat().st_size
            for n, p in packed.items()
        }
        cells = {
            n: f"{t:.2f} s" + f", {shares[n]:.2%}" * ("`compress" in work)
            for n, t in seconds.items()
        }
        for peer in list(TOOLS)[1:]:
            yield Row(
                work, peer, cells["ours"], cells[peer], seconds[peer] / seconds["ours"], 1, ceiling
            )
    assert all(filecmp.cmp(source, _files(path)[0], shallow=False) for path in restored.values())
