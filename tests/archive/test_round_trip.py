import os
import shutil

import numpy as np
import pytest
import safetensors

from unweight.bundle import containers
from unweight.bundle.presets import PURPOSES

from samples import (
    ATTENTION,
    DISTRIBUTIONS,
    MLP,
    gaussian,
    model_files,
    model_tensors,
    read_folder,
    safetensors_bytes,
    sharded_files,
    with_every_pattern,
    write_folder,
)


def weights(tensors, **style):
    return {"model.safetensors": safetensors_bytes(tensors, **style)}


NOISE = np.random.default_rng(0).integers(0, 1 << 16, (300, 256), np.uint16)
CASES = {
    "plain": model_files(),
    "sharded": sharded_files(),
    "every pattern": weights({MLP: with_every_pattern()}),
    "noise": weights({MLP: NOISE}),
    "noise in one chunk": weights({MLP: np.r_[gaussian(2048, 256), NOISE]}),
    "zeros": weights({MLP: np.zeros((300, 256), np.uint16)}),
    "odd shapes": weights(
        {str(s): gaussian(*s) for s in [(), (0,), (0, 64), (64, 0), (77, 1), (1, 77), (33, 333)]}
    ),
    "experts and convolutions": weights({"e": gaussian(5, 96, 192), "c": gaussian(64, 16, 3)}),
    "other dtypes at odd offsets": weights(
        {
            "flags": ("BOOL", np.ones(3, bool)),
            "half": ("F16", np.linspace(0, 1, 5000, dtype=np.float16)),
            "steps": ("I64", np.arange(999)),
            "future": ("Q3_NEW", np.arange(7, dtype=np.uint8)),
            MLP: gaussian(64, 64),
        }
    ),
    "odd distributions": weights(
        {name: make(np.random.default_rng(0), (600, 333)) for name, make in DISTRIBUTIONS.items()}
    ),
    "shards beside a whole copy": sharded_files()
    | {"consolidated.safetensors": safetensors_bytes(model_tensors())},
    "parts with the same names": {
        f"{part}/model.safetensors": safetensors_bytes({MLP: gaussian(99, 99, seed=len(part))})
        for part in ("vae", "unet")
    },
    "as Windows saves it": {
        name: b"\xef\xbb\xbf" + data + b"\r\n" if name.endswith(".json") else data
        for name, data in (sharded_files() | {"config.json": b"{}"}).items()
    },
    "no tensors": weights({}),
    "untidy header": weights(model_tensors(), pad=False, indent=2, sort_keys=True),
    "trailing bytes": {"model.safetensors": model_files()["model.safetensors"] + b"tail"},
    "side files": model_files()
    | {
        "empty.txt": b"",
        ".empty": b"",
        ".cache/x/y": b"y",
        "modèle [1]/模型.safetensors": safetensors_bytes({"模型 🙂": gaussian(64, 64)}),
        "._model.safetensors": b"\0\5\x16\7",
        "unweight.json": b"a file of the model's own",
        "pytorch_model.bin": b"PK\3\4",
    },
}


@pytest.mark.parametrize("case", CASES)
def test_every_file_is_restored(cli, tmp_path, purpose, case):
    source = write_folder(tmp_path / "m", CASES[case])
    report = cli.json("compress", source, "--for", purpose)
    cli("verify", f"m.{purpose}", source)
    cli("inspect", f"m.{purpose}")
    cli("inspect", source)
    cli("decompress", f"m.{purpose}")
    assert read_folder(tmp_path / "m.restored") == CASES[case]
    assert report["bundle_bytes"] < report["source_bytes"] + 2500


def test_no_loader_takes_a_container_for_weights(bundle):
    with pytest.raises(safetensors.SafetensorError, match="an Unweight bundle"):
        safetensors.safe_open(bundle / "unweight-00001.safetensors", "numpy")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no executable bit")
