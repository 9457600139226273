import ctypes
import os
import subprocess
import sys

import pytest

from unweight import system
from unweight.errors import UnweightError
from unweight.files import output

from samples import flip_bit, model_files, read_folder, write_folder


@pytest.fixture(params=["exchange", "two renames"])
def either_rename(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(system, "exchange", lambda a, b: False)


def test_an_existing_output_needs_force(cli, bundle, model, tmp_path, either_rename):
    before = read_folder(bundle)
    (model / "config.json").unlink()
    assert "already exists; pass --force" in cli.error("compress", model, "-o", bundle)
    assert read_folder(bundle) == before
    cli("compress", model, "-o", bundle, "--force")
    cli("verify", bundle, model)
    assert sorted(os.listdir(tmp_path)) == ["bundle", "model"]
    assert not (bundle / "config.json").exists()


def test_force_never_destroys_other_files(cli, bundle, model, tmp_path):
    cli("decompress", bundle, "-o", "restored")
    cli("decompress", bundle, "-o", "restored", "--force")
    for command, source, target in [
        ("compress", model, "bundle"),
        ("decompress", bundle, "restored"),
    ]:
        write_folder(tmp_path / target, {"mine/notes.txt": b"precious"})
        before = read_folder(tmp_path)
        assert "holds mine/notes.txt" in cli.error(command, source, "-o", target, "--force")
        assert "is or holds the input" in cli.error(command, source, "-o", source, "--force")
        assert "holds the current folder" in cli.error(command, source, "-o", ".", "--force")
        file = f"{target}/config.json"
        assert "is not a folder" in cli.error(command, source, "-o", file, "--force")
        assert read_folder(tmp_path) == before


@pytest.mark.parametrize("command", [("compress", "../model"), ("decompress", "../b")])
def test_the_current_folder_is_refused_as_an_output(cli, model, tmp_path, monkeypatch, command):
    cli("compress", model, "-o", "b")
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    for target in (".", "../here", here):
        assert "is or holds the current folder" in cli.error(*command, "-o", target)
    assert os.path.samefile(".", here) and not os.listdir()


def test_a_file_is_replaced_only_by_force(tmp_path):
    (path := tmp_path / "plan.toml").write_text("old")
    with pytest.raises(UnweightError, match="already exists; pass --force"):
        output.staged_file(path, force=False).__enter__()
    with output.staged_file(path, force=True) as draft:
        draft.write_text("new")
    assert read_folder(tmp_path) == {"plan.toml": b"new"}


def test_force_never_replaces_a_part_of_the_model(cli, model):
    write_folder(model / "part", {"config.json": b"precious"})
    assert "holds the input" in cli.error("compress", model, "-o", model / "part", "--force")
    assert read_folder(model / "part") == {"config.json": b"precious"}


def test_a_failure_keeps_the_old_output_and_leaves_nothing(cli, bundle, tmp_path):
    cli("decompress", bundle, "-o", "restored")
    flip_bit(bundle / "unweight-00001.safetensors", 500_000)
    cli.error("decompress", bundle, "-o", "restored", "--force")
    cli.error("decompress", bundle, "-o", "new/deep/folder")
    assert read_folder(tmp_path / "restored") == model_files()
    assert sorted(os.listdir(tmp_path)) == ["bundle", "model", "restored"]


def test_running_out_of_room(model, tmp_path):
    resource = pytest.importorskip("resource", reason="Windows has no limit on files' sizes")
    result = subprocess.run(
        [sys.executable, "-m", "unweight", "compress", "model", "-o", "b"],
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.startswith("Error: b: the disk is full (File too large); ")
    assert os.listdir(tmp_path) == ["model"]


def test_a_second_writer_is_refused(model, tmp_path):
    with output.staged_folder(tmp_path / "out", [model], [], False) as folder:
        (folder / "first").write_bytes(b"1")
        with pytest.raises(UnweightError, match="another process is writing it"):
            output.staged_folder(tmp_path / "out", [model], [], False).__enter__()
    assert read_folder(tmp_path / "out") == {"first": b"1"}


def test_a_run_killed_between_its_renames_is_recovered(cli, model, tmp_path):
    leftovers = {"old/file": b"old", "new/file": b"new", "lock": b""}
    write_folder(tmp_path / ".out.unweight-partial", leftovers)
    assert "already exists" in cli.error("compress", model, "-o", "out")
    assert read_folder(tmp_path / "out") == {"file": b"old"}
    assert sorted(os.listdir(tmp_path)) == ["model", "out"]


def test_tidying_recovers_a_killed_run_and_spares_a_live_one(tmp_path):
    write_folder(tmp_path / ".out.unweight-partial", {"old/file": b"old", "new/file": b"new"})
    output.tidy(tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"] and read_folder(tmp_path) == {"out/file": b"old"}
    with output.staged_folder(tmp_path / "live", [], [], False) as folder:
        with pytest.raises(UnweightError, match="another process is writing it"):
            output.tidy(tmp_path / "live")
        assert folder.is_dir()


def run_as_a_user(folder, *args):
    """Run a command without root's power to override file modes, and give its one line."""

    def drop_capabilities():
        bounding_set_drop, overrides = 24, (1, 2, 3)
        for capability in overrides if os.geteuid() == 0 else ():
            ctypes.CDLL(None).prctl(bounding_set_drop, capability, 0, 0, 0)

    command = [sys.executable, "-m", "unweight", *args]
    result = subprocess.run(
        command, cwd=folder, preexec_fn=drop_capabilities, capture_output=True, text=True
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        (0o000, "cannot be examined"),
        (0o300, "cannot be examined"),
        (0o600, "cannot be examined"),
        (0o500, "is read-only"),
    ],
)
def test_force_never_replaces_what_is_out_of_reach(cli, model, tmp_path, mode, cause):
    write_folder(model, {"sub/notes": b"the model's"})
    cli("compress", model, "-o", "b")
    mine = write_folder(tmp_path / "r/sub", {"notes": b"mine"})
    mine.chmod(mode)
    line = run_as_a_user(tmp_path, "decompress", "b", "-o", "r", "--force")
    mine.chmod(0o700)
    assert line.startswith(f"Error: r/sub: {cause}")
    assert read_folder(tmp_path / "r") == {"sub/notes": b"mine"}
    assert sorted(os.listdir(tmp_path)) == ["b", "model", "r"]


def test_an_unreadable_part_of_the_source_is_named(model, tmp_path):
    write_folder(model, {"sub/notes": b""}).joinpath("sub").chmod(0)
    lines = [run_as_a_user(tmp_path, "compress", path) for path in ("model", "model/sub/notes")]
    (model / "sub").chmod(0o700)
    assert lines == [f"Error: model/{name}: Permission denied" for name in ("sub", "sub/notes")]


def test_odd_outputs_get_one_line(cli, model, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / ("deep" + "/d" * 300)).mkdir(parents=True)
    precious = write_folder(tmp_path / "precious", {"new/file": b"1", "old/file": b"2"})
    (tmp_path / ".linked.unweight-partial").symlink_to(precious)
    (tmp_path / ".blocked.unweight-partial").touch()
    write_folder(tmp_path / ".stuck.unweight-partial", {"new": b"not a folder"})
    for target, cause in {
        "loop": "symbolic links",
        "loop/below": "symbolic links",
        "pipe": "is not a folder",
        "pipe/below": "Not a directory",
        "deep": "too many folders deep",
        "linked": "is in the way",
        "blocked": "is in the way",
        "stuck": "left by an earlier run",
        "x" * 300: "too long",
        "/": "holds the current folder",
    }.items():
        assert cause in cli.error("compress", model, "-o", target, "--force")
    assert read_folder(precious) == {"new/file": b"1", "old/file": b"2"}


def test_a_file_never_replaces_anything_but_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target in (tmp_path / "pipe", tmp_path):
        with pytest.raises(UnweightError, match="exists and is not a file"):
            output.staged_file(target, True).__enter__()
    assert (tmp_path / "pipe").is_fifo()


def test_the_umask_is_honoured(cli, model, tmp_path):
    previous = os.umask(0o027)
    try:
        cli("compress", model, "-o", "b")
    finally:
        os.umask(previous)
    assert (tmp_path / "b").stat().st_mode & 0o777 == 0o750
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "b").iterdir()} == {0o640}
