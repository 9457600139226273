"""What a release wrote opens in every later one. Files in golden/ are added, never regenerated."""

import hashlib
import itertools
import json
import struct
import sys
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
import xxhash

import unweight
from unweight.codec import reference, reference_low_rank
from unweight.codec.casts import WIDTHS
from unweight.codec.chunks import ENCODINGS
from unweight.plans import Choice

from samples import read_folder, write_folder
from tensors import assert_same_bits

GOLDEN = Path(__file__).parent / "golden" / "format-1"
FORMAT_2 = GOLDEN.with_name("format-2")
FORMAT_3 = GOLDEN.with_name("format-3")
FORMAT_4 = GOLDEN.with_name("format-4")


def listed(path):
    return {name: digest for digest, name in map(str.split, path.read_text().splitlines())}


# Each bundle, and the SHA-256 of each of its source's files.
BUNDLES = {
    **{GOLDEN / kind: listed(GOLDEN / "source.sha256") for kind in ("distribution", "inference")},
    **{FORMAT_2 / kind: listed(FORMAT_2 / f"{kind}.sha256") for kind in ("archive", "delta")},
    **{path.with_suffix(""): listed(path) for path in sorted(FORMAT_3.glob("*.sha256"))},
    **{path.with_suffix(""): listed(path) for path in sorted(FORMAT_4.glob("*.sha256"))},
}
every_bundle = pytest.mark.parametrize("folder", BUNDLES, ids=lambda folder: folder.name)
IDS = torch.tensor([[1, 50, 7]])


def encodings_of(version):
    return {name for name, row in ENCODINGS.items() if row.since_format <= version}


def digests(files):
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


@pytest.mark.parametrize(
    ("folder", "digest"),
    [
        (GOLDEN, "7362502ede160b26"),
        (FORMAT_2, "5c4b44d18856644f"),
        (FORMAT_3, "582091a02147d8f2"),
        (FORMAT_4 / "adapter", "89f6535ae3d31380"),
        (FORMAT_4 / "adapter-base", "d7957a96d91e6dd2"),
        (FORMAT_4 / "archive", "7e62b7e68a2c4a77"),
        (FORMAT_4 / "delta", "0066e5fc03f28527"),
        (FORMAT_4 / "distribution", "6b2507a58d7a707d"),
        (FORMAT_4 / "inference", "4aa48a48b1d9ada6"),
        (FORMAT_4 / "pickle", "520bc28077b8c3c0"),
        (FORMAT_4 / "root", "0655352a2670f5d0"),
        (FORMAT_4 / "sparse", "47d7bf16279a5f1b"),
        (FORMAT_4 / "sparse-base", "6fc517f06cde27a6"),
        (FORMAT_4 / "step-000001", "832a76e8e7b623ff"),
        (FORMAT_4 / "step-000002", "9bf6d927489635fb"),
    ],
)
def test_nobody_has_regenerated_them(folder, digest):
    everything = json.dumps(digests(read_folder(folder)), sort_keys=True).encode()
    assert hashlib.sha256(everything).hexdigest()[:16] == digest


@every_bundle
def test_they_restore_their_source(cli, isa, folder, tmp_path):
    cli("decompress", folder, "-o", "restored")
    assert digests(read_folder(tmp_path / "restored")) == BUNDLES[folder]


