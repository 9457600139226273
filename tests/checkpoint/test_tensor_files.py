"""Weights that are not in safetensors files, and bases of another float type."""

import io
import itertools
import pickle
import shutil

import numpy as np
import pytest
import torch

import unweight
from unweight.codec import reference

from samples import (
    MLP,
    fine_tuned,
    gaussian,
    model_files,
    read_folder,
    safetensors_bytes,
    widened,
    write_folder,
    zip_bytes,
)

WEIGHTS = [gaussian(400, 576, seed=seed) for seed in range(3)] + [gaussian(576)]
RNG = np.random.default_rng(0)


def saved(arrays, **options):
    tensors = {
        str(i): torch.from_numpy(a.copy()).view(torch.bfloat16) for i, a in enumerate(arrays)
    }
    torch.save(tensors, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def with_metadata(arrays, start):
    """Each array after a name of its own length, as in ONNX."""
    return start + b"".join(b"layer" + b"." * i + array.tobytes() for i, array in enumerate(arrays))


FILES = {
    "pytorch_model.bin": saved(WEIGHTS),
    "legacy.pth": saved(WEIGHTS, _use_new_zipfile_serialization=False),
    "model.gguf": with_metadata(WEIGHTS, b"GGUF"),
    "__0_0.distcp": b"".join(zip_bytes([array], "x" * i) for i, array in enumerate(WEIGHTS)),
    "weights": with_metadata(WEIGHTS, b"?"),
}


def share(cli, tmp_path, files, *options):
    """Of all the files, which must come back."""
    shutil.rmtree("m", ignore_errors=True)
    report = cli.json("compress", write_folder(tmp_path / "m", files), "-o", "b", *options)
    cli("verify", "b", "m")
    cli("decompress", "b", "-o", "restored")
    assert read_folder(tmp_path / "restored") == files
    stored_bytes = sum(map(len, read_folder(tmp_path / "b").values()))
    assert report["whole"]["bundle_bytes"] == stored_bytes
    assert report["whole"]["source_bytes"] == sum(map(len, files.values()))
    return stored_bytes / report["whole"]["source_bytes"]


@pytest.mark.parametrize(("kind", "most"), [("archive", 0.67), ("distribution", 0.675)])
@pytest.mark.parametrize("name", FILES)
def test_bf16_shrinks_in_any_file(cli, tmp_path, monkeypatch, name, kind, most):
    for opener in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, opener)
    assert share(cli, tmp_path, {name: FILES[name]}, "--for", kind) <= most
    forecast = cli.json("inspect", "m")["expected"][kind]["reduction_percent"]
    assert forecast == pytest.approx(cli.json("inspect", "b")["reduction_percent"], abs=0.1)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "weights"])
def test_a_lone_file_is_stored_and_converted(cli, tmp_path, name):
    write_folder(tmp_path, {name: FILES[name], "renamed": FILES[name]})
    cli("compress", name, "-o", "first")
    cli("verify", "first", "renamed")
    cli("compress", name, "--for", "archive", "-o", "direct")
    cli("compress", "first", "--for", "archive", "-o", "converted")
    assert read_folder(tmp_path / "converted") == read_folder(tmp_path / "direct")


def test_a_lone_file_that_is_no_weights_is_refused(cli, tmp_path):
    cut = model_files()["model.safetensors"][:-9]
    write_folder(tmp_path, {"notes": b"some text " * 9000, "model.part": cut})
    assert "notes: is not a safetensors file" in cli.error("compress", "notes")
    assert "model.part: is cut short" in cli.error("compress", "model.part")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("pytorch_model.bin", "only a pickle"), ("model.gguf", "only GGUF"), ("weights", "no other")],
)
def test_running_it_says_why_it_cannot(cli, tmp_path, name, cause):
    cli("compress", write_folder(tmp_path / "m", {name: FILES[name]}), "-o", "b")
    with pytest.raises(unweight.UnweightError, match=f"b: holds no .safetensors file.* {cause}"):
        dict(unweight.iter_tensors("b"))


def test_files_that_loaders_read_stay_loose(cli, model, tmp_path):
    loose = {"tokenizer.model": FILES["weights"], "log.csv": b"1,0.25\n" * 20_000}
    write_folder(model, loose | {"state.npy": FILES["weights"], "noise": RNG.bytes(99_999)})
    cli("compress", model, "-o", "b")
    assert set(read_folder(tmp_path / "b")) & {*loose, "state.npy", "noise"} == {*loose, "noise"}


