"""What a failure tells a person, and a program."""

import errno
import json
import os
from pathlib import Path

import pytest

from unweight import UnweightError, system
from unweight.files.local import OutputFile
from unweight.files.names import as_local

from samples import flip_bit, model_files, write_folder


@pytest.mark.parametrize(
    "command",
    [
        "compress model -o URL",
        "compress model --config URL",
        "compress model --base URL",
        "compress URL",
        "decompress b -o URL",
        "verify URL",
        "verify b URL",
        "store add URL model",
        "store remove URL model",
        "tune b -o URL",
        "compile -o URL",
    ],
)
def test_a_url_is_never_taken_for_a_local_path(cli, model, tmp_path, command):
    cli("compress", model, "-o", "b")
    line = cli.error(*command.replace("URL", "nosuch://me:secret@bucket/x?sig=secret").split())
    assert "nosuch" in line and "secret" not in line
    assert sorted(os.listdir(tmp_path)) == ["b", "model"]


def test_a_url_is_known_after_path_has_merged_its_slashes():
    with pytest.raises(UnweightError, match="s3://bucket/x: is a URL"):
        as_local(Path("s3://bucket/x"))
    for path in ("C:/models", "C://models", "llama3:8b", "runs/12:30/last"):
        assert as_local(path) == Path(path)


@pytest.mark.parametrize(
    "args", ["compress", "compress a --for nothing", "verify a --logits", "store add", "typo"]
)
def test_wrong_usage_prints_its_object_too(cli, args):
    result = cli(*args.split(), "--json", status=2)
    report = json.loads(result.stdout)
    assert (report["ok"], report["code"]) == (False, "usage")
    assert report["error"] in result.stderr
    assert cli(*args.split(), status=2).stdout == ""


@pytest.mark.parametrize("args", [["inspect", "a", "{}"], ["{}"], ["inspect", "--{}"]])
def test_names_stay_text_in_usage_errors(cli, args):
    stderr = cli(*(arg.format("x\x1b]0;title\x07\ny") for arg in args), status=2).stderr
    assert stderr.replace("\n", "").isprintable() and "\ny" not in stderr


def test_with_no_arguments_the_help_keeps_its_lines(cli):
    assert "\nCommands:\n" in cli(status=2).stderr
    assert "\nCommands:\n" in cli("store", status=2).stderr


def test_each_kind_of_failure_has_its_code(cli, model, tmp_path):
    def code(*args):
        return cli.json(*args, status=1)["code"]

    write_folder(tmp_path / "other", model_files(seed=1))
    cli("store", "add", "s", model)
    assert code("compress", "nothing") == code("store", "list", "nosuch://s") == "bad_input"
    assert code("verify", "s/model", "--min-reduction", 99) == "gate_failed"
    assert code("verify", "s/model", "--max-size", "1kB") == "gate_failed"
    with system.locked(tmp_path / "s/.unweight-lock"):
        assert code("store", "add", "s", "other") == "busy"

    cli("compress", "s/model", "--base", model, "-o", "far/delta")
    model.rename("moved")
    assert code("verify", "far/delta") == code("decompress", "far/delta") == "missing_base"
    assert code("store", "add", "new", "far/delta") == "missing_base"

    flip_bit(tmp_path / "s/model/unweight-00001.safetensors", 5000)
    assert code("verify", "s/model") == code("store", "verify", "s") == "damaged"
    assert code("decompress", "s/model", "--salvage") == "damaged"


@pytest.mark.parametrize("command", ["compress model", "decompress b", "store add s model"])
def test_a_full_disk_is_called_one(cli, model, monkeypatch, command):
    def fail(self, data):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    cli("compress", model, "-o", "b")
    monkeypatch.setattr(OutputFile, "write", fail)
    report = cli.json(*command.split(), status=1)
    assert report["code"] == "disk_full" and "the disk is full" in report["error"]
