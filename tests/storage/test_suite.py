"""What every `Storage` does, and every command on it: run on a folder and on a bucket."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import unweight
from unweight.errors import InputChanged
from unweight.sync.steps import folder_at

from samples import gaussian, model_files, read_folder, safetensors_bytes, write_folder

DATA = np.random.default_rng(0).integers(256, size=300_000, dtype=np.uint8)


class Place:
    """Where a test keeps its bundles, with ways to change them behind the product's back."""

    def __init__(self, root, bucket=None):
        self.root, self.bucket = root, bucket

    def __truediv__(self, name):
        return f"{self.root}/{name}"

    def put(self, name, data):
        if self.bucket:
            return self.bucket.put(name, data)
        write_folder(Path(self.root), {name: data})

    def delete(self, name):
        return self.bucket.delete(name) if self.bucket else Path(self / name).unlink()

    def files(self, name):
        return self.bucket.objects(name) if self.bucket else read_folder(Path(self / name))


@pytest.fixture(params=["folder", "bucket"])
def place(request, tmp_path, small_requests):
    if request.param == "folder":
        return Place(tmp_path / "place")
    bucket = request.getfixturevalue("bucket")
    return Place(bucket.url, bucket)


def test_files_are_written_listed_and_removed(place):
    folder = folder_at(place / "a b/ü")
    assert not folder.exists() and folder.names() == [] and folder.open("file") is None
    for name in ("file", "inner/file"):
        with closing(folder.create(name)) as file:
            file.write(DATA)
            file.may_truncate(True)
            file.write(DATA[:500])
            file.truncate(DATA.size + 7)
            file.may_truncate(False)
            file.write(DATA[:9])
    expected = np.concatenate([DATA, DATA[:7], DATA[:9]]).tobytes()
    assert place.files("a b/ü") == {"file": expected, "inner/file": expected}
    assert folder.exists() and folder.names() == ["file", "inner"] and folder.name == "ü"
    assert folder.folder("inner").folder("..") == folder
    folder.remove("file")
    assert folder.names() == ["inner"]


def test_a_file_is_never_created_over_another(place):
    place.put("f/file", b"first")
    with (
        pytest.raises((FileExistsError, unweight.UnweightError), match=r"exists|another process"),
        closing(folder_at(place / "f").create("file")) as file,
    ):
        file.write(DATA)
    assert place.files("f") == {"file": b"first"}


def test_any_range_is_read_from_any_thread_whatever_was_announced(place):
    place.put("f/file", DATA.tobytes())
    folder = folder_at(place / "f")
    file = folder.open("file")
    folder.expect([(file, 150_000, 120_000), (file, 1000, 50_000), (file, 40_000, 20_000)])
    ranges = [(0, 0), (0, DATA.size), (999, 2), (59_000, 100_000), (DATA.size - 1, 1)] * 2
    with ThreadPoolExecutor(4) as pool:
        for (start, size), read in zip(
            ranges, pool.map(lambda r: file.read(*r), ranges), strict=True
        ):
            assert np.array_equal(read, DATA[start : start + size])
    assert np.array_equal(file.map(5, 70_000), DATA[5:70_005])


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_a_change_is_seen(place, change):
    place.put("f/file", b"first")
    file = folder_at(place / "f").open("file")
    file.check_unchanged()
    place.put("f/file", b"second") if change == "replaced" else place.delete("f/file")
    with pytest.raises(InputChanged):
        file.check_unchanged()


def test_a_round_trip_writes_the_same_bytes_anywhere(cli, place, model, purpose):
    report = cli.json("compress", model, "--for", purpose, "-o", place / "b")
    cli("compress", model, "--for", purpose, "-o", "local")
    assert report["bundle"] == place / "b"
    assert place.files("b") == read_folder(Path("local"))
    cli("verify", place / "b", model)
    assert cli.json("inspect", place / "b")["roles"] == cli.json("inspect", "local")["roles"]
    cli("decompress", place / "b")
    assert read_folder(Path("b.restored")) == read_folder(model)
    cli("compress", place / "b", "--for", "archive")
    cli("verify", "b.archive", model)


def test_twins_are_stored_once_over_several_containers(place, tmp_path, monkeypatch):
    monkeypatch.setattr("unweight.bundle.containers.MAX_CONTAINER_BYTES", 1 << 20)
    first = gaussian(2100, 256)
    almost = np.concatenate([first[:2048], gaussian(52, 256, seed=1)])  # Its first chunk is alike.
    weights = safetensors_bytes({"a": first, "b": first, "c": almost, "d": first})
    model = write_folder(tmp_path / "twins", {"model.safetensors": weights})
    assert unweight.compress(model, place / "b")["bundle_bytes"] < 0.35 * len(weights)
    unweight.verify(place / "b", model)