def test_floats_that_a_models_own_code_may_open_stay_loose(cli, model, tmp_path):
    write_folder(model, {"processing.py": b"", "filters.npy": FILES["weights"]})
    cli("store", "add", "store", model)
    cli("store", "add", "store", model, "--name", "twin")
    cli("store", "remove", "store", "model")
    cli("verify", "store/twin", model)
    assert (tmp_path / "store/twin/filters.npy").read_bytes() == FILES["weights"]


@pytest.mark.parametrize("cut", [slice(-30), slice(9000), slice(4)])
def test_a_broken_archive_is_stored_as_it_is(cli, tmp_path, cut):
    share(cli, tmp_path, {"model.pt": zip_bytes(WEIGHTS[:1])[cut]}, "--for", "archive")


TUNED = [fine_tuned(bits) for bits in WEIGHTS]
LATER = {
    "torch": ("optimizer.pt", saved(WEIGHTS), "optimizer.pt", saved(TUNED)),
    "renamed": ("1.pt", zip_bytes(WEIGHTS, "1"), "step-20.pt", zip_bytes(TUNED, "step-20")),
    "longer": ("a.gguf", FILES["model.gguf"], "a.gguf", with_metadata(TUNED, b"GGUF more")),
    "shorter": ("a.gguf", FILES["model.gguf"], "a.gguf", with_metadata(TUNED, b"G")),
    "narrowed": ("a.pt", zip_bytes(map(widened, WEIGHTS)), "a.pt", zip_bytes(TUNED)),
}


@pytest.mark.parametrize("case", LATER)
def test_a_delta_against_the_file_before(cli, tmp_path, case):
    old_name, old, name, new = LATER[case]
    cli("compress", write_folder(tmp_path / "old", {old_name: old}), "-o", "kept")
    assert share(cli, tmp_path, {name: new}, "--base", "old") < 0.47
    shutil.rmtree("old")
    assert cli.json("verify", "b")["bases"][0]["path"] == str(tmp_path / "kept")
    write_folder(tmp_path / "moved", {"a.pt": RNG.bytes(len(old)), "x/other name.pt": old})
    cli("verify", "b", "--base", "moved")


MASTER = RNG.normal(0, 0.02, (500, 700)).astype(np.float32)


def as_type(dtype, values):
    data = values.tobytes() if dtype == "F32" else reference.cast(values.tobytes(), "F32", dtype)
    return dtype, np.frombuffer(data, "u4" if dtype == "F32" else "u2").reshape(values.shape)


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(("BF16", "F16", "F32"), 2)))
def test_a_base_of_another_float_type(cli, tmp_path, old, new):
    def files(dtype):
        tensors = {MLP: as_type(dtype, MASTER), "norm": as_type(dtype, MASTER[0])}
        return {"model.safetensors": safetensors_bytes(tensors)}

    cli("compress", write_folder(tmp_path / "old", files(old)), "-o", "base")
    most = {"F32": 0.01, "F16": 0.42 if new == "F32" else 0.05, "BF16": 0.52}[old]
    assert share(cli, tmp_path, files(new), "--base", "base") < most
    cli("verify", "b", "--base", "old")


def test_the_true_size_is_shown_and_the_gates_say_what_they_leave_out(cli, model):
    write_folder(model, {"optimizer.pt": RNG.bytes(3_000_000)})
    assert "Wrote b: 4.2 MB -> 3.8 MB" in cli("compress", model, "-o", "b").stdout
    for command in (["inspect", model], ["inspect", "b"], ["verify", "b"]):
        assert "All files: 4.2 MB -> 3.8 MB" in cli(*command).stdout
    note = "counts only safetensors files, and leaves out 3.0 MB"
    assert note in cli("verify", "b", "--max-size", "1MB", "--min-reduction", 30).stdout
    assert note in cli.error("verify", "b", "--max-size", "0.5MB")
    assert note in cli.error("verify", "b", "--min-reduction", 50)


def test_with_no_safetensors_the_gates_count_everything(cli, tmp_path):
    write_folder(tmp_path / "m", {"a.pt": FILES["legacy.pth"], "vocab.txt": RNG.bytes(1_000_000)})
    cli("compress", "m", "-o", "b")
    size = sum(map(len, read_folder(tmp_path / "b").values()))
    assert "leaves out" not in cli("verify", "b", "--max-size", size).stdout
    assert "is over" in cli.error("verify", "b", "--max-size", size - 1)
    assert "is short of 25%" in cli.error("verify", "b", "--min-reduction", 25)
