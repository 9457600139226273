import os
import struct
import time

import pytest

from unweight.archive import compress
from unweight.checkpoint import hub
from unweight.checkpoint.folder import open_model
from unweight.errors import UnweightError

from samples import flip_bit, gaussian, safetensors_bytes, sharded_files, write_folder

GOOD = safetensors_bytes({"a": gaussian(64, 64), "b": gaussian(64, 64)})


def framed(header):
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"abc", "not a safetensors file"),
        (GOOD[:50], "cut short inside its header"),
        (GOOD[:-1000], "cut short by 1,000 of"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>403</html>", "HTML"),
        (b"GGUF\3\0\0\0" + bytes(20), "GGUF"),
        (b"PK\3\4" + bytes(range(40)), "pickle"),
        (struct.pack("<Q", 1 << 62) + GOOD[8:], "claims a header of over"),
        (framed(b"[1]"), "not a JSON object"),
        (framed(b"[" * 100_000), "nested more than"),
        (framed(b'{"a": {"dtype": "U8", "shape": [-1], "data_offsets": [0, 1]}}'), "malformed"),
        (GOOD.replace(b"[64, 64]", b"[64, 65]", 1), "wrong for BF16 of shape [64, 65]"),
        (GOOD.replace(b"8192, 16384", b"8190, 16382"), "tensor b overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_weights_file(cli, tmp_path, data, cause):
    write_folder(tmp_path / "m", {"model.safetensors": data})
    for command in ("compress", "inspect"):
        line = cli.error(command, "m")
        assert line.startswith("Error: m/model.safetensors: ")
        assert cause in line
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "m: holds no .safetensors file"),
        ({"config.json": b"{}", "noise": os.urandom(99_999)}, "no weights in any other format"),
        ({"pytorch_model.bin": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        (
            {
                "a.bin": b"PK",
                "pytorch_model.bin.index.json": b'{"weight_map": {"x": "a.bin", "y": "b.bin"}}',
            },
            "m/b.bin: is missing",
        ),
        (
            {n: data for n, data in sharded_files().items() if not n.startswith("model-2")},
            "m/model-2-of-2.safetensors: is missing",
        ),
        (sharded_files() | {"model.safetensors.index.json": b"{"}, "not a valid shard index"),
    ],
)
def test_bad_folder(cli, tmp_path, files, message):
    write_folder(tmp_path / "m", files)
    assert message in cli.error("compress", "m")
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.parametrize("command", ["compress", "verify", "decompress", "inspect"])
def test_missing_path(cli, command):
    assert cli.error(command, "./no/such") == "Error: ./no/such: no such file or folder"


def test_dangling_link(cli, model):
    (model / "tokenizer.json").symlink_to("gone")
    assert "tokenizer.json: is a link to a missing file" in cli.error("compress", model)


def test_stale_index_is_only_a_warning(cli, model):
    write_folder(model, {"model.safetensors.index.json": b'{"weight_map": {"a": "old"}}'})
    assert "none of its shards is present" in cli("compress", model).stderr


def test_models_and_bundles_are_not_confused(cli, model, bundle):
    assert "is a bundle, not a model" in cli.error("verify", bundle, bundle)
    assert "is not a bundle" in cli.error("verify", model)
    assert "a bundle is a folder" in cli.error("decompress", bundle / "unweight.json")


def test_a_source_that_changes_is_noticed(cli, model, monkeypatch, tmp_path):
    def change_but_keep_the_size_and_time(*_):
        before = (model / "model.safetensors").stat()
        time.sleep(0.02)  # The clock of file times ticks slowly.
        flip_bit(model / "model.safetensors", -1)
        os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))

    monkeypatch.setattr(compress._Writer, "write", change_but_keep_the_size_and_time)
    assert "changed while it was being read" in cli.error("compress", model)
    assert os.listdir(tmp_path) == ["model"]


def relink(model):
    (model / "link").unlink()
    (model / "link").symlink_to("../twins/b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: write_folder(model, {"late.json": b""}), "late.json: was added"),
        (lambda model: write_folder(model, {"empty/a/late": b""}), "empty/a/late: was added"),
        (lambda model: (model / "config.json").unlink(), "config.json: was removed"),
        (lambda model: (model / "config.json").rename(model / "x"), "config.json: was removed"),
        (lambda model: model.rename(model.with_name("moved")), "was removed"),
        (relink, "link: changed"),
    ],
)
def test_any_change_to_the_source_is_noticed(model, tmp_path, change, message):
    write_folder(tmp_path / "twins", {"a": b"1", "b": b"2"})
    (model / "link").symlink_to("../twins/a")
    (model / "empty").mkdir()
    checkpoint = open_model(hub.locate(model))
    checkpoint.check_unchanged()
    change(model)
    with pytest.raises(UnweightError, match=message):
        checkpoint.check_unchanged()


def test_a_loop_of_links_in_the_source(cli, model):
    (model / "loop").symlink_to("loop")
    for path in (model, model / "loop"):
        assert "loop: Too many levels of symbolic links" in cli.error("compress", path)


def test_names_cannot_drive_the_terminal(cli, tmp_path):
    write_folder(tmp_path / "m", {"[red]\x1b[2J\n.safetensors": b""})
    assert r"m/[red]\x1b[2J\n.safetensors: is empty" in cli.error("compress", "m")


def test_names_in_reports_are_plain_text(cli, tmp_path):
    name = "[bold]\x1b]0;x\x07\u202e"
    files = {
        f"{name}.safetensors": safetensors_bytes({name: (name, gaussian(3))}),
        f"{name}/.git": b"",
    }
    source = write_folder(tmp_path / "m", files)
    commands = [
        ("compress", source, "-o", "b"),
        ("inspect", "b"),
        ("inspect", "m"),
        ("verify", "b", "m"),
    ]
    for command in commands:
        output = cli(*command).stdout
        assert r"[bold]\x1b]0;x\x07\u202e" in output and output.replace("\n", "").isprintable()