def chunks_of(folder):
    """By docs/format.md alone: each blob's chunks, as the arguments of the slow decoder."""
    text = (folder / "unweight.json").read_bytes()
    assert text[:31] == b'{"checksum":"%s",' % xxhash.xxh3_64_hexdigest(text[31:]).encode()
    manifest, offsets, blobs = json.loads(text), {}, []
    record = manifest.get("base")
    base = restore(folder / record["relative"]) if record else {}
    number = 1
    for blob in manifest["blobs"]:
        number = blob.setdefault("container", number)
        container = (folder / f"unweight-{blob['container']:05}.safetensors").read_bytes()
        against = b"".join(
            bytes(part)
            if isinstance(part, int)
            else base_part(base[record["files"][part[0]]], *part[1:])
            for part in blob.get("base", [])
        )
        blobs.append([])
        terms, start = {tuple(term): None for term in blob.get("terms", [])}, 0
        for encoding, source_bytes, stored_bytes, checksum, *base_digest in blob["chunks"]:
            offset = offsets.get(blob["container"], 128)
            base_bytes = predicted = against[start:][:source_bytes]
            for term in terms if base_digest else ():
                first, dtype, rows, columns, rank, term_bytes, term_checksum, *own_type = term
                if not 0 <= start - first < rows * columns * WIDTHS[dtype]:
                    continue
                number, name, *_ = blob["base"][0]
                tensor = base_part(base[record["files"][number]], name, 0) if own_type else against
                scale = Fraction(len(tensor), len(against))
                base_bytes = tensor[int(start * scale) :][: int(source_bytes * scale)]
                if terms[term] is None:
                    stored, offset = container[offset:][:term_bytes], offset + term_bytes
                    assert xxhash.xxh3_64_hexdigest(stored) == term_checksum
                    matrix = tensor[int(first * scale) :][
                        : int(rows * columns * WIDTHS[dtype] * scale)
                    ]
                    terms[term] = reference_low_rank.predict(
                        stored, rank, (rows, columns), dtype, matrix, *own_type
                    )
                predicted = terms[term][start - first :][:source_bytes]
            offsets[blob["container"]], start = offset + stored_bytes, start + source_bytes
            stored = container[offset:][:stored_bytes]
            assert xxhash.xxh3_64_hexdigest(stored) == checksum
            assert base_digest in ([], [xxhash.xxh3_128_hexdigest(base_bytes)])
            blobs[-1].append((encoding, stored, source_bytes, predicted))
    return manifest, blobs


