"""Bundles as sources: converting one, restoring some of its files, and listing its tensors."""

import os

import pytest

from unweight.archive import compress
from unweight.bundle import containers
from unweight.bundle.presets import PURPOSES

from samples import (
    MLP,
    flip_bit,
    gaussian,
    model_files,
    model_tensors,
    read_folder,
    safetensors_bytes,
    sharded_files,
    write_folder,
)

FILES = sharded_files() | {"config.json": b"{}", "README.md": b"card", "sub/notes.txt": b"notes"}
FIRST, SECOND = "model-1-of-2.safetensors", "model-2-of-2.safetensors"
CONTAINER = "unweight-00001.safetensors"
KINDS = [*(["--for", purpose] for purpose in PURPOSES), ["--only", "mlp"], ["--base", "base"]]


@pytest.fixture
def model(tmp_path):
    write_folder(tmp_path / "base", model_files())
    return write_folder(tmp_path / "model", FILES)


@pytest.mark.parametrize("first", KINDS, ids=" ".join)
def test_converting_gives_the_bytes_of_compressing_the_original(cli, model, tmp_path, first):
    write_folder(model, {".git/HEAD": b"ref", "empty": b"", ".empty": b""})
    cli("compress", model, *first, "-o", "first")
    for i, kind in enumerate(KINDS):
        cli("compress", model, *kind, "-o", f"direct{i}")
        cli("compress", "first", *kind, "-o", f"converted{i}")
        assert read_folder(tmp_path / f"converted{i}") == read_folder(tmp_path / f"direct{i}")


def test_converting_names_its_output_and_keeps_its_input(cli, model):
    cli("compress", model, "--for", "archive")
    assert (
        cli.json("compress", "model.archive", "--for", "inference")["bundle"] == "model.inference"
    )
    assert "holds the input" in cli.error(
        "compress", "model.archive", "--for", "archive", "--force"
    )


@pytest.mark.parametrize("name", ["config.json", CONTAINER])
def test_a_damaged_bundle_does_not_convert(cli, bundle, name):
    flip_bit(bundle / name, -1)
    assert str(bundle / name) in cli.error("compress", bundle, "-o", "out")
    assert not os.path.exists("out")


CHANGES = {
    "was added": lambda folder: (folder / "late.txt").write_text("new"),
    "was removed": lambda folder: (folder / "config.json").unlink(),
    "changed": lambda folder: flip_bit(next(folder.glob("*.safetensors")), -1),
}


@pytest.mark.parametrize("stage", ["Compressing", "Verifying"])
@pytest.mark.parametrize(
    ("source", "victim", "change"),
    [
        *(("model", "model", change) for change in CHANGES),
        ("bundle", "bundle", "was removed"),
        ("bundle", "bundle", "changed"),
        ("model", "base", "changed"),
    ],
)
def test_a_source_that_changes(cli, model, tmp_path, monkeypatch, source, victim, change, stage):
    def progress(label, total_bytes):
        if label == stage:
            CHANGES[change](tmp_path / victim)
        return lambda done_bytes: None

    cli("compress", model, "-o", "bundle")
    real = compress.compress
    monkeypatch.setattr(compress, "compress", lambda *args: real(*args[:4], progress, args[5]))
    assert f": {change} while" in cli.error("compress", source, "--base", "base", "-o", "out")
    assert sorted(os.listdir()) == ["base", "bundle", "model"]


def test_only_the_named_files_are_restored(cli, bundle, tmp_path):
    (bundle / "config.json").write_text("edited")
    wanted = ["--file", SECOND, "--file", "./sub/notes.txt", "--file", SECOND]
    assert "2 files" in cli("decompress", bundle, *wanted, "-o", "out").stdout
    assert read_folder(tmp_path / "out") == {
        name: FILES[name] for name in (SECOND, "sub/notes.txt")
    }
    assert "holds no notes.txt, but sub/notes.txt" in cli.error(
        "decompress", bundle, "--file", "notes.txt"
    )


