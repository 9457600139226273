import os
from types import SimpleNamespace

import pytest

from unweight import UnweightError
from unweight.codec.chunks import encode_chunk
from unweight.delta import encoder
from unweight.files import digests

from samples import (
    ATTENTION,
    MLP,
    edit_manifest,
    flip_bit,
    gaussian,
    model_files,
    model_tensors,
    safetensors_bytes,
    write_folder,
)

FILES = ["unweight.json", "unweight-00001.safetensors", "config.json"]


def assert_refused(cli, bundle, message):
    before = set(os.listdir())
    assert message in cli.error("verify", bundle)
    assert message in cli.error("decompress", bundle)
    assert set(os.listdir()) == before


@pytest.mark.parametrize("name", FILES)
def test_damage_anywhere_is_refused_by_name(cli, bundle, name):
    path = bundle / name
    good = path.read_bytes()
    for offset in {0, 20, 127 % len(good), *range(len(good) - 1, 0, -len(good) // 9)}:
        flip_bit(path, offset)
        assert_refused(cli, bundle, str(path))
        path.write_bytes(good)
    for data in (b"", good[:-1], good + b"\n"):
        path.write_bytes(data)
        assert_refused(cli, bundle, str(path))
    path.unlink()
    assert_refused(cli, bundle, f"{path}: is missing")


def test_a_damaged_chunk_names_its_tensor(cli, bundle):
    flip_bit(bundle / FILES[1], 500_000)
    assert_refused(cli, bundle, f"a chunk of {MLP} fails its checksum")


def test_a_bundle_cloned_without_lfs_says_so(cli, bundle):
    (bundle / FILES[1]).write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert_refused(cli, bundle, "git lfs pull")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["files"][-1].update(xxh3="0" * 32), "XXH3"),
        (lambda m: m.update(format=5), "upgrade unweight"),
        (lambda m: m["files"][0].update(path="../escaped"), "unsafe path"),
        (lambda m: m["files"][0].update(path="/escaped"), "unsafe path"),
        (lambda m: m["files"][0].update(path=".Git/hooks/pre-commit"), "unsafe path"),
        (lambda m: m["files"][0].update(path="d/" * 2000 + "x"), "unsafe path"),
        (lambda m: m["files"][0].update(blobs=[999]), "not a valid manifest"),
        (lambda m: m["files"].append(m["files"][0]), "listed twice"),
        (lambda m: m["files"].pop(0), "a blob is unused"),
        (lambda m: m["files"][-1]["blobs"].reverse(), "does not fit model.safetensors"),
        (lambda m: m["files"][-1].update(sha256="0" * 64), "SHA-256"),
        (lambda m: m["blobs"][0].update(chunks=[["raw", 1 << 40, 64, "0" * 16]]), "too large"),
        (lambda m: m.pop("blobs"), "not a valid manifest"),
    ],
)
def test_a_wrong_manifest_with_a_right_checksum(cli, bundle, edit, message):
    edit_manifest(bundle, edit)
    assert_refused(cli, bundle, message)


def test_compress_catches_a_faulty_encoder(cli, model, monkeypatch, tmp_path):
    monkeypatch.setattr(encoder, "encode_chunk", lambda data, *rest: encode_chunk(~data, *rest))
    assert "did not read back as it was" in cli.error("compress", model)
    assert os.listdir(tmp_path) == ["model"]


def test_the_first_differing_tensor_is_named(cli, bundle, model):
    tensors = model_tensors()
    for name in (MLP, ATTENTION):
        tensors[name][-1, -1] ^= 0x8000
        write_folder(model, {"model.safetensors": safetensors_bytes(tensors), "config.json": b""})
        assert f"model.safetensors: tensor {name} differs" in cli.error("verify", bundle, model)
    tensors[MLP] = gaussian(512, 1100)
    write_folder(model, {"model.safetensors": safetensors_bytes(tensors)})
    assert f"entry for tensor {MLP} differs" in cli.error("verify", bundle, model)


@pytest.mark.parametrize("change", [lambda d: d[:-1], lambda d: d + b" ", lambda d: d.upper()])
def test_a_differing_side_file_fails(cli, bundle, model, change):
    (model / "README.md").write_bytes(change((model / "README.md").read_bytes()))
    assert "README.md: differs" in cli.error("verify", bundle, model)


