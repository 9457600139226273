"""No ordinary commands lose a delta: its base is found by content, and is never replaced."""

import os
import shutil
import sys

import pytest

import unweight
from unweight.bundle import reader

from samples import (
    MLP,
    as_format_3,
    flip_bit,
    gaussian,
    read_folder,
    safetensors_bytes,
    stepped,
    write_folder,
)

CONTAINER = "unweight-00001.safetensors"


def tensors_at(step, seed=0):
    """A run in which one tensor is frozen."""
    bits = gaussian(90, 90, seed=seed)
    for i in range(step):
        bits = stepped(bits, 0.1, i)
    return {"frozen": gaussian(80, 80, seed=seed), MLP: bits}


def files_at(step, seed=0):
    return {"model.safetensors": safetensors_bytes(tensors_at(step, seed)), "config.json": b"{}"}


@pytest.fixture
def make(cli, tmp_path):
    """Writes run/cN, and a bundle of it."""

    def make(step, output, base=None, *options):
        write_folder(tmp_path / f"run/c{step}", files_at(step))
        cli("compress", f"run/c{step}", "-o", output, *(["--base", base] if base else []), *options)

    return make


@pytest.fixture
def chain(make):
    """Bundles kept/c0 to kept/c3, each against the bundle before."""
    for step in range(4):
        make(step, f"kept/c{step}", step and f"kept/c{step - 1}")


@pytest.fixture
def bases(cli, tmp_path):
    def bases(*arguments, command="verify"):
        listed = cli.json(command, *arguments)["bases"]
        return [os.path.relpath(base["path"], tmp_path).replace(os.sep, "/") for base in listed]

    return bases


@pytest.mark.parametrize("names", ["c0 c1 c2 c3 c4 c5", "d a f b e c", "c5 c4 c3 c2 c1 c0"])
@pytest.mark.parametrize("against", ["run", "kept"])
def test_a_chain_is_found_among_its_neighbours(cli, make, bases, tmp_path, names, against):
    for step in range(6):
        make(step, f"kept/c{step}", step and f"{against}/c{step - 1}")
    shutil.rmtree("run")
    os.mkdir("moved")
    moved = [f"moved/{name}" for name in names.split()]
    for step, name in enumerate(moved):
        os.rename(f"kept/c{step}", name)
    for step, name in enumerate(moved):
        assert bases(name) == bases(name, command="inspect") == moved[:step][::-1]
    cli("decompress", moved[-1], "-o", "out")
    assert read_folder(tmp_path / "out") == files_at(5)


def test_one_path_that_held_each_base_in_turn(cli, bases, tmp_path):
    for step in range(4):
        write_folder(tmp_path / "next", files_at(step))
        cli("compress", "next", "-o", f"kept/{9 - step}", *["--base", "last"] * bool(step))
        write_folder(tmp_path / "last", files_at(step))
    assert bases("kept/6") == ["kept/7", "kept/8", "kept/9"]


def test_a_missing_root_is_not_sought_in_every_order(cli, make, monkeypatch, tmp_path):
    for step in range(1, 13):
        write_folder(tmp_path / f"run/c{step - 1}", files_at(step - 1))
        make(step, f"kept/{step * 5 % 13}", f"run/c{step - 1}")
    shutil.rmtree("run")
    decode, decoded = reader.StoredChunk.decode, []
    monkeypatch.setattr(
        reader.StoredChunk, "decode", lambda *args: decoded.append(1) or decode(*args)
    )
    assert "c0, which is missing" in cli.error("verify", "kept/8")
    assert len(decoded) < 12**2


def test_a_relative_that_passes_the_sample_gives_way(cli, bases, tmp_path):
    old = {f"t{i}": gaussian(70, 70, seed=i) for i in range(12)}
    new = {name: stepped(bits, 0.1) for name, bits in old.items()}
    models = {"old": old, "new": new, "a": old | {"t11": new["t11"]}}
    for name, tensors in models.items():
        write_folder(tmp_path / name, {"w.safetensors": safetensors_bytes(tensors)})
    for model, output, *options in (("new", "d", "--base", "old"), ("a", "a"), ("old", "z")):
        cli("compress", model, "-o", f"kept/{output}", *options)
    shutil.rmtree("old")
    assert bases("kept/d", "new") == ["kept/z"]
    as_format_3(tmp_path / "kept/d")  # With no digests, only samples can tell.
    assert bases("kept/d", "new") == ["kept/z", "kept/a"]  # Both were read.
    shutil.rmtree("kept/z")
    assert "tensor t11 differs" in cli.error("verify", "kept/d")


