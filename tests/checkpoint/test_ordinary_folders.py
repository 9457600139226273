"""Folders as training runs and caches leave them."""

import io
import os

import numpy as np
import pytest

from samples import gaussian, model_files, read_folder, widened, write_folder


def stored_bytes(folder):
    return sum(map(len, read_folder(folder).values()))


@pytest.mark.parametrize(
    "name", ["logs/debug.log", "wandb/latest-run", "wandb/run/summary.json", "log.txt", "latest"]
)
def test_a_dead_link_to_a_log_is_listed_and_skipped(cli, model, name):
    (model / name).parent.mkdir(parents=True, exist_ok=True)
    (model / name).symlink_to("../gone")
    for command in ("compress model -o b", "verify b model", "store add s model"):
        assert f"Not stored: {name} (a link to a missing file)" in cli(*command.split()).stdout


@pytest.mark.parametrize(
    ("name", "target"), [("logs/ema.pt", "gone"), ("best", "gone.ckpt"), ("vae", "gone")]
)
def test_a_dead_link_to_weights_is_refused(cli, model, name, target):
    write_folder(model, {"logs/a": b""} | ({"model_index.json": b"{}"} if name == "vae" else {}))
    (model / name).symlink_to(target)
    assert f"{name}: is a link to a missing file" in cli.error("compress", model)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_and_a_link_to_it_are_stored_once(cli, model, tmp_path, link):
    write_folder(model, {"data.csv": os.urandom(100_000)})
    cli("store", "add", "alone", model)
    link(model / "model.safetensors", model / "blob")
    link(model / "model.safetensors", model / "last.safetensors")
    link(model / "data.csv", model / "latest.csv")
    link(model / "config.json", model / "config.old")
    cli("store", "add", "s", model)
    cli("store", "add", "s", model, "--name", "twin")
    cli("store", "remove", "s", "model")
    assert stored_bytes(tmp_path / "s") < stored_bytes(tmp_path / "alone") + 2000
    forecast = cli.json("inspect", model)["expected"]["archive"]["whole"]["bundle_bytes"]
    assert forecast == pytest.approx(stored_bytes(tmp_path / "s"), rel=0.01)
    assert (tmp_path / "s/twin/config.json").read_bytes() == model_files()["config.json"]
    cli("decompress", "s/twin", "-o", "r")
    assert read_folder(tmp_path / "r") == read_folder(model)


@pytest.mark.parametrize("rows", [4, 600])
@pytest.mark.parametrize(("name", "save"), [("w.npy", np.save), ("w.npz", np.savez)])
def test_numpy_files_are_taken(cli, tmp_path, name, save, rows):
    save(buffer := io.BytesIO(), widened(gaussian(rows, 512)))
    folder = write_folder(tmp_path / "m", {name: buffer.getvalue()})
    for source in (folder, folder / name):
        assert cli.json("compress", source, "-o", "b", "--force")["reduction_percent"] > 40
        cli("verify", "b", source)


def test_a_small_array_beside_a_model_stays_where_a_processor_looks(cli, model, tmp_path):
    cli("compress", write_folder(model, {"voices/a.npy": b"\x93NUMPY"}), "-o", "b")
    assert (tmp_path / "b/voices/a.npy").exists()
