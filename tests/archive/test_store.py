"""Stores: folders of bundles that cannot lose one."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from unweight.archive import sources, store
from unweight.checkpoint.hub import locate
from unweight.delta import choice

from samples import (
    flip_bit,
    gaussian,
    read_folder,
    safetensors_bytes,
    stepped,
    widened,
    write_folder,
    zip_bytes,
)

CONTAINER = "unweight-00001.safetensors"


def files_at(step, seed=0):
    bits = gaussian(128, 128, seed=seed)
    for i in range(step):
        bits = stepped(bits, 0.2, i)
    return {"model.safetensors": safetensors_bytes({"w": bits}), "config.json": b"{}"}


@pytest.fixture
def add(cli, tmp_path):
    """Adds a model to the store s, deletes the original, and returns the entry's report."""

    def add(name, files):
        (entry,) = cli.json("store", "add", "s", write_folder(tmp_path / name, files))["entries"]
        shutil.rmtree(name)
        return entry

    return add


@pytest.fixture
def tree(cli):
    return lambda: {e["name"]: e["base"] for e in cli.json("store", "list", "s")["entries"]}


@pytest.fixture
def chain(add):
    for step, name in enumerate("abcd"):
        add(name, files_at(step))


def restored(cli, bundle):
    cli("decompress", bundle, "-o", "out")
    files = read_folder(Path("out"))
    shutil.rmtree("out")
    return files


def test_add_takes_all_that_compress_takes(cli, tmp_path, tree, mock_hub):
    mock_hub.repos["org/remote"] = files_at(1)
    write_folder(tmp_path / "folder", files_at(0))
    write_folder(tmp_path, {"lone.safetensors": files_at(2)["model.safetensors"]})
    write_folder(tmp_path, {"state.pt": zip_bytes([gaussian(9000)])})
    cli("compress", write_folder(tmp_path / "delta", files_at(3)), "--base", "folder")
    models = ("folder", "org/remote", "lone.safetensors", "delta.archive", "state.pt")
    assert "Added remote: 32.9 kB -> " in cli("store", "add", "s", *models).stdout
    expected = {"folder": None, "remote": "folder", "lone": "remote", "delta": "lone"}
    assert tree() == expected | {"state.pt": None}
    assert sorted(os.listdir("s")) == sorted(tree())
    shutil.rmtree("folder")
    assert restored(cli, "s/delta") == files_at(3)


def test_list_shows_a_tree_and_true_sizes(cli, chain, add, tmp_path):
    add("other", files_at(0, seed=1))
    report = cli.json("store", "list", "s")
    assert report["stored_bytes"] == sum(map(len, read_folder(tmp_path / "s").values()))
    assert report["source_bytes"] == 5 * sum(map(len, files_at(0).values()))
    lines = cli("store", "list", "s").stdout.splitlines()
    starts = ["Entry", "a ", "  b ", "    c ", "      d ", "other ", "Total "]
    assert all(map(str.startswith, lines, starts)) and len(lines) == len(starts)
    assert lines[2].split()[:4] == ["b", "a", "32.9", "kB"]


def test_the_best_base_is_found_among_many_alike(add, monkeypatch):
    for seed in range(15):
        assert add(f"m{seed}", files_at(0, seed))["base"] is None
    opened, open_base = [], store.as_base
    monkeypatch.setattr(store, "as_base", lambda *args: opened.append(1) or open_base(*args))
    assert add("x", files_at(1, seed=4))["base"] == "m4"
    assert len(opened) == choice.MAX_CANDIDATES
    master = widened(gaussian(128, 128, seed=7)) * np.float32(1.0001)
    files = {"other.safetensors": safetensors_bytes({"w": ("F32", master)})}
    assert add("y", files)["base"] == "m7"