def test_tensors_are_listed(cli, tmp_path, purpose):
    tensors = model_tensors() | {
        "twin": model_tensors()[MLP],
        "empty": gaussian(0, 4),
        "a\nb": gaussian(),
    }
    write_folder(tmp_path / "m", {"w.safetensors": safetensors_bytes(tensors)})
    stored_bytes = cli.json("compress", "m", "--for", purpose, "-o", "b")["bundle_bytes"]
    assert "tensor_list" not in cli.json("inspect", "b")
    for path in ("m", "b"):
        listed = {t["name"]: t for t in cli.json("inspect", path, "--tensors")["tensor_list"]}
        assert {n: (t["shape"], t["dtype"], t["source_bytes"]) for n, t in listed.items()} == {
            name: (list(bits.shape), "BF16", bits.nbytes) for name, bits in tensors.items()
        }
    assert listed[MLP]["encodings"] == [PURPOSES[purpose][0]]
    assert listed["twin"]["stored_bytes"] == 0
    assert 0 < stored_bytes - sum(t["stored_bytes"] for t in listed.values()) < 2500
    lines = [line.split() for line in cli("inspect", "b", "--tensors").stdout.splitlines()]
    assert [MLP, "1100", "x", "512", "BF16", PURPOSES[purpose][0], "1.1", "MB"] in [
        line[:8] for line in lines
    ]
    assert lines[-1][:2] == ["a\\nb", "scalar"]


def salvage(cli, *arguments):
    """The files that were restored, and the causes for those that were not."""
    report = cli.json("decompress", *arguments, "--salvage", "-o", "out", status=1)
    return [file["path"] for file in report["files"]], report["not_restored"]


DAMAGE = {
    "edited": (lambda b: (b / "config.json").write_text("[]"), "config.json", "was changed"),
    "grown": (lambda b: (b / "config.json").write_text("{ }"), "config.json", "too long"),
    "deleted": (lambda b: (b / "sub/notes.txt").unlink(), "sub/notes.txt", "is missing"),
    "flipped": (lambda b: flip_bit(b / CONTAINER, 300_000), FIRST, f"{MLP} fails its checksum"),
    "cut": (
        lambda b: os.truncate(b / CONTAINER, (b / CONTAINER).stat().st_size - 1),
        "model.safetensors.index.json",
        "is cut short",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_salvage_restores_the_rest(cli, bundle, tmp_path, damage):
    harm, victim, cause = DAMAGE[damage]
    harm(bundle)
    assert "--salvage" in cli.error("decompress", bundle)
    names, lost = salvage(cli, bundle)
    assert list(lost) == [victim] and cause in lost[victim] and "--salvage" not in lost[victim]
    assert read_folder(tmp_path / "out") == {n: FILES[n] for n in FILES if n != victim}
    assert {name.partition("/")[0] for name in names} == set(os.listdir("out"))
    warning, error = cli("decompress", bundle, "--salvage", status=1).stderr.splitlines()
    assert f"{victim} is not restored: " in warning and "only 5 of 6 files" in error


def test_salvage_of_files_that_are_all_intact_succeeds(cli, bundle, tmp_path):
    flip_bit(bundle / CONTAINER, 20)
    cli("decompress", bundle, "--salvage", "-o", "out")
    assert read_folder(tmp_path / "out") == FILES


def test_salvage_without_a_container_or_a_base(cli, model, monkeypatch, tmp_path):
    monkeypatch.setattr(containers, "MAX_CONTAINER_BYTES", 100_000)
    cli("compress", model, "-o", "b")
    max(tmp_path.glob("b/*.safetensors"), key=os.path.getsize).unlink()
    assert list(salvage(cli, "b")[1]) == [FIRST]
    cli("compress", model, "--base", "base", "-o", "d")
    flip_bit(tmp_path / "base/model.safetensors", -1000)
    assert "is not the base" in salvage(cli, "d", "--force")[1][FIRST]
    assert FIRST not in os.listdir("out") and SECOND in os.listdir("out")


def test_salvage_keeps_an_earlier_copy_and_makes_no_empty_output(cli, bundle, tmp_path):
    cli("decompress", bundle, "-o", "out")
    (bundle / "config.json").unlink()
    line = cli.error("decompress", bundle, "--salvage", "-o", "out", "--force")
    assert "holds config.json" in line and read_folder(tmp_path / "out") == FILES
    result = cli("decompress", bundle, "--salvage", "--file", "config.json", "-o", "none", status=1)
    assert "no file is intact" in result.stderr and not os.path.exists("none")
