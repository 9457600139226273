"""Files that ask for too much: of memory, of the disk, or of the parser."""

import json
import os
import shutil
import struct
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

import unweight
from unweight.bundle.chunks import StoredChunk
from unweight.bundle.containers import container_header
from unweight.bundle.manifest import Blob, Manifest, StoredFile
from unweight.checkpoint import folder as checkpoint
from unweight.checkpoint import header
from unweight.codec.chunks import encode_chunk
from unweight.codec.layout import Layout
from unweight.files import limits

from samples import gaussian, safetensors_bytes, write_folder


def framed(text):
    return struct.pack("<Q", len(text)) + text


ENTRY = b'"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
TOO_MUCH = {
    "header of over 100,000,000 bytes": struct.pack("<Q", limits.MAX_HEADER_BYTES + 1) + b"{" * 99,
    "more than 1,000,000 tensors": framed(b"{" + b'"data_offsets":0,' * (limits.MAX_TENSORS + 1)),
    "nested more than 128 deep": framed(b'{"a":' + b"[" * 128 + b"]" * 128 + b"}"),
    "more than 4,000,000 lists": framed(b"[" + b"[]," * 4_000_001),
    "more than 64 dimensions": framed(
        b"{" + ENTRY.replace(b"[0],", b"[" + b"0," * 64 + b"0],") + b"}"
    ),
}


@pytest.mark.parametrize("cause", TOO_MUCH)
def test_a_header_past_a_limit_is_refused(cli, tmp_path, monkeypatch, cause):
    write_folder(tmp_path / "m", {"model.safetensors": TOO_MUCH[cause]})
    if "dimensions" not in cause:
        monkeypatch.delattr(limits, "json")  # It is refused before it is parsed.
    assert cause in cli.error("compress", "m")


def test_brackets_and_quotes_in_names_count_for_nothing():
    name = '\\"' * 50_000 + "[{" * 200
    data = safetensors_bytes({name: gaussian(2)})
    assert header.parse_header(data[:-4], len(data)).tensors[0].name == name


def test_too_many_files_and_folders(cli, model, monkeypatch):
    write_folder(model, {"d/" * 64 + "file": b""})
    cli("compress", model, "-o", "deep")
    write_folder(model, {"d/" * 65 + "file": b""})
    assert "more than 64 folders deep" in cli.error("compress", model)
    monkeypatch.setattr(checkpoint, "MAX_FILES", 1)
    assert "more than 1 files" in cli.error("compress", model)


def write_bomb(folder, dtype, shape, copies):
    """A valid bundle of zeros, 64 stored bytes for each 8 MiB."""
    size, ends = 8 << 20, [(8 << 20) * 1024 * i for i in range(copies + 1)]
    entries = {f"t{i}": [dtype, shape, ends[i : i + 2]] for i in range(copies)}
    text = np.frombuffer(framed(json.dumps(entries).encode()), np.uint8)
    (head, first), (zeros, rest) = (
        encode_chunk(data, Layout(), ["huffman"]) for data in (text, np.zeros(size, np.uint8))
    )
    file = StoredFile(
        "model.safetensors", "weights", text.size + ends[-1], "0" * 64, (0, *[1] * copies)
    )
    manifest = Manifest("distribution", [file], [Blob(1, (head,)), Blob(1, (zeros,) * 1024)])
    data = first.tobytes() + rest.tobytes() * 1024
    write_folder(
        folder,
        {
            "unweight.json": manifest.to_bytes(),
            "unweight-00001.safetensors": container_header(4) + data,
        },
    )


@pytest.mark.slow
def test_a_small_bundle_of_half_a_petabyte(cli, tmp_path, monkeypatch):
    def decode_only_the_header(piece, *args, decode=StoredChunk.decode):
        """Should a refusal fail, this keeps the zeros from filling the disk or the memory."""
        assert piece.chunk.source_bytes < 8 << 20
        return decode(piece, *args)

    monkeypatch.setattr(StoredChunk, "decode", decode_only_the_header)
    # Some containers report exabytes free.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**13, free=10**12))
    write_bomb(tmp_path / "bomb", "U8", [8 << 30], 1 << 16)
    assert "needs 562,949," in cli.error("decompress", "bomb")
    assert os.listdir(tmp_path) == ["bomb"]
    with pytest.raises(unweight.UnweightError, match="more than this machine has"):
        unweight.from_pretrained("bomb", config=transformers.LlamaConfig())
    monkeypatch.setattr("unweight.system.memory_bytes", lambda: 1 << 32)
    with pytest.raises(unweight.UnweightError, match="t0 is 8,589,934,592 bytes"):
        next(unweight.iter_tensors("bomb"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_a_tensor_of_over_two_billion_weights_streams(tmp_path):
    """The file is sparse, but for a megabyte of weights beyond 4 GiB and a tensor after them."""
    rows, columns, tail = (1 << 17) + 40, 1 << 14, gaussian(32, 1 << 14).tobytes()
    size = 2 * rows * columns
    entries = {"huge": ["BF16", [rows, columns], [0, size]], "next": ["U8", [3], [size, size + 3]]}
    with (tmp_path / "huge.safetensors").open("wb") as file:
        file.write(framed(json.dumps(entries).encode()))
        file.seek(size - len(tail), os.SEEK_CUR)
        file.write(tail + b"end")
    script = (
        "import resource\n"
        "from unweight.cli import main\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50 << 20, 50 << 20))\n"
        "for command in 'compress huge.safetensors -o b', 'verify b huge.safetensors':\n"
        "    main(command.split(), standalone_mode=False)\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "identical to huge.safetensors" in output
    assert int(output.split()[-1]) * 1024 < 500e6
