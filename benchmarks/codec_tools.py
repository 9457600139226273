"""Each compressor as a pair of functions from one path to another."""

import functools
import itertools
import multiprocessing
import os
import shutil
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import openzl.ext as openzl
from zipnn import ZipNN

from race import THREADS

_ZIPNN_BLOCK_BYTES = 64 << 20
_OPENZL_BLOCK_BYTES = 1 << 20
_FRAME = struct.Struct("<QQ")  # Where a block was, and its compressed size.

Step = Callable[[Path, Path], object]


class Tool(NamedTuple):
    compress: Step
    decompress: Step


def run(*words: object) -> None:
    """Run a command, from beside this Python if it is there."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path}
    subprocess.run(list(map(str, words)), check=True, capture_output=True, env=variables)


def unweight(*options: object) -> Tool:
    return Tool(
        lambda source, target: run(
            "unweight", "compress", source, "-o", target, "--threads", THREADS, *options
        ),
        lambda source, target: run("unweight", "decompress", source, "-o", target),
    )


def lmzip(*options: object) -> Tool:
    return Tool(
        functools.partial(run, "lmz", "compress", "-j", THREADS, *options),
        functools.partial(run, "lmz", "decompress", "-j", THREADS),
    )


def lmzip_delta(member: str) -> Tool:
    """It appends to a target that already holds the base."""
    return Tool(
        lambda source, target: run("lmz", "append", "-j", THREADS, target, source),
        lambda source, target: run("lmz", "extract", "-j", THREADS, source, member, target),
    )


ZSTD = Tool(
    lambda source, target: run("zstd", "-3", "-f", f"-T{THREADS}", source, "-o", target),
    lambda source, target: run("zstd", "-d", source, "-o", target),
)


def _write_frames(
    source: Path, target: Path, offsets: range, encode: Callable[[Any], bytes]
) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        for offset in offsets:
            reader.seek(offset)
            packed = encode(np.fromfile(reader, np.uint8, offsets.step))
            writer.writelines([_FRAME.pack(offset, len(packed)), packed])


def _read_frames(reader: BinaryIO) -> Iterator[tuple[int, bytes]]:
    while frame := reader.read(_FRAME.size):
        offset, size = _FRAME.unpack(frame)
        yield offset, reader.read(size)


def _restore_frames(source: Path, target: Path, decode: Callable[[bytes], Any]) -> None:
    target.touch()
    with source.open("rb") as reader, target.open("r+b") as writer:
        for offset, packed in _read_frames(reader):
            writer.seek(offset)
            writer.write(decode(packed))


def new_zipnn() -> Any:

    return ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=THREADS)


ZIPNN = Tool(
    lambda source, target: _write_frames(
        source,
        target,
        range(0, source.stat().st_size, _ZIPNN_BLOCK_BYTES),
        lambda block: new_zipnn().compress(block.data),
    ),
    lambda source, target: _restore_frames(source, target, lambda b: new_zipnn().decompress(b)),
)


def _openzl_compress(coder: str, source: Path, target: Path, offsets: range) -> None:
    compressor, nodes, graphs = openzl.Compressor(), openzl.nodes, openzl.graphs
    fields = nodes.BFloat16Deconstruct()(compressor, graphs.Store(), getattr(graphs, coder)())
    compressor.select_starting_graph(nodes.ConvertSerialToNumLE16()(compressor, fields))
    context = openzl.CCtx()

    def encode(block: Any) -> bytes:
        context.ref_compressor(compressor)
        context.set_parameter(openzl.CParam.FormatVersion, openzl.MAX_FORMAT_VERSION)
        return bytes(context.compress([openzl.Input(openzl.Type.Serial, block)]))

    _write_frames(source, target, offsets, encode)


def _openzl_decompress(source: Path, target: Path) -> None:
    context = openzl.DCtx()
    _restore_frames(source, target, lambda b: context.decompress(b)[0].content.as_nparray())


@functools.cache
def _processes() -> ProcessPoolExecutor:
    """OpenZL's binding holds the GIL, so its threads are processes, which stay between runs."""
    return ProcessPoolExecutor(THREADS, multiprocessing.get_context("fork"))


def openzl_bf16(coder: str) -> Tool:
    """Its BF16 graph, with exponents coded by `Huffman` or `Fse`. Each process writes a file."""

    def compress(source: Path, target: Path) -> None:
        target.mkdir()
        blocks = range(0, source.stat().st_size, _OPENZL_BLOCK_BYTES)
        cuts = [len(blocks) * i // THREADS for i in range(THREADS + 1)]
        shares = [blocks[a:b] for a, b in itertools.pairwise(cuts)]
        parts = [target / str(i) for i in range(THREADS)]
        list(_processes().map(functools.partial(_openzl_compress, coder, source), parts, shares))

    def decompress(source: Path, target: Path) -> None:
        list(_processes().map(_openzl_decompress, source.iterdir(), itertools.repeat(target)))

    return Tool(compress, decompress)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
