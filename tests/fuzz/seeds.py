"""Writes valid inputs for the fuzz targets to start from, under the folder that it is given."""

import sys
import tempfile
from pathlib import Path

from unweight.bundle import hub
from unweight.bundle.checkpoint import open_checkpoint
from unweight.bundle.compress import compress
from unweight.bundle.presets import Preset
from unweight.codec import huffman, palette
from unweight.codec.layout import Layout

from samples import as_bytes, model_files, with_outliers, write_folder


def chunks():
    for shape in [(1, 1), (5, 70), (17, 130), (50, 64), (33, 520)]:
        source = as_bytes(with_outliers(*shape))
        yield palette.encode_rows(source, shape[1]).tobytes()
        for dtype in ("BF16", "U8", "F32", "I64"):
            layout = Layout.of(dtype, ())
            if whole := source.size // layout.width * layout.width:
                yield huffman.encode(source[:whole], layout).tobytes()


def texts():
    with tempfile.TemporaryDirectory() as folder:
        model = open_checkpoint(hub.locate(write_folder(Path(folder, "model"), model_files())))
        yield b"{" + compress(model, Path(folder, "bundle"), Preset()).manifest.to_bytes()[31:]
    weights = model_files()["model.safetensors"]
    yield b'{"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]},"b":["U8",[],[12,13]]}'
    yield weights[8 : 8 + int.from_bytes(weights[:8], "little")]


if __name__ == "__main__":
    for target, seeds in (("decoders", chunks()), ("parsers", texts())):
        write_folder(Path(sys.argv[1], target), {f"seed-{i}": s for i, s in enumerate(seeds)})
