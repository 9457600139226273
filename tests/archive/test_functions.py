"""`unweight.compress`, `verify` and `decompress`."""

import shutil

import pytest

import unweight

from samples import flip_bit, model_files, read_folder, write_folder


def test_each_returns_what_its_command_prints(cli, model, tmp_path):
    printed = [
        cli.json("compress", model),
        cli.json("verify", "model.distribution", model, "--max-size", "1GB"),
        cli.json("decompress", "model.distribution"),
    ]
    shutil.rmtree("model.distribution")
    shutil.rmtree("model.restored")
    returned = [
        unweight.compress(model),
        unweight.verify("model.distribution", model, max_size="1GB"),
        unweight.decompress("model.distribution"),
    ]
    assert returned == printed
    assert read_folder(tmp_path / "model.restored") == read_folder(model)


def test_a_base_implies_an_archive_unless_a_purpose_is_named(model, tmp_path):
    twin = write_folder(tmp_path / "twin", model_files())
    report = unweight.compress(twin, tmp_path / "delta", base=model)
    assert report["for"] == "archive" and report["base"]
    with pytest.raises(unweight.UnweightError, match="makes an archive"):
        unweight.compress(twin, tmp_path / "other", purpose="distribution", base=model)
    whole = unweight.compress(
        tmp_path / "delta", tmp_path / "whole", purpose="distribution", base=model
    )
    assert (whole["for"], whole["base"]) == ("distribution", None)


def test_only_force_replaces(model, tmp_path):
    unweight.compress(model, tmp_path / "bundle")
    with pytest.raises(unweight.UnweightError, match="already exists"):
        unweight.compress(model, tmp_path / "bundle", purpose="inference")
    report = unweight.compress(model, tmp_path / "bundle", purpose="inference", force=True)
    assert report["for"] == "inference"


@pytest.mark.parametrize(
    ("gate", "code"),
    [
        ({"min_reduction": 99}, "gate_failed"),
        ({"max_size": 1000}, "gate_failed"),
        ({"min_reduction": float("nan")}, "bad_input"),
        ({"max_size": "large"}, "bad_input"),
    ],
)
def test_a_gate_raises(model, tmp_path, gate, code):
    unweight.compress(model, tmp_path / "bundle")
    with pytest.raises(unweight.UnweightError) as raised:
        unweight.verify(tmp_path / "bundle", **gate)
    assert raised.value.code == code


def test_damage_and_bad_arguments_raise_our_error(model, tmp_path):
    with pytest.raises(unweight.UnweightError, match="must be one of"):
        unweight.compress(model, tmp_path / "bundle", purpose="small")
    unweight.compress(model, tmp_path / "bundle")
    flip_bit(tmp_path / "bundle" / "unweight-00001.safetensors", 5000)
    with pytest.raises(unweight.UnweightError) as raised:
        unweight.decompress(tmp_path / "bundle", tmp_path / "restored")
    assert raised.value.code == "damaged" and not (tmp_path / "restored").exists()