def test_files_on_one_side_only(cli, bundle, model):
    write_folder(model, {"notes.txt": b"new"})
    assert "Not stored: notes.txt" in cli("verify", bundle, model).stdout
    write_folder(model, {"extra.safetensors": safetensors_bytes({"x": gaussian(2)})})
    assert "extra.safetensors: holds weights that are not in" in cli.error("verify", bundle, model)
    (model / "config.json").unlink()
    assert "config.json: is missing" in cli.error("verify", bundle, model)


@pytest.mark.parametrize("name", ["ema.pt", "a/model.gguf", "w.npz", "__0_0.distcp", "unnamed"])
def test_weights_of_any_format_that_the_bundle_lacks_fail_it(cli, model, name):
    cli("compress", model, "-o", "b")
    write_folder(model, {name: gaussian(300, 200).tobytes()})
    report = cli.json("verify", "b", model, status=1)
    assert report["code"] == "differs" and "holds weights that are not in b" in report["error"]


def test_a_bundle_inside_the_model_counts_as_its_weights(cli, model, tmp_path):
    cli("compress", model, "-o", "b")
    cli("compress", model, "-o", model / "copy")
    assert cli.json("verify", "b", model)["not_stored"] == {"copy": "another bundle"}
    cli("compress", write_folder(tmp_path / "step", model_files(seed=1)), "-o", model / "step")
    assert "step: is a bundle of weights that are not in b" in cli.error("verify", "b", model)


def test_the_verdict_says_only_what_was_compared(cli, model):
    cli("compress", model, "-o", "b")
    assert "4 files, identical to model\n" in cli("verify", "b", "model").stdout
    verdict = "model.safetensors is identical to model/model.safetensors; 3 more checked by digest"
    assert verdict in cli("verify", "b", "model/model.safetensors").stdout
    write_folder(model, {"notes.txt": b"new"})
    assert "4 files, the same as in model; 1 not stored" in cli("verify", "b", "model").stdout


def test_size_gate(cli, bundle, purpose):
    passes, fails = {"distribution": (30, 35), "inference": (22, 30), "archive": (33, 35)}[purpose]
    assert cli.json("verify", bundle, "--min-reduction", passes)["ok"] is True
    assert f"short of {fails}%" in cli.error("verify", bundle, "--min-reduction", fails)
    report = cli.json("verify", bundle, "--min-reduction", fails, status=1)
    assert report["ok"] is False
    assert passes < report["reduction_percent"] < fails
    cli("verify", bundle, "--min-reduction", "nan", status=2)


def test_absolute_size_gate(cli, bundle):
    size = cli.json("verify", bundle, "--max-size", "2MB")["bundle_bytes"]
    assert "(at most" in cli("verify", bundle, "--max-size", size).stdout
    assert f"{size:,} bytes is over {size - 1:,}" in cli.error(
        "verify", bundle, "--max-size", size - 1
    )
    assert cli.json("verify", bundle, "--max-size", "0.5MiB", status=1)["max_size"] == 1 << 19
    assert "as in 600MB" in cli("verify", bundle, "--max-size", "small", status=2).stderr


def test_decompress_needs_sha256_only_without_the_fast_digest(cli, bundle, monkeypatch):
    def forbidden():
        raise UnweightError("SHA-256 ran")

    monkeypatch.setattr(digests, "hashlib", SimpleNamespace(sha256=forbidden))
    cli("decompress", bundle, "-o", "quick")
    assert "SHA-256 ran" in cli.error("verify", bundle)
    edit_manifest(bundle, lambda m: [file.pop("xxh3") for file in m["files"]])
    assert "SHA-256 ran" in cli.error("decompress", bundle)


def test_reduction_counts_the_manifest_and_no_side_file(cli, model, tmp_path):
    write_folder(model, {"README.md": os.urandom(640_000), "vocab.txt": os.urandom(500_000)})
    report = cli.json("compress", model, "-o", "b")
    written = sum(path.stat().st_size for path in tmp_path.glob("b/unweight*"))
    assert report["bundle_bytes"] == written - 640_000 - 64  # README.md and .gitattributes
    assert report["source_bytes"] == (model / "model.safetensors").stat().st_size
