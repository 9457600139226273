"""What a delta records of where its base is, and what its base's folder notes of the delta."""

import json
import os
import shutil

import pytest

from unweight import system

from samples import gaussian, read_folder, safetensors_bytes, stepped, write_folder


@pytest.fixture
def write(tmp_path):
    def write(name, step=0, seed=0):
        bits = stepped(gaussian(90, 90, seed=seed), step / 10)
        return write_folder(tmp_path / name, {"model.safetensors": safetensors_bytes({"w": bits})})

    return write


@pytest.mark.parametrize(
    ("base", "delta", "recorded"),
    [
        ("homes/alice/m/base", "data/delta", "~/m/base"),
        ("homes/alice/m/base", "homes/alice/d/delta", "../../m/base"),
        ("homes/bob/m/base", "homes/alice/delta", "~/m/base"),
        ("homes/model", "data/delta", "../../homes/model"),
        ("data/base", "homes/alice/delta", "../../../data/base"),
    ],
)
def test_no_home_folder_is_named(cli, write, tmp_path, monkeypatch, base, delta, recorded):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "homes/alice"))
    monkeypatch.setattr(system, "folders_of_homes", lambda: (tmp_path / "homes",))
    write("homes/ann/m/base", seed=2)  # Another's, of the same name.
    cli("compress", write("tuned", 1), "--base", write(base), "-o", delta)
    assert (
        json.loads((tmp_path / delta / "unweight.json").read_text())["base"]["relative"] == recorded
    )
    for data in read_folder(tmp_path).values():
        assert not any(word in data for word in (b"alice", b"bob", tmp_path.name.encode()))
    assert cli.json("verify", delta)["bases"][0]["path"] == str(tmp_path / base)
    cli("compress", write("other", seed=1))
    assert "is a base of" in cli.error("decompress", "other.distribution", "-o", base, "--force")


@pytest.mark.parametrize("base", ["far/plain", "far/plain/model.safetensors", "far", "kept/bundle"])
def test_force_spares_the_base_of_a_delta_elsewhere(cli, write, tmp_path, base):
    cli("compress", write("far/plain"), "-o", "kept/bundle")
    cli("compress", "far/plain", "-o", "same")
    cli("compress", write("other", seed=1), "-o", "stranger")
    cli("compress", write("tuned", 1), "--base", base, "-o", "deep/er/delta")
    os.rename("deep/er/delta", "deep/er/renamed")
    target = "kept/bundle" if base == "kept/bundle" else "far/plain"
    before = read_folder(tmp_path)
    for command in ("compress", "decompress"):
        assert "choose another output" in cli.error(command, "stranger", "-o", target, "--force")
    assert read_folder(tmp_path) == before
    cli("compress" if base == "kept/bundle" else "decompress", "same", "-o", target, "--force")
    assert "is a base of" in cli.error("decompress", "stranger", "-o", target, "--force")
    shutil.rmtree("deep/er/renamed")
    cli("decompress", "stranger", "-o", target, "--force")


def test_a_store_keeps_what_a_delta_elsewhere_needs(cli, write):
    cli("store", "add", "s", write("a"), write("b", 1))
    cli("compress", write("c", 1), "--base", "s/b", "-o", "far/delta")
    assert "lies outside the store" in cli.error("store", "remove", "s", "b")
    cli("store", "remove", shutil.copytree("s", "backup"), "b")
    cli("store", "remove", "s", "a")
    cli("verify", "far/delta", "c")
    cli("store", "add", "s", "far/delta")
    shutil.rmtree("far")
    cli("store", "remove", "s", "b")
    cli("verify", "s/delta", "c")


def test_the_note_is_no_part_of_a_model(cli, write, tmp_path):
    cli("compress", write("run/first"), "-o", "before")
    cli("compress", write("tuned", 1), "--base", "run/first", "-o", "delta")
    assert (tmp_path / "run/.unweight-deltas").exists()
    assert [file["path"] for file in cli.json("compress", "run")["files"]] == [
        "first/model.safetensors"
    ]
