"""Writes valid inputs for the fuzz targets to start from, under the folder that it is given."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from unweight.archive.compress import compress
from unweight.bundle.presets import Preset
from unweight.checkpoint import hub
from unweight.checkpoint.folder import open_model
from unweight.codec import ans, huffman, palette
from unweight.codec.layout import Layout
from unweight.codec.low_rank import Matrix
from unweight.delta.chain import open_base

from adapters import random_term
from samples import as_bytes, gaussian, model_files, with_outliers, write_folder, zip_bytes


def base_of(size):
    places = np.arange(size)
    return np.where(places % 2, 0x38 + places % 7, places * 37).astype(np.uint8)


def chunks():
    base = base_of((1 << 18) + 12)
    for dtype in ("BF16", "F32", "F8_E4M3"):
        source = base ^ (np.arange(base.size) % 1999 == 0)
        yield ans.encode_sparse(source, Layout.of(dtype, ()), base).tobytes()
    for rank, rows, columns, dtype in [(1, 1, 1, 0), (3, 9, 50, 1), (9, 301, 210, 2)]:
        term = random_term(Matrix("F32", rows, columns), rank, -20, 10**dtype)
        yield bytes([rank - 1, rows // 2, columns - 1, dtype, 5, 0, 250]) + bytes(term.to_bytes())
    for shape in [(1, 1), (5, 70), (17, 130), (50, 64), (33, 520)]:
        source = as_bytes(with_outliers(*shape))
        yield palette.encode_rows(source, shape[1]).tobytes()
        for dtype in ("BF16", "U8", "F32", "I64"):
            layout = Layout.of(dtype, ())
            if whole := source.size // layout.width * layout.width:
                yield huffman.encode(source[:whole], layout).tobytes()
        places = np.arange(source.size // 4 * 4)
        base = base_of(places.size)
        for dtype in ("BF16", "F16", "F32", "F8_E4M3") if base.size else ():
            layout, floats = Layout.of(dtype, shape), source[: base.size]
            yield ans.encode_rows(floats, layout).tobytes()
            yield ans.encode_delta(np.where(places % 5, base, floats), layout, base).tobytes()


def texts():
    with tempfile.TemporaryDirectory() as folder:
        source = write_folder(Path(folder, "model"), model_files())
        (source / "config.json").chmod(0o755)
        model = open_model(hub.locate(source))
        yield b"{" + compress(model, Path(folder, "bundle"), Preset()).manifest.to_bytes()[31:]
        base = open_base(hub.locate(write_folder(Path(folder, "base"), model_files())))
        delta = compress(model, Path(folder, "delta"), Preset("archive"), base=base)
        yield b"{" + delta.manifest.to_bytes()[31:]
    for path in sorted(Path(__file__).parents[1].glob("golden/format-[34]/*/unweight.json")):
        yield b"{" + path.read_bytes()[31:]
    yield zip_bytes([gaussian(4200)])
    weights = model_files()["model.safetensors"]
    yield b'{"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]},"b":["U8",[],[12,13]]}'
    yield weights[8 : 8 + int.from_bytes(weights[:8], "little")]


if __name__ == "__main__":
    for target, seeds in (("decoders", chunks()), ("parsers", texts())):
        write_folder(Path(sys.argv[1], target), {f"seed-{i}": s for i, s in enumerate(seeds)})