def base_part(file, where, size, *types):
    if isinstance(where, str):
        data = bytes(dict(safetensors.deserialize(file))[where]["data"])
    else:
        source, target = (4 if dtype == "F32" else 2 for dtype in types or ("F32", "F32"))
        data = file[where:][: size * source // target]
    return reference.cast(data, *types) if types else data


def restore(folder):
    (manifest, blobs), files = chunks_of(folder), {}
    for file in manifest["files"]:
        chunks = [reference.decode_chunk(*chunk) for i in file["blobs"] for chunk in blobs[i]]
        data = (folder / file["path"]).read_bytes() if file["kind"] == "loose" else b"".join(chunks)
        if not file["sha256"]:
            digested = ["".join(map(xxhash.xxh3_128_hexdigest, chunks)).encode(), None]
        elif manifest["format"] < 4:
            digested = [data + file["sha256"].encode(), None]
        else:
            digested = [data, file["sha256"].encode()]
        found, mask = (0 if d is None else xxhash.xxh3_128_intdigest(d) for d in digested)
        assert file.get("xxh3") in (None, f"{found ^ mask:032x}")
        files[file["path"]] = data
    return files


@every_bundle
def test_the_specification_is_enough_to_read_them(folder):
    assert digests(restore(folder)) == BUNDLES[folder]


def test_the_sparse_one_is_sparse():
    assert [chunk[0] for chunk in chunks_of(FORMAT_4 / "sparse")[1][-1]] == ["sparse"]


def test_the_specification_is_enough_to_read_what_is_written_now(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("unweight.bundle.containers.MAX_CONTAINER_BYTES", 20_000)
    cli("decompress", FORMAT_2 / "archive", "-o", "plain")
    cli("compress", "plain", "--for", "archive", "-o", "root")
    cli("compress", FORMAT_2 / "delta", "-o", "tuned")
    cli("compress", "tuned", "--base", "root", "-o", "delta")
    assert (tmp_path / "delta/unweight-00002.safetensors").exists()
    assert digests(restore(tmp_path / "delta")) == BUNDLES[FORMAT_2 / "delta"]


def test_format_2_holds_each_encoding_at_each_width():
    chunks = [
        c for kind in ("archive", "delta") for blob in chunks_of(FORMAT_2 / kind)[1] for c in blob
    ]
    assert {encoding for encoding, *_ in chunks} == encodings_of(2) - {"palette"}
    for wanted in ("ans", "delta"):
        types = {tuple(stored[16:19]) for encoding, stored, *_ in chunks if encoding == wanted}
        assert types >= {(1, 2, 0), (2, 7, 0), (2, 10, 0), (4, 23, 0), (4, 23, 16)}


def test_format_3_holds_all_that_it_adds():
    delta, pickle, step = (chunks_of(FORMAT_3 / kind)[0] for kind in ("delta", "pickle", "step"))
    parts = [part for blob in delta["blobs"] for part in blob.get("base", [])]
    kinds = {(type(part[1]), *part[3:]) for part in parts if isinstance(part, list)}
    casts = {(str, *types) for types in itertools.permutations(("BF16", "F16", "F32"), 2)}
    assert kinds >= casts | {(int,), (int, "BF16", "F32")}
    assert delta["base"]["sha256"] and delta["sketch"] and step["follows"]
    assert {file["kind"] for file in pickle["files"]} == {"embedded", "loose"}
    assert [file["sha256"] for file in step["files"]] == [None]


def test_format_4_holds_every_kind_of_bundle():
    found = {folder.name: chunks_of(folder) for folder in BUNDLES if folder.parent == FORMAT_4}
    assert {manifest["format"] for manifest, _ in found.values()} == {4}
    encodings = {chunk[0] for _, blobs in found.values() for blob in blobs for chunk in blob}
    assert encodings == encodings_of(4)
    spread, delta, step = (found[name][0] for name in ("distribution", "delta", "step-000002"))
    assert {blob["container"] for blob in spread["blobs"]} == {1, 2, 3, 4}
    parts = [part for blob in delta["blobs"] for part in blob.get("base", [])]
    kinds = {(type(part[1]), *part[3:]) for part in parts if isinstance(part, list)}
    casts = {(str, *types) for types in itertools.permutations(("BF16", "F16", "F32"), 2)}
    assert kinds >= casts | {(int,), (int, "BF16", "F32")}
    assert delta["sketch"] and set(delta["base"]) == {"relative", "files", "digests"}
    assert step["base"]["digests"] == [found["step-000001"][0]["files"][0]["xxh3"]]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no executable bit")
def test_executable_files_come_back_so(cli, purpose, tmp_path):
    cli("decompress", FORMAT_4 / purpose, "-o", "restored")
    files = [path for path in (tmp_path / "restored").rglob("*") if path.is_file()]
    assert {path.name for path in files if path.stat().st_mode & 0o100} == {"run.sh", ".hook"}


def test_a_receiver_follows_the_steps():
    received = unweight.WeightReceiver().receive(FORMAT_4 / "step-000002")
    expected = safetensors.torch.load(restore(FORMAT_4 / "step-000002")["model.safetensors"])
    assert set(received) == set(expected) == {"weight", "bias"}
    for name, tensor in expected.items():
        assert_same_bits(received[name], tensor)


def test_the_merged_adapter_holds_each_kind_of_term():
    blobs = [blob for blob in chunks_of(FORMAT_4 / "adapter")[0]["blobs"] if "terms" in blob]
    kinds = {(term[1], *term[7:]) for blob in blobs for term in blob["terms"]}
    assert kinds == {("BF16",), ("F16",), ("F32",), ("BF16", "F32")}
    encodings = {tuple(chunk[0] for chunk in blob["chunks"]) for blob in blobs}
    assert encodings == {("delta",), ("same",), ("delta", "same", "delta")}


@pytest.mark.parametrize(
    "folder",
    [
        *(FORMAT_2 / kind for kind in ("archive", "delta")),
        *(FORMAT_4 / kind for kind in ("distribution", "inference", "archive", "adapter")),
    ],
    ids=lambda folder: folder.name,
)
@torch.no_grad()
def test_those_of_later_formats_load(cli, folder, resident):
    cli("decompress", folder, "-o", "restored")
    expected = transformers.AutoModelForCausalLM.from_pretrained("restored")(IDS).logits
    assert_same_bits(unweight.from_pretrained(folder, resident, True)(IDS).logits, expected)


@torch.no_grad()
def test_every_loader_takes_a_base_that_has_moved(cli, tmp_path):
    delta = write_folder(tmp_path / "delta", read_folder(FORMAT_2 / "delta"))
    cli("decompress", FORMAT_2 / "archive", "-o", "base")
    cli("decompress", delta, "--base", "base", "-o", "restored")
    dense, other = map(transformers.AutoModelForCausalLM.from_pretrained, ("restored", "base"))
    before = other(IDS).logits
    loaders = (
        unweight.from_pretrained,
        partial(unweight.load_model, other),
        lambda *a, **k: dict(unweight.iter_tensors(*a, **k)),
    )
    for load in loaders:
        with pytest.raises(unweight.UnweightError, match=r"^\S+ needs its base, /models/archive"):
            load(delta)
        with pytest.raises(unweight.UnweightError, match=r"^restored: is not the base"):
            load(delta, base="restored")
    assert_same_bits(other(IDS).logits, before)
    for load in loaders[:2]:
        assert_same_bits(load(delta, exact=True, base="base")(IDS).logits, dense(IDS).logits)
    for name, tensor in unweight.iter_tensors(delta, base=tmp_path / "base"):
        assert_same_bits(tensor, dense.get_parameter(name))


def test_they_hold_every_encoding():
    manifest, blobs = chunks_of(GOLDEN / "inference")
    chunks = [chunk for blob in blobs for chunk in blob]
    assert {encoding for encoding, *_ in chunks} == encodings_of(1)
    assert {file["kind"] for file in manifest["files"]} == {"weights", "embedded", "loose"}
    huffman = [stored for encoding, stored, *_ in chunks if encoding == "huffman"]
    assert {stored[4] for stored in huffman} == {1, 2, 4, 8}
    assert {stored[8] for stored in huffman} == {0, 1, 2}
    assert any(
        struct.unpack_from("<I", stored, 8)[0] for kind, stored, *_ in chunks if kind == "palette"
    )


@pytest.mark.parametrize("plan", [None, GOLDEN / "plan.toml"])
@torch.no_grad()
def test_they_load(cli, purpose, resident, plan):
    cli("decompress", GOLDEN / purpose, "-o", "restored")
    expected = transformers.AutoModelForCausalLM.from_pretrained("restored")(IDS).logits
    assert_same_bits(
        unweight.from_pretrained(GOLDEN / purpose, resident, True, plan)(IDS).logits, expected
    )


def test_the_plan_means_what_it_meant():
    model = unweight.from_pretrained(GOLDEN / "inference", plan=GOLDEN / "plan.toml")
    easy, hard = (layer.mlp for layer in model.model.layers)
    assert (easy.up_proj.packed.resident, hard.up_proj.packed.resident) == ("palette", "huffman")
    assert easy.gate_proj.choice_for(1) == Choice("direct", "registers")
    assert hard.up_proj.choice_for(1) == Choice("exponent", "t8", 16)
    assert [model.lm_head.choice_for(n).pipeline for n in (8, 9, 16)] == ["auto", "full", "full"]
    assert all(model(torch.ones(size, 1).long()).logits.isfinite().all() for size in (1, 16))


def test_an_encoded_array(isa):
    expected = np.arange(6000, dtype=np.uint16).reshape(3, 2000) % 37 + 0x3C00
    assert np.array_equal(unweight.decode((GOLDEN / "array.unwt").read_bytes()), expected)