def test_base_reaches_any_link_in_any_form(cli, chain, bases, tmp_path):
    shutil.rmtree("kept/c0")
    shards = {
        f"deep/{n[0]}.safetensors": safetensors_bytes({n: t}) for n, t in tensors_at(0).items()
    }
    write_folder(tmp_path / "shards", shards | {"a.safetensors": files_at(1)["model.safetensors"]})
    assert bases("kept/c3", "--base", "shards")[-1] == "shards"
    assert bases("kept/c3", "--base", "run/c0") == ["kept/c2", "kept/c1", "run/c0"]
    os.mkdir("other")
    os.rename("kept/c1", "other/x")
    cli("compress", "run/c0", "--for", "inference", "-o", "other/y")
    assert bases("kept/c3", "--base", "other") == ["kept/c2", "other/x", "other/y"]
    assert len(dict(unweight.iter_tensors("kept/c3", base="other"))) == 2


def test_a_base_that_serves_no_link_is_refused(cli, chain, tmp_path):
    cli("compress", write_folder(tmp_path / "stranger", files_at(0, seed=1)), "-o", "others/x")
    assert "stranger: is not the base" in cli.error("verify", "kept/c3", "--base", "stranger")
    assert "others: holds no base of" in cli.error("decompress", "kept/c3", "--base", "others")


def test_compress_reads_a_delta_through_base(cli, chain, bases):
    os.mkdir("far")
    os.rename("kept/c0", "far/root")
    cli("compress", "kept/c2", "--base", "far/root", "-o", "relinked")
    assert bases("relinked", "run/c2") == ["far/root"]
    cli("compress", "kept/c2", "--base", "far", "--for", "inference", "-o", "alone")
    assert bases("alone", "run/c2") == []


def test_compress_takes_the_best_of_a_folder(cli, chain, make, bases, tmp_path):
    make(4, "next", "kept")
    assert bases("next")[0] == "kept/c3"
    write_folder(tmp_path / "stranger", files_at(0, seed=1))
    assert "no bundle like the model" in cli("compress", "stranger", "--base", "kept").stderr


def test_a_missing_link_is_named(cli, chain, tmp_path):
    shutil.rmtree("kept/c1")
    assert f"{tmp_path / 'kept/c1'}, which is missing" in cli.error("verify", "kept/c3")
    text = cli("inspect", "kept/c3").stdout
    assert f"Base: {tmp_path / 'kept/c2'}\n" in text and "c1 is missing" in text


DAMAGE = {
    "chunk": lambda folder: flip_bit(folder / CONTAINER, -200),
    "manifest": lambda folder: flip_bit(folder / "unweight.json", 50),
    "container": lambda folder: (folder / CONTAINER).unlink(),
}