def test_an_executable_file_comes_back_so(cli, model, tmp_path, purpose):
    write_folder(model, {"run.sh": b"#!/bin/sh", ".hook": b"#!/bin/sh"})
    for name in ("run.sh", ".hook"):
        (model / name).chmod(0o755)
    cli("compress", model, "--for", purpose, "-o", "first")
    cli("compress", "first", "-o", "second")
    cli("decompress", "second", "-o", "out")
    executable = {path.name for path in (tmp_path / "out").iterdir() if path.stat().st_mode & 0o100}
    assert executable == {"run.sh", ".hook"}


def test_one_file_and_symbolic_links(cli, model, tmp_path):
    cli("compress", model / "model.safetensors")
    cli("verify", "model.distribution", shutil.copy(model / "model.safetensors", "renamed"))
    (tmp_path / "links").mkdir()
    for path in model.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    cli("compress", "links")
    cli("decompress", "links.distribution")
    assert read_folder(tmp_path / "links.restored") == read_folder(model)


def test_bytes_depend_on_neither_path_nor_threads(cli, bundle, model, purpose, tmp_path):
    shutil.copytree(model, "elsewhere", copy_function=shutil.copy)
    for threads in (1, 5):
        cli("compress", "elsewhere", "--for", purpose, "--threads", threads, "-o", threads)
        assert read_folder(tmp_path / str(threads)) == read_folder(bundle)


def test_identical_tensors_are_stored_once(cli, tmp_path, purpose):
    write_folder(tmp_path / "m", weights({MLP: gaussian(512, 512), "twin": gaussian(512, 512)}))
    assert cli.json("compress", "m", "--for", purpose)["reduction_percent"] > 60
    cli("verify", f"m.{purpose}", "m")


def test_large_models_get_several_containers(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_CONTAINER_BYTES", 100_000)
    tensors = {f"t{i}": gaussian(200, 200, seed=i % 3) for i in range(4)}
    write_folder(tmp_path / "m", weights(tensors))
    cli("compress", "m")
    sizes = [path.stat().st_size for path in tmp_path.glob("m.distribution/*.safetensors")]
    assert len(sizes) == 3
    assert max(sizes) <= 100_000
    cli("verify", "m.distribution", "m")


def test_only_mlp_stores_the_rest_raw(cli, model, purpose):
    cli("compress", model, "--for", purpose, "--only", "mlp", "-o", "b")
    encodings = {role: r["encodings"] for role, r in cli.json("inspect", "b")["roles"].items()}
    assert encodings.pop("mlp") == [PURPOSES[purpose][0]]
    assert encodings == {"attention": ["raw"], "embedding": ["raw"], "other": ["raw"]}


def test_only_mlp_warns_when_nothing_matches(cli, tmp_path):
    write_folder(tmp_path / "m", weights({ATTENTION: gaussian(64, 64)}))
    assert "no tensor is named like an MLP" in cli("compress", "m", "--only", "mlp").stderr


def test_a_bundle_survives_publishing(cli, bundle, model):
    assert set(read_folder(bundle)) == {
        "config.json",
        "unweight.json",
        "unweight-00001.safetensors",
    }
    write_folder(bundle, {"README.md": b"a new card", ".gitattributes": b"rewritten"})
    cli("verify", bundle, model)


def test_git_history_is_listed_as_not_stored(cli, model):
    write_folder(model / ".git", {"HEAD": b"ref"})
    assert "Not stored: .git (git history)" in cli("compress", model).stdout
    assert cli.json("verify", "model.distribution")["not_stored"] == {".git": "git history"}


def test_output_inside_the_input_is_left_out_of_it(cli, model, monkeypatch):
    monkeypatch.chdir(model)
    cli("compress", ".")
    first = read_folder(model / "model.distribution")
    cli("compress", ".", "--force")
    assert read_folder(model / "model.distribution") == first
    assert cli.json("verify", "model.distribution", ".")["not_stored"] == {}
