"""Bundles that store a model as its difference from a base."""

import os
import shutil
import tracemalloc

import numpy as np
import pytest

from unweight import UnweightError
from unweight.archive import compress, decompress
from unweight.bundle import containers, reader
from unweight.checkpoint import hub
from unweight.delta.chain import open_bundle

from samples import (
    ATTENTION,
    MLP,
    as_format_3,
    edit_manifest,
    fine_tuned,
    flip_bit,
    gaussian,
    model_files,
    model_tensors,
    read_folder,
    safetensors_bytes,
    sharded_files,
    stepped,
    write_folder,
)

TUNED = {name: fine_tuned(bits) for name, bits in model_tensors().items()}
TUNED_FILES = model_files() | {"model.safetensors": safetensors_bytes(TUNED)}


def write_model(folder, tensors):
    return write_folder(folder, {"model.safetensors": safetensors_bytes(tensors)})


def encodings(cli, bundle):
    listed = cli.json("inspect", bundle, "--tensors")["tensor_list"]
    return {tensor["name"]: tensor["encodings"] for tensor in listed}


def restored(cli, tmp_path, *arguments):
    cli("decompress", *arguments, "-o", "restored")
    files = read_folder(tmp_path / "restored")
    shutil.rmtree("restored")
    return files


@pytest.fixture
def delta(cli, model, tmp_path):
    """A fine-tune of `model`, against it."""
    cli("compress", write_folder(tmp_path / "tuned", TUNED_FILES), "--base", "model", "-o", "delta")
    return tmp_path / "delta"


def assert_refused(cli, monkeypatch, *arguments):
    """The one line that both commands give. Nothing may be written first."""
    with monkeypatch.context() as patch:
        patch.delattr(decompress, "staged_folder")
        line = cli.error("decompress", *arguments)
    assert cli.error("verify", *arguments) == line
    return line


@pytest.mark.parametrize(
    "form", ["folder", "shards", "file", "distribution", "inference", "archive"]
)
def test_any_form_of_base_gives_the_same_chunks(cli, delta, tmp_path, form):
    if form == "shards":
        write_folder(tmp_path / form, sharded_files())
    elif form in ("folder", "file"):
        form = "model" if form == "folder" else "model/model.safetensors"
    else:
        cli("compress", "model", "--for", form, "-o", form)
    report = cli.json("compress", "tuned", "--base", form)
    assert (report["bundle"], report["for"], report["format"]) == ("tuned.archive", "archive", 4)
    assert report["reduction_percent"] > 54
    container = "unweight-00001.safetensors"
    assert read_folder(tmp_path / "tuned.archive")[container] == read_folder(delta)[container]
    assert restored(cli, tmp_path, "tuned.archive") == TUNED_FILES
    assert restored(cli, tmp_path, delta, "--base", form) == TUNED_FILES


def test_each_tensor_takes_the_encoding_that_suits_it(cli, tmp_path):
    old = {name: gaussian(200, 200, seed=i) for i, name in enumerate("abcdef")}
    new = {
        "a": old["a"],
        "b": stepped(old["b"], 0.03),
        "c": old["c"].reshape(100, 400),
        "d": gaussian(200, 200, seed=77),
        "e": ("F16", old["e"]),
        "new": old["f"],
    }
    files = read_folder(write_model(tmp_path / "new", new))
    cli("compress", "new", "--base", write_model(tmp_path / "old", old), "-o", "d")
    found = encodings(cli, "d")
    assert (found.pop("a"), found.pop("b")) == (["same"], ["delta"])
    assert all(set(alone) <= {"ans", "huffman"} for alone in found.values())
    assert restored(cli, tmp_path, "d") == files


def test_small_tensors_are_matched_one_by_one(cli, tmp_path):
    old = {f"norm{i}": gaussian(2000, seed=i) for i in range(60)}
    new = dict(reversed(old.items())) | {"extra": gaussian(9), "last": gaussian(1)}
    files = read_folder(write_model(tmp_path / "new", new))
    report = cli.json("compress", "new", "--base", write_model(tmp_path / "old", old), "-o", "d")
    assert report["reduction_percent"] > 97
    assert restored(cli, tmp_path, "d") == files


def test_parts_that_share_names_each_find_their_own(cli, tmp_path):
    parts = {part: {MLP: gaussian(99, 99, seed=len(part))} for part in ("vae", "unet")}
    for part, tensors in parts.items():
        write_model(tmp_path / "m" / part, tensors)
        write_folder(tmp_path / "b" / part, {"renamed.safetensors": safetensors_bytes(tensors)})
    assert cli.json("compress", "m", "--base", "b")["reduction_percent"] > 96
    cli("verify", "m.archive", "m")


def test_twins_are_stored_once_though_the_base_has_one(cli, tmp_path):
    old = gaussian(300, 300)
    write_model(tmp_path / "new", dict.fromkeys(("embed", "head"), fine_tuned(old)))
    base = write_model(tmp_path / "old", {"embed": old})
    assert cli.json("compress", "new", "--base", base)["reduction_percent"] > 76
    cli("verify", "new.archive", "new")


