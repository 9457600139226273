"""Which files of a folder are the model."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import unweight

from samples import read_folder
from tensors import assert_same_bits, normal

OLD, NEW = normal(8, 64), -normal(8, 64)


def folders_with(cli, shards, pick):
    """Every shard has a w, and the index picks that of one."""
    Path("model").mkdir()
    for name, w in shards.items():
        save_file({"w": w, name: OLD[0].clone()}, f"model/{name}.safetensors")
    weight_map = {name: f"{name}.safetensors" for name in shards} | {"w": f"{pick}.safetensors"}
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    cli("compress", "model", "-o", "bundle")
    return "model", "bundle"


@pytest.mark.parametrize(
    ("shards", "pick"), [({"a": OLD, "b": 2 * OLD, "c": NEW}, "c"), ({"a": NEW, "b": NEW}, "a")]
)
def test_an_index_picks_among_shards(cli, shards, pick):
    for folder in folders_with(cli, shards, pick):
        assert_same_bits(dict(unweight.iter_tensors(folder))["w"], NEW)


def test_a_pick_that_transformers_would_not_follow_is_refused(cli):
    for folder in folders_with(cli, {"a": NEW, "b": OLD}, "a"):
        with pytest.raises(unweight.UnweightError, match=r"b\.safetensors: has another w"):
            unweight.iter_tensors(folder)


@pytest.fixture
def small(cli):
    save_file({"w": OLD}, "model.safetensors")
    cli("compress", "model.safetensors", "-o", "bundle")
    return Path("bundle")


ADDED = ["model.safetensors", "adapter_model.safetensors", "adapter_config.json", "tuned.pt"]


@pytest.mark.parametrize("name", ADDED)
def test_weights_saved_into_a_bundle_are_not_passed_over(small, name, mock_hub):
    (small / name).write_bytes(b"{}")
    mock_hub.repos["org/bundle"] = read_folder(small)
    for given in (small, "org/bundle"):
        with pytest.raises(unweight.UnweightError, match=f"{name} was saved into it"):
            unweight.iter_tensors(given)


def test_notes_and_other_folders_in_a_bundle_do_no_harm(small):
    (small / "notes.txt").write_text("It is good.")
    (small / "lora").mkdir()
    torch.save({"w": NEW}, small / "lora" / "adapter_model.bin")
    assert_same_bits(dict(unweight.iter_tensors(small))["w"], OLD)