def test_a_torch_file_is_stored_against_the_one_before(add):
    for step in range(9):
        bits = gaussian(20_000, seed=step % 8)
        entry = add(f"c{step}", {"state.pt": zip_bytes([stepped(bits, step // 8 / 10)])})
    assert entry["base"] == "c0" and entry["stored_bytes"] < entry["source_bytes"] / 5


def test_no_entry_is_too_deep(cli, add, tree):
    depths = [add(f"c{step:02}", files_at(step))["depth"] for step in range(11)]
    assert depths == [*range(9), 8, 8]
    add("near", files_at(0) | {"note": b"a twin"})
    cli("store", "remove", "s", "c00")
    assert max(entry["depth"] for entry in cli.json("store", "list", "s")["entries"]) <= 8
    cli("store", "verify", "s")


def test_a_taken_name(cli, chain, add, tmp_path):
    before = read_folder(tmp_path / "s")
    assert add("b", files_at(1))["outcome"] == "unchanged"
    for files in (files_at(2), files_at(1) | {"config.json": b"[]"}, files_at(1) | {"x": b""}):
        write_folder(tmp_path / "b", files)
        assert "is taken by other content" in cli.error("store", "add", "s", "b")
    assert read_folder(tmp_path / "s") == before
    cli("store", "add", "s", "b", "--name", "b2")
    cli("store", "add", "s", "b", "b", "--name", "b3", status=2)


def test_adding_the_same_content_repairs_an_entry(cli, chain, add, tmp_path, tree):
    flip_bit(tmp_path / "s/b" / CONTAINER, -99)
    assert add("b", files_at(1))["outcome"] == "repaired"
    assert tree()["b"] == "a"
    cli("store", "verify", "s")


@pytest.mark.parametrize("name", ["", ".x", "..", "x/y", "x\\y", "unweight.json", "A", "x\n"])
def test_a_name_that_cannot_be(cli, chain, tmp_path, name):
    write_folder(tmp_path / "m", files_at(9))
    assert "cannot call an entry" in cli.error("store", "add", "s", "m", "--name", name)


def test_what_is_not_a_store(cli, chain, tmp_path):
    write_folder(tmp_path / "m", files_at(9))
    assert "m: is not a store" in cli.error("store", "add", "m", "s/a")
    assert "is a bundle" in cli.error("store", "list", "s/a")
    assert "no such store" in cli.error("store", "remove", "typo", "a")
    assert "would be deleted with it" in cli.error("store", "add", "m/s", "m")
    assert read_folder(tmp_path / "m") == files_at(9) and not os.path.exists("m/s")
    write_folder(tmp_path / "s/notes", {"x": b"mine"})
    assert "is left alone" in cli.error("store", "remove", "s", "notes")
    assert "has no entry ../m" in cli.error("store", "remove", "s", "a", "../m")


def test_a_damaged_entry_is_not_taken_as_a_base(cli, tmp_path, monkeypatch):
    def files(step):
        tensors = {f"t{i}": stepped(gaussian(70, 70, seed=i), step / 10) for i in range(9)}
        return {"model.safetensors": safetensors_bytes(tensors)}

    cli("store", "add", "s", write_folder(tmp_path / "a", files(0)))
    flip_bit(tmp_path / "s/a" / CONTAINER, -999)
    for name, sampled in (("b", 24), ("c", 1)):  # In the second case, the sample misses it.
        monkeypatch.setattr(choice, "_SAMPLED_PARTS", sampled)
        result = cli("store", "add", "s", write_folder(tmp_path / name, files(1)))
        assert "a: is not used as a base" in result.stderr and "no base" in result.stdout
        cli("verify", f"s/{name}", name)
        cli("store", "remove", "s", name)


def lost(cli, folder="s"):
    entries = cli.json("store", "verify", folder, status=1)["entries"]
    return {entry["name"]: entry["error"] for entry in entries if entry["error"]}


def test_verify_names_each_entry_that_is_lost(cli, chain, tmp_path):
    shutil.copytree("s", "copy")
    flip_bit(tmp_path / "copy/c" / CONTAINER, -99)
    found = lost(cli, "copy")
    assert list(found) == ["c", "d"] and all("fails its checksum" in why for why in found.values())
    *lines, last = cli("store", "verify", "copy", status=1).stderr.splitlines()
    assert lines[1].startswith("Cannot restore d: ") and "2 of 4 entries" in last
    shutil.rmtree("copy/a")  # The original store still has it.
    assert all("which is missing" in lost(cli, "copy")[name] for name in "bd")
    assert "Cannot restore d" in cli("store", "list", "copy").stderr


def test_nothing_outside_counts(cli, chain, tmp_path):
    cli("decompress", "s/d", "-o", "plain")
    cli("compress", write_folder(tmp_path / "m", files_at(4)), "--base", "plain", "-o", "s/e")
    cli("store", "verify", "s")
    os.rename("s/d", "outside")
    assert list(lost(cli)) == ["e"]
    os.symlink(tmp_path / "outside", "s/d")
    assert "is a link to something outside" in lost(cli)["d"] and "e" in lost(cli)


@pytest.mark.parametrize("names", ["a", "b", "d", "bc", "ac", "abcd"])
def test_remove_keeps_the_rest(cli, chain, tree, names):
    cli("store", "remove", "s", *names)
    left = [name for name in "abcd" if name not in names]
    assert tree() == dict(zip(left, [None, *left], strict=False))
    assert sorted(os.listdir("s")) == left
    for name in left:
        assert restored(cli, f"s/{name}") == files_at("abcd".index(name))


def test_remove_knows_dependents_that_were_renamed_or_made_by_hand(cli, chain, tmp_path, tree):
    cli("decompress", "s/d", "-o", "plain")
    cli("compress", write_folder(tmp_path / "m", files_at(4)), "--base", "plain", "-o", "s/e")
    for old, new in (("a", "x"), ("d", "a"), ("b", "d")):
        os.rename(f"s/{old}", f"s/{new}")
    assert tree() == {"x": None, "d": "x", "c": "d", "a": "c", "e": "a"}
    report = cli.json("store", "remove", "s", "a", "x")
    assert [entry["name"] for entry in report["rewritten"]] == ["d", "e"]
    cli("store", "verify", "s")


@pytest.mark.parametrize("name", [CONTAINER, "unweight.json"])
@pytest.mark.parametrize("damaged", "bc")
def test_remove_refuses_if_a_dependent_cannot_be_written_again(cli, chain, tmp_path, damaged, name):
    flip_bit(tmp_path / "s" / damaged / name, -99)
    before = read_folder(tmp_path / "s")
    assert "nothing is removed" in cli.error("store", "remove", "s", "b")
    assert read_folder(tmp_path / "s") == before
    cli("store", "remove", "s", *"bcd")
    cli("store", "verify", "s")


def test_remove_sees_that_an_entry_stands_in_for_a_damaged_base(cli, chain, tmp_path):
    write_folder(tmp_path / "m", {"x.safetensors": files_at(0)["model.safetensors"]})
    cli("compress", "m", "-o", "s/spare")
    flip_bit(tmp_path / "s/a" / CONTAINER, -99)
    cli("store", "remove", "s", "spare")
    assert list(lost(cli)) == ["a"]


def test_a_second_writer_is_refused(cli, chain, tmp_path):
    write_folder(tmp_path / "m", files_at(9))
    with store.writing(tmp_path / "s"):
        assert "another process is writing" in cli.error("store", "add", "s", "m")
        assert "another process is writing" in cli.error("store", "remove", "s", "a")
        cli("store", "verify", "s")


def test_long_work_shows_progress(chain, tmp_path):
    stages = []

    def progress(label, total_bytes):
        stages.append(stage := [label, total_bytes])
        return lambda done_bytes: stage.append(stage.pop() - done_bytes)

    source = sources.open_source(locate(write_folder(tmp_path / "m", files_at(4))), tmp_path, None)
    with store.writing(tmp_path / "s") as opened:
        opened.add(source, "m", progress)
        opened.remove(["d"], progress)
    writing = ["Sampling", "Compressing", "Verifying"]
    assert stages == [[label, 0] for label in (*writing, *writing)]