@pytest.mark.parametrize("name", ["c1", "renamed"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_copy_does_not_pass_on_the_originals_base(cli, chain, bases, tmp_path, damage, name):
    for bundle in (tmp_path / "kept").iterdir():  # Only these know where the original is.
        as_format_3(bundle)
    shutil.copytree("kept", "backup")
    os.rename("backup/c1", f"backup/{name}")
    assert bases("backup/c3") == ["backup/c2", f"backup/{name}", "backup/c0"]
    DAMAGE[damage](tmp_path / "backup" / name)
    assert str(tmp_path / "backup" / name) in cli.error("verify", "backup/c3")
    (warning,) = cli("decompress", "backup/c3", "-o", "out").stderr.splitlines()
    assert f"reading {tmp_path / 'kept/c1'} in its place" in warning
    assert read_folder(tmp_path / "out") == files_at(3)


@pytest.mark.parametrize(
    "harm", [lambda path: flip_bit(path, -9), lambda path: os.truncate(path, 999), os.unlink]
)
def test_nor_does_one_whose_base_is_a_plain_folder(cli, make, tmp_path, harm):
    write_folder(tmp_path / "run/c0", files_at(0))
    make(1, "run/delta", "run/c0")
    as_format_3(tmp_path / "run/delta")
    shutil.copytree("run", "backup")
    harm(tmp_path / "backup/c0/model.safetensors")
    assert f"replace it with {tmp_path / 'run/c0'}" in cli.error("verify", "backup/delta")
    assert "in its place" in cli("decompress", "backup/delta").stderr


def test_damage_that_is_not_the_bases_does_not_matter(cli, make, bases, tmp_path):
    write_folder(tmp_path / "run/c0", files_at(0))
    make(1, "kept/delta", "run")
    write_folder(tmp_path / "run/unfinished", {"model.safetensors": b"cut"})
    assert bases("kept/delta") == ["run"]
    cli("compress", "run/c0", "-o", "kept/root")
    cli("compress", "run/c0", "-o", "kept/broken")
    DAMAGE["chunk"](tmp_path / "kept/broken")
    shutil.rmtree("run")
    assert bases("kept/delta") == ["kept/root"]


def test_a_delta_does_not_need_its_own_source(cli, make, tmp_path):
    write_folder(tmp_path / "run/c9", files_at(0))
    make(1, "delta", "run")
    assert cli.json("compress", "run/c1", "--base", "run/c1", "-o", "alone")["base"] is None
    os.link("run/c1/model.safetensors", "linked")
    assert cli.json("compress", "run/c1", "--base", "linked", "-o", "too")["base"] is None
    shutil.rmtree("run/c1")
    assert cli.json("decompress", "delta", "-o", "out")["reduction_percent"] > 80
    assert read_folder(tmp_path / "out") == files_at(1)


def test_nor_does_it_through_its_chain(cli, make, tmp_path):
    write_folder(tmp_path / "run/c0", files_at(0))
    make(1, "d1", "run/c0")
    make(2, "run/c2/inside")
    for source, base in (("run/c0", "d1"), ("d1", "d1"), ("run/c2", "run/c2/inside")):
        line = cli.error("compress", source, "--base", base, "-o", "out")
        assert "is part of what it is made from" in line


def test_verify_refuses_a_delta_that_needs_the_model(cli, make, tmp_path):
    shutil.copytree(write_folder(tmp_path / "run/c0", files_at(0)), "copy")
    make(0, "delta", "copy")
    assert "so it is no copy of" in cli.error("verify", "delta", "run/c0", "--base", "run/c0")


@pytest.mark.parametrize("options", [["--file", "config.json"], ["--base", "run/c2"]])
@pytest.mark.parametrize("root", ["kept/c0", "kept/renamed"])
def test_force_spares_links_that_are_not_read(cli, chain, tmp_path, options, root):
    os.rename("kept/c0", root)
    before = read_folder(tmp_path)
    assert "holds the input" in cli.error("decompress", "kept/c3", *options, "-o", root, "--force")
    assert read_folder(tmp_path) == before


@pytest.mark.parametrize("against", ["run", "kept"])
def test_force_replaces_a_neighbours_base_only_with_its_like(cli, make, tmp_path, against):
    make(0, "kept/root")
    make(1, "kept/delta", "run/c0" if against == "run" else "kept/root")
    make(5, "other")
    before = read_folder(tmp_path)
    for command in (["compress", "run/c5"], ["decompress", "other"]):
        assert "is a base of" in cli.error(*command, "-o", "kept/root", "--force")
    shutil.copytree("run/c0", "copy")
    line = cli.error("compress", "copy", "--base", "kept/delta", "-o", "kept/root", "--force")
    assert "choose another output" in line
    shutil.rmtree("copy")
    assert read_folder(tmp_path) == before
    DAMAGE["container"](tmp_path / "kept/root")
    cli("compress", "run/c0", "--for", "inference", "-o", "kept/root", "--force")
    cli("compress", "run/c5", "-o", "kept/delta", "--force")
    cli("compress", "run/c5", "-o", "kept/root", "--force")


def test_force_spares_a_plain_base_but_not_a_mere_copy(cli, make):
    make(0, "root")
    make(5, "other")
    for name in ("base", "copy"):
        cli("decompress", "root", "-o", name)
    make(1, "delta", "base")
    assert "is a base of" in cli.error("decompress", "other", "-o", "base", "--force")
    cli("decompress", "root", "-o", "base", "--force")
    cli("decompress", "other", "-o", "copy", "--force")


def test_force_does_not_take_a_sibling_for_a_missing_base(cli, make):
    make(0, "root")
    make(1, "first", "root")
    make(2, "second", "root")
    shutil.rmtree("root")
    cli("compress", "run/c1", "-o", "first", "--force")


def test_force_spares_a_checkpoint_in_a_base_that_is_a_whole_run(cli, make):
    make(0, "root")
    make(1, "run/delta", "run")
    make(5, "other")
    assert "is a base of" in cli.error("decompress", "other", "-o", "run/c0", "--force")
    cli("decompress", "root", "-o", "run/c0", "--force")
    cli("decompress", "other", "-o", "run/c1", "--force")
    cli("verify", "run/delta")


def test_force_spares_a_base_that_serves_only_in_part(cli, make, tmp_path):
    make(5, "other")
    write_folder(tmp_path / "base", files_at(0))
    make(1, "delta", "base")
    flip_bit(tmp_path / "base/model.safetensors", -9)
    assert "is a base of" in cli.error("decompress", "other", "-o", "base", "--force")


def test_work_grows_with_the_number_of_files(cli, tmp_path):
    def calls(count):
        for step in range(2):
            files = {}
            for i in range(count):
                bits = stepped(gaussian(600, seed=i), step / 10)
                files[f"{i}/w.safetensors"] = safetensors_bytes({"w": bits})
                files[f"{i}/w.safetensors.index.json"] = b'{"weight_map": {"w": "w.safetensors"}}'
            write_folder(tmp_path / f"m{count}-{step}/{'inner' * (1 - step)}", files)
        os.rename(f"m{count}-0/inner", f"base{count}")
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            cli("compress", f"m{count}-1", "--base", f"base{count}", "--threads", 1, "-o", count)
            os.rename(f"base{count}", f"m{count}-0/inner")
            cli("compress", count, "--base", f"m{count}-0", "--threads", 1, "--for", "inference")
        finally:
            sys.setprofile(None)
        return len(events)

    calls(2)
    assert calls(100) < 4.2 * calls(25)