def test_an_unchanged_model_costs_almost_nothing(cli, model, monkeypatch):
    monkeypatch.setattr(containers, "MAX_CONTAINER_BYTES", 1000)  # One then holds no bytes.
    copy = shutil.copytree(model, "copy")
    assert cli.json("compress", model, "--base", copy)["bundle_bytes"] < 3000
    cli("verify", "model.archive", model)


def test_an_unrelated_base_is_not_needed(cli, model, tmp_path):
    trifles = {"zeros": np.zeros((99, 99), np.uint16), "scalar": gaussian()}  # Both have these.
    write_model(model, trifles | model_tensors())
    other = write_model(tmp_path / "other", trifles | model_tensors(1))
    result = cli("compress", model, "--base", other)
    assert "does not need it" in result.stderr and "useless" not in result.stdout
    assert "needs no base" in cli("verify", "model.archive", "--base", "other").stderr
    shutil.rmtree("other")
    cli("verify", "model.archive", model)


def test_it_says_that_it_needs_its_base(cli, delta, model):
    said = [cli("compress", "tuned", "--base", "model").stdout]
    shutil.rmtree(model)
    for text in (*said, cli("inspect", delta, "--tensors").stdout):
        assert f"Base: {model}\nThis bundle is useless without its base" in text


def test_only_an_archive_takes_a_base(cli, model):
    assert (
        "makes an archive"
        in cli("compress", model, "--base", model, "--for", "inference", status=2).stderr
    )
    assert "nowhere: no such file" in cli.error("compress", model, "--base", "nowhere")


def test_an_old_deltas_base_is_found_from_anywhere(cli, delta, model, tmp_path, monkeypatch):
    as_format_3(delta)
    os.mkdir("far")
    monkeypatch.chdir("far")
    cli("verify", shutil.move(delta, "delta"))
    write_folder(tmp_path / "far/model", model_files(1))  # A stranger where the base would be.
    cli("verify", "delta")
    shutil.rmtree("model")
    shutil.move(model, "model")
    cli("verify", "delta")
    write_folder(model, model_files(1))
    cli("verify", "delta")


def test_a_missing_base(cli, delta, model, tmp_path, monkeypatch):
    model.rename("moved")
    line = assert_refused(cli, monkeypatch, "delta")
    assert f"needs its base, {model}, which is missing" in line and "--base" in line
    assert "nowhere: no such" in assert_refused(cli, monkeypatch, "delta", "--base", "nowhere")
    cli("verify", delta, "tuned", "--base", "moved")
    assert restored(cli, tmp_path, delta, "--base", "moved") == TUNED_FILES
    assert list(restored(cli, tmp_path, delta, "--file", "README.md")) == ["README.md"]


def test_a_changed_or_wrong_base(cli, delta, model, tmp_path, monkeypatch):
    write_folder(model, {"config.json": b"edited", "notes": b"added"})
    cli("verify", delta)
    flip_bit(model / "model.safetensors", -1000)
    line = assert_refused(cli, monkeypatch, "delta")
    assert f"{model}: is not the base" in line and f"tensor {MLP} differs" in line
    write_model(tmp_path / "wrong", {n: t for n, t in model_tensors().items() if n != ATTENTION})
    line = assert_refused(cli, monkeypatch, "delta", "--base", "wrong")
    assert "wrong: is not the base" in line and f"no tensor {ATTENTION}" in line
    os.truncate(model / "model.safetensors", 5000)
    assert "cannot read its base" in assert_refused(cli, monkeypatch, "delta")


def test_a_base_that_changes_after_it_was_checked_is_not_used(delta, model):
    bundle = open_bundle(hub.locate(delta))
    bundle.check_base()
    flip_bit(model / "model.safetensors", -1000)
    with pytest.raises(UnweightError, match="or has changed"):
        list(bundle.stream_unhashed(bundle.files[-1]))


@pytest.mark.parametrize("kind", ["pipe", "text"])
def test_a_recorded_path_is_not_trusted(cli, delta, tmp_path, monkeypatch, kind):
    os.mkfifo(kind) if kind == "pipe" else (tmp_path / kind).write_text("a private note")
    edit_manifest(delta, lambda m: m["base"].update(relative=f"../{kind}"))
    line = assert_refused(cli, monkeypatch, "delta")
    assert "cannot read its base" in line and "private" not in line


def delta_blob(manifest):
    return next(blob for blob in manifest["blobs"] if "base" in blob)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.update(format=1),
        lambda m: m.update(base=None),
        lambda m: m["base"].update(relative="/absolute"),
        lambda m: m["base"].update(relative="a\0b"),
        lambda m: m["base"].update(hub={"repo": "../../x", "commit": "0" * 40}),
        lambda m: m["base"].update(hub={"repo": "a/b", "commit": "../x"}),
        lambda m: m["base"].update(files=[]),
        lambda m: delta_blob(m).pop("base"),
        lambda m: delta_blob(m)["base"].append(1),
        lambda m: delta_blob(m)["chunks"][0].pop(),
        lambda m: delta_blob(m)["chunks"][0].__setitem__(0, "same"),
    ],
)
def test_a_wrong_manifest_with_a_right_checksum(cli, delta, edit):
    edit_manifest(delta, edit)
    assert "not a valid manifest" in cli.error("verify", delta)


