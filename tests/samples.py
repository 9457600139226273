"""Weights and checkpoints for tests."""

import io
import json
import os
import struct
import zipfile
from pathlib import Path

import numpy as np

from unweight.bundle.containers import container_header
from unweight.bundle.manifest import seal

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EVERY_BF16 = np.arange(1 << 16, dtype=np.uint16)
MLP = "model.layers.0.mlp.down_proj.weight"
ATTENTION = "model.layers.0.self_attn.q_proj.weight"


def gaussian(*shape, seed=0):
    """BF16 bit patterns, spread as trained weights are."""
    return to_bf16(np.random.default_rng([seed, *shape]).normal(0, 0.02, shape))


def with_every_pattern(rows=2100, columns=256):
    """Every BF16 value among enough ordinary ones that no encoder gives up and stores them raw."""
    bits = gaussian(rows, columns)
    bits.reshape(-1)[1000 : 1000 + EVERY_BF16.size] = EVERY_BF16
    return bits


def with_outliers(rows, columns, seed=0):
    """Finite weights that make the first run, the last and a few between verbatim."""
    bits = gaussian(rows, columns, seed=seed)
    rng = np.random.default_rng(seed)
    places = [0, bits.size - 1, *rng.integers(0, bits.size, 1 + bits.size // 500)]
    bits.reshape(-1)[places] = rng.integers(0x0100, 0x3000, len(places))
    bits.reshape(-1)[places[::7]] = 0x4049
    return bits


def to_bf16(values):
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def fine_tuned(bits, seed=0):
    """BF16 weights, each moved by about a tenth of their spread."""
    return to_bf16(widened(bits) + np.random.default_rng(seed).normal(0, 0.002, bits.shape))


def stepped(bits, share, seed=0):
    """Weights of which `share` have moved to a neighbouring value."""
    steps = np.random.default_rng(seed).choice(
        [-1, 0, 1], bits.shape, p=[share / 2, 1 - share, share / 2]
    )
    return (bits + steps).astype(np.uint16)


def _fibonacci_exponents(rng, shape):
    """The deepest Huffman tree that so many weights can have."""
    odds = (2 / (1 + 5**0.5)) ** np.arange(30)
    exponents = 130 - rng.choice(30, shape, p=odds / odds.sum())
    return (exponents << 7 | rng.integers(0, 1 << 16, shape) & 0x807F).astype(np.uint16)


DISTRIBUTIONS = {
    "gaussian": lambda rng, shape: to_bf16(rng.normal(0, 0.02, shape)),
    "half pruned": lambda rng, shape: to_bf16(
        rng.normal(0, 0.02, shape) * rng.integers(0, 2, shape)
    ),
    "row scales": lambda rng, shape: to_bf16(
        rng.normal(0, 1, shape) * 2.0 ** rng.integers(-30, 5, (shape[0], 1))
    ),
    "heavy tails": lambda rng, shape: to_bf16(0.02 * rng.standard_t(1.5, shape)),
    "constant": lambda rng, shape: np.full(shape, rng.integers(1 << 16), np.uint16),
    "fibonacci exponents": _fibonacci_exponents,
    "random bits": lambda rng, shape: rng.integers(0, 1 << 16, shape, np.uint16),
}


def as_bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def safetensors_bytes(tensors, pad=True, **json_style):
    """`tensors` maps a name to BF16 bit patterns, or to a pair of a dtype and an array."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, value in tensors.items():
        dtype, array = value if isinstance(value, tuple) else ("BF16", value)
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header, **json_style).encode()
    text += b" " * (-len(text) % 8 if pad else 1 - len(text) % 2)
    return struct.pack("<Q", len(text)) + text + data


def widened(bits):
    """The F32 values of BF16 bit patterns."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


def zip_bytes(arrays, folder="archive"):
    """A file laid out as `torch.save` does it, but with its storages at any alignment."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(f"{folder}/data.pkl"), b"not a pickle")
        for number, array in enumerate(arrays):
            archive.writestr(zipfile.ZipInfo(f"{folder}/data/{number}"), array.tobytes())
    return buffer.getvalue()


def model_tensors(seed=0):
    return {
        "model.embed_tokens.weight": gaussian(300, 128, seed=seed),
        ATTENTION: gaussian(128, 128, seed=seed),
        MLP: gaussian(1100, 512, seed=seed),
        "model.norm.weight": gaussian(128, seed=seed),
    }


def model_files(seed=0):
    return {
        "model.safetensors": safetensors_bytes(model_tensors(seed)),
        "config.json": b'{"model_type": "llama"}\n',
        "README.md": b"# A model\n",
        ".gitattributes": b"*.safetensors filter=lfs\n",
    }


def sharded_files():
    tensors = model_tensors()
    owner = {name: f"model-{i % 2 + 1}-of-2.safetensors" for i, name in enumerate(tensors)}
    files = {
        shard: safetensors_bytes({n: t for n, t in tensors.items() if owner[n] == shard})
        for shard in owner.values()
    }
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": owner}).encode()}


def write_folder(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read_folder(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def edit_manifest(bundle, edit):
    """Change a manifest, and give it the right checksum again."""
    body = json.loads((bundle / "unweight.json").read_bytes())
    del body["checksum"]
    edit(body)
    (bundle / "unweight.json").write_bytes(seal(body))


def as_format_3(bundle, with_digests=True):
    """Rewrite a bundle as release 0.3 wrote it: a delta has its base's absolute path."""

    def edit(body):
        if body["format"] == 3:
            return
        body["format"] = 3
        for blob in body["blobs"]:
            blob["container"] = 1
        for file in body["files"]:
            file["xxh3"] = None if file["sha256"] else file["xxh3"]
        if base := body.get("base"):
            digests = base.pop("digests")
            path = Path(os.path.realpath(bundle / base["relative"])).as_posix()
            base.update(path="/" + path.lstrip("/"), hub=None)
            if with_digests and all(len(digest) == 64 for digest in digests):
                base["sha256"] = digests

    edit_manifest(bundle, edit)
    for container in bundle.glob("unweight-*.safetensors"):
        data = container.read_bytes()[128:]
        container.write_bytes(container_header(3, len(data)) + data)
