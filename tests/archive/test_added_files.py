"""What is saved into a bundle's folder afterwards, and what other loaders make of a bundle."""

import pytest

from samples import model_files, read_folder, write_folder

WEIGHTS = model_files(seed=1)["model.safetensors"]


@pytest.mark.parametrize(
    "name", ["model.safetensors", "adapter_config.json", "ema.pt", "step-5/model.safetensors"]
)
def test_no_command_passes_over_added_weights(cli, model, tmp_path, name):
    cli("store", "add", "s", model)
    write_folder(tmp_path / "s/model", {name: WEIGHTS})
    before = read_folder(tmp_path)
    for command in (
        "verify s/model",
        "verify s/model model",
        "decompress s/model",
        "compress s/model",
        "compress model --base s/model",
        "store add other s/model",
        "store verify s",
        "store remove s model",
    ):
        report = cli.json(*command.split(), status=1)
        assert report["code"] == "added_weights" and f"{name} was saved into it" in str(report)
    cli.error("compress", model, "-o", "s/model", "--force")
    assert read_folder(tmp_path) == before
    assert cli.json("inspect", "s/model")["added"] == [name]
    assert f"Not part of the bundle: {name}" in cli("decompress", "s/model", "--salvage").stdout


def test_other_added_files_are_listed(cli, model, tmp_path, monkeypatch):
    cli("compress", model, "-o", "b")
    monkeypatch.chdir(write_folder(tmp_path / "b", {"README.md": b"", ".git/a.bin": b"x"}))
    cli("decompress", ".")
    cli("compress", ".", "--for", "archive")
    assert cli.json("verify", ".")["added"] == ["README.md", "b.archive", "b.restored"]


def test_weights_that_were_uploaded_beside_a_bundle(cli, model, mock_hub, tmp_path):
    cli("compress", model, "-o", "b")
    files = read_folder(tmp_path / "b")
    files |= {f"inference/{name}": data for name, data in files.items()} | {"model.gguf": b"x"}
    mock_hub.repos |= {"org/exports": files, "org/tuned": files | {"model.safetensors": WEIGHTS}}
    assert "model.gguf" in cli.json("verify", "org/exports")["added"]
    for command in ("verify", "decompress", "compress"):
        assert "org/tuned: is a bundle, and model.safetensors" in cli.error(command, "org/tuned")


def test_no_loader_takes_a_container_for_weights(cli, model, tmp_path):
    import huggingface_hub
    import safetensors
    import torch

    cli("compress", model, "-o", "b")
    with pytest.raises(safetensors.SafetensorError, match="an Unweight bundle"):
        safetensors.safe_open(tmp_path / "b/unweight-00001.safetensors", "np")
    with pytest.raises((safetensors.SafetensorError, ValueError)):
        huggingface_hub.load_torch_model(torch.nn.Linear(2, 2), "b")