def test_only_force_replaces_and_only_a_bundles_own_files(cli, place, model, tmp_path):
    cli("compress", model, "-o", place / "b")
    before, other = place.files("b"), model_files(seed=1)
    other["params.json"] = other.pop("config.json")
    other = write_folder(tmp_path / "other", other)
    assert "already exists" in cli.error("compress", other, "-o", place / "b")
    place.put("b/notes/mine.txt", b"mine")
    assert "holds notes/mine.txt" in cli.error("compress", other, "-o", place / "b", "--force")
    place.delete("b/notes/mine.txt")
    assert "is or holds the input" in cli.error(
        "compress", place / "b", "-o", place / "b", "--force"
    )
    assert place.files("b") == before
    cli("compress", other, "-o", place / "b", "--force")
    cli("verify", place / "b", other)
    assert len(place.files("b")) == 3 and "params.json" in place.files("b")


def test_an_output_that_is_a_file_is_refused(cli, place, model):
    place.put("b", b"mine")
    assert "is not a folder" in cli.error("compress", model, "-o", place / "b", "--force")


def test_a_delta_finds_its_base_which_force_spares(cli, place, model, tuned, tmp_path):
    cli("compress", model, "-o", place / "base")
    report = cli.json("compress", tuned, "--base", place / "base", "-o", place / "delta")
    assert report["base"]["relative"] == "../base" and report["reduction_percent"] > 50
    other = write_folder(tmp_path / "other", model_files(seed=1))
    assert "is a base of" in cli.error("compress", other, "-o", place / "base", "--force")
    cli("compress", model, "--for", "archive", "-o", place / "base", "--force")
    cli("decompress", place / "delta")
    assert read_folder(Path("delta.restored")) == read_folder(tuned)


def test_a_base_can_be_plain_and_elsewhere(cli, place, model, tuned):
    for name, data in read_folder(model).items():
        place.put(f"plain/{name}", data)
    assert cli.json("compress", tuned, "--base", place / "plain", "-o", "delta")["base"]
    cli("verify", "delta", tuned)
    place.put("plain/model.safetensors", model_files(seed=1)["model.safetensors"])
    assert cli.json("verify", "delta", status=1)["code"] == "missing_base"
    cli("verify", "delta", "--base", model)


def test_damage_is_named_and_the_rest_is_salvaged(cli, place, model):
    cli("compress", model, "-o", place / "b")
    stored = bytearray(place.files("b")["unweight-00001.safetensors"])
    stored[-50_000] ^= 1
    place.put("b/unweight-00001.safetensors", bytes(stored))
    assert cli.json("verify", place / "b", status=1)["code"] == "damaged"
    report = cli.json("decompress", place / "b", "--salvage", status=1)
    assert list(report["not_restored"]) == ["model.safetensors"]


def test_weights_that_were_saved_beside_a_bundle_are_not_passed_over(cli, place, model):
    cli("compress", model, "-o", place / "b")
    place.put("b/model.safetensors", model_files(seed=1)["model.safetensors"])
    assert "model.safetensors" in cli.error("verify", place / "b")
    with pytest.raises(unweight.UnweightError, match=re.escape(f"{place / 'b'}: is a bundle, and")):
        unweight.iter_tensors(place / "b")


def test_steps_reach_a_receiver(place):
    sender, receiver = unweight.WeightSender(place / "steps"), unweight.WeightReceiver()
    weights = {"a": torch.randn(300, 256).bfloat16(), "b": torch.randn(50)}
    assert receiver.receive(sender.send(weights)).keys() == weights.keys()
    for _ in range(2):
        weights["a"][::7] *= 1.01
        path = sender.send(weights)
    assert str(path) == place / "steps/step-000003"
    assert sum(map(len, place.files("steps/step-000003").values())) < 30_000
    changed = receiver.receive(path)
    assert changed.keys() == {"a"}
    assert torch.equal(changed["a"].view(torch.int16), weights["a"].view(torch.int16))
    assert torch.equal(dict(unweight.iter_tensors(path))["b"], weights["b"])
    assert str(unweight.WeightSender(place / "steps").send(weights)).endswith("step-000004")