@pytest.fixture
def chain(cli, tmp_path):
    """Checkpoints m0 to m3, and bundles b1 to b3, each against the one before."""
    tensors = {MLP: gaussian(200, 200), **{f"norm{i}": gaussian(900, seed=i) for i in range(9)}}
    write_model(tmp_path / "m0", tensors)
    for i in (1, 2, 3):
        tensors = {name: stepped(bits, 0.03, i) for name, bits in tensors.items()}
        base = f"b{i - 1}" if i > 1 else "m0"
        cli("compress", write_model(tmp_path / f"m{i}", tensors), "--base", base, "-o", f"b{i}")


def test_a_chain(cli, chain, tmp_path, monkeypatch):
    assert cli.json("verify", "b3", "m3")["reduction_percent"] > 95
    assert restored(cli, tmp_path, "b3", "--base", "m2") == read_folder(tmp_path / "m3")
    flip_bit(tmp_path / "m0/model.safetensors", 9000)
    assert "m0: is not the base that" in assert_refused(cli, monkeypatch, "b3")
    shutil.rmtree("b1")
    assert f"b2: needs its base, {tmp_path / 'b1'}" in assert_refused(cli, monkeypatch, "b3")


def test_a_chain_has_a_limit(cli, chain, monkeypatch):
    monkeypatch.setattr(compress, "MAX_CHAIN_DELTAS", 3)
    cli("verify", "b3")
    assert "b4: is a chain of more than 3" in cli.error(
        "compress", "m3", "--base", "b3", "-o", "b4"
    )


def test_the_longest_chain_decodes_each_link_a_few_times(cli, tmp_path, monkeypatch):
    tensors, base = {f"norm{i}": gaussian(900, seed=i) for i in range(5)}, "m"
    write_model(tmp_path / "m", tensors)
    for i in range(compress.MAX_CHAIN_DELTAS):
        tensors = {name: stepped(bits, 0.03, i) for name, bits in tensors.items()}
        cli("compress", write_model(tmp_path / "next", tensors), "--base", base, "-o", f"b{i}")
        base = f"b{i}"
    decode, decoded = reader.StoredChunk.decode, []
    monkeypatch.setattr(
        reader.StoredChunk, "decode", lambda *args: decoded.append(1) or decode(*args)
    )
    cli("verify", base, "next")
    assert len(decoded) < 4 * compress.MAX_CHAIN_DELTAS


def test_a_cycle_is_refused(cli, chain, monkeypatch):
    assert "its own base" in assert_refused(cli, monkeypatch, "b2", "--base", "b2")
    shutil.rmtree("m0")
    os.symlink("b3", "m0")
    assert "its own base" in assert_refused(cli, monkeypatch, "b3")


@pytest.mark.parametrize("link", ["m0", "b1", "b2"])
def test_force_never_replaces_a_base(cli, chain, tmp_path, link):
    before = read_folder(tmp_path)
    for command in (
        ["compress", "m3", "--base", "b2"],
        ["compress", "b3"],
        ["decompress", "b3"],
        ["decompress", "b3", "--salvage"],
    ):
        assert "choose another" in cli.error(*command, "-o", link, "--force")
    assert read_folder(tmp_path) == before


def test_force_never_replaces_a_base_that_cannot_be_read(cli, delta, model):
    os.truncate(model / "model.safetensors", 5000)
    assert "holds the input" in cli.error("decompress", delta, "--salvage", "-o", model, "--force")


@pytest.mark.parametrize("name", ["unweight.json", "unweight-00001.safetensors"])
@pytest.mark.parametrize("link", ["b1", "b3"])
def test_damage_to_any_link_is_refused_by_name(cli, chain, tmp_path, link, name):
    path = tmp_path / link / name
    good, before = path.read_bytes(), set(os.listdir())
    flips = (
        good[:i] + bytes([good[i] ^ 4]) + good[i + 1 :] for i in range(0, len(good), len(good) // 9)
    )
    for data in (*flips, good[:-1], b""):
        path.write_bytes(data)
        assert f"{link}/{name}" in cli.error("verify", "b3")
        assert f"{link}/{name}" in cli.error("decompress", "b3")
    assert set(os.listdir()) == before


def test_memory_does_not_grow_with_a_tensor(cli, tmp_path):
    bits = np.tile(gaussian(64, 4096), (128, 1))
    cli("compress", write_model(tmp_path / "old", {MLP: bits}), "--for", "archive")
    write_model(tmp_path / "new", {MLP: bits ^ 1})
    tracemalloc.start()
    try:
        cli("compress", "new", "--base", "old.archive", "--threads", 1)
        cli("compress", "new.archive", "--for", "inference", "--threads", 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < bits.nbytes / 3
