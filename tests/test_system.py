"""The promises that rest on what differs between systems. These tests run on all of them."""

import gc
import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from unweight import system
from unweight.errors import UnweightError
from unweight.files import output
from unweight.files.local import InputFile, fingerprint

from samples import (
    edit_manifest,
    flip_bit,
    gaussian,
    model_files,
    read_folder,
    safetensors_bytes,
    write_folder,
)

GOLDEN = Path(__file__).parent / "golden" / "format-2"
UNWEIGHT = [sys.executable, "-m", "unweight"]
only_windows = pytest.mark.skipif(not system.IS_WINDOWS, reason="it needs Windows")
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


@pytest.fixture
def as_on_windows(monkeypatch):
    """Windows' rules for names and renames, on any system."""
    monkeypatch.setattr(system, "IS_WINDOWS", True)
    monkeypatch.setattr(system, "_RENAME_PAUSES_SECONDS", (0, 0))


def test_threads_read_one_file_at_their_own_offsets(tmp_path):
    data = np.random.default_rng(0).bytes(1 << 20) + b"\r\n\x1a"  # Text mode would alter these.
    path = write_folder(tmp_path, {"file": data}) / "file"
    file, starts = InputFile(path), range(3, 1 << 20, 4096)
    with ThreadPoolExecutor(4) as pool:
        assert b"".join(pool.map(lambda start: file.read(start, 4096), starts)) == data[3:]
    for offset in (len(data) - 1, 1 << 32):
        with pytest.raises(UnweightError, match="became shorter"):
            file.read(offset, 2)
    assert file.fingerprint == fingerprint(path.stat())
    file.map(0, 9)[:] = 0
    assert path.read_bytes() == data


def test_what_is_no_file_is_named(tmp_path):
    for name, cause in {"missing": "No such file", ".": "is not a regular file"}.items():
        with pytest.raises(UnweightError, match=cause):
            InputFile(tmp_path / name)


WRITER = """
import sys
from pathlib import Path
from unweight.files.output import staged_folder

with staged_folder(Path("out"), [], [], False) as folder:
    (folder / "half").touch()
    print("writing", flush=True)
    sys.stdin.read()
"""


def test_a_writer_keeps_others_out_until_it_is_killed(cli, model, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER], **pipes) as writer:
        assert writer.stdout.readline().strip() == b"writing"
        assert "out: another process is writing it" in cli.error("compress", model, "-o", "out")
        writer.kill()
    assert not (tmp_path / "out").exists()
    cli("compress", model, "-o", "out")
    cli("verify", "out", model)
    assert sorted(os.listdir(tmp_path)) == ["model", "out"]


@pytest.fixture
def open_files_stop_renames(as_on_windows, monkeypatch):
    """Refuses, as Windows does and Wine does not, to move what this process has open or mapped."""

    def replace(source, target, real=os.replace):
        names = [*Path("/proc/self/maps").read_text().split()]
        names += [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        if any(f"{name}/".startswith((f"{source}/", f"{target}/")) for name in names):
            raise PermissionError(13, "Access is denied", str(source))
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    gc.disable()  # A file that only the collector would close stays open.
    yield
    gc.enable()


@only_linux
def test_nothing_is_renamed_while_we_have_it_open(cli, model, tmp_path, open_files_stop_renames):
    write_folder(tmp_path / "tuned", model_files() | {"README.md": b"tuned"})
    for command in [
        "compress model -o base",
        "compress tuned --base base -o delta",
        "compress delta --for inference -o whole",
        "decompress delta -o restored",
    ]:
        cli(*command.split())
        cli(*command.split(), "--force")
    flip_bit(tmp_path / "whole/unweight-00001.safetensors", 500_000)
    cli("decompress", "whole", "--salvage", "-o", "rescued", status=1)
    assert read_folder(tmp_path / "rescued")["README.md"] == b"tuned"


@only_linux
@pytest.mark.parametrize("hold", [InputFile, lambda path: InputFile(path).map(0, 1)])
def test_an_output_in_use_is_named_and_kept(cli, model, tmp_path, open_files_stop_renames, hold):
    cli("compress", model, "--for", "archive", "-o", "b")
    before = read_folder(tmp_path)
    held = hold(tmp_path / "b/unweight-00001.safetensors")
    assert f"b: {system.IN_USE}" in cli.error("compress", model, "-o", "b", "--force")
    assert read_folder(tmp_path) == before
    del held
    cli("compress", model, "-o", "b", "--force")


@only_windows
def test_a_file_in_use_is_named_and_kept(tmp_path):
    path = write_folder(tmp_path, {"plan": b"old"}) / "plan"
    with (
        path.open("rb"),
        pytest.raises(UnweightError, match="plan: is open in another program"),
        output.staged_file(path, True) as draft,
    ):
        draft.write_bytes(b"new")
    assert read_folder(tmp_path) == {"plan": b"old"}
    with (
        system.locked(tmp_path / "lock"),
        pytest.raises(UnweightError, match="lock: is open in another program"),
    ):
        InputFile(tmp_path / "lock")


# Each is given to a file beside config.json and sub/notes.
NAMES = {
    "..\\..\\..\\outside": "no '\\'",
    "\\outside": "no '\\'",
    "sub\\notes": "no '\\'",
    "C:outside": "no ':'",
    "C:/outside": "no ':'",
    "config.json:stream": "no ':'",
    "what?": "no '?'",
    "NUL": "takes NUL for a device",
    "sub/com1 .tar.gz": "takes com1 .tar.gz for a device",
    "aux/notes": "takes aux for a device",
    "config.json.": "drops a dot or a space",
    ".git /config": "drops a dot or a space",
    ".. /outside": "drops a dot or a space",
    "CONFIG.json": "takes config.json for CONFIG.json",
    "SUB/other": "takes sub for SUB",
}


@pytest.fixture(params=NAMES)
def name(request, cli, tmp_path):
    """That of a file in the bundle `b`."""

    def rename(manifest):
        (file,) = (file for file in manifest["files"] if file["path"] == ".odd")
        file["path"] = request.param

    weights = safetensors_bytes({"w": gaussian(8, 8)})
    files = {"model.safetensors": weights, "config.json": b"{}", "sub/notes": b"1", ".odd": b"2"}
    cli("compress", write_folder(tmp_path / "model", files), "-o", "b")
    edit_manifest(tmp_path / "b", rename)
    return request.param


def test_windows_refuses_a_name_that_means_something_else(cli, name, as_on_windows, tmp_path):
    before = read_folder(tmp_path)
    for options in ([], ["--salvage"]):
        assert NAMES[name] in cli.error("decompress", "b", "-o", "deep/er/out", *options)
    assert read_folder(tmp_path) == before
    cli("verify", "b")
    cli("decompress", "b", "--file", "model.safetensors")


@only_linux
def test_linux_restores_any_name(cli, name, tmp_path):
    cli("decompress", "b", "-o", "out")
    files = read_folder(tmp_path / "model")
    files[name] = files.pop(".odd")
    assert read_folder(tmp_path / "out") == files


def test_names_that_only_look_odd_are_allowed(as_on_windows):
    assert not system.name_faults(["null", "com10", "a.aux", ".x", " x", "a/b", "b/B", "模型 [1]"])


@pytest.mark.parametrize(
    ("recorded", "found"),
    [
        ("/C:/models/base", "C:/models/base"),
        ("../../base", "../../base"),
        ("/home/base", None),
        ("//host/share", None),
        ("\\\\host\\share", None),
        ("../a:b", None),
        ("../NUL", None),
    ],
)
def test_what_a_recorded_path_means_on_windows(as_on_windows, recorded, found):
    assert system.local_path(recorded) == (found and Path(found))


def test_a_delta_records_paths_that_any_system_reads(cli, model, tmp_path):
    def check(manifest):
        assert manifest["base"]["relative"] == "../../../bases/one"
        assert "path" not in manifest["base"]

    shutil.copytree(model, "old/bases/one")
    cli("compress", model, "--base", "old/bases/one", "-o", "old/runs/a/delta")
    edit_manifest(tmp_path / "old/runs/a/delta", check)
    os.rename("old", "new")
    cli("verify", "new/runs/a/delta", model)


# The start of the SHA-256 of what Linux writes. When an encoder improves, take the new ones there.
WRITTEN = {
    "distribution": "48790d3b1eab0281",
    "inference": "6dad1cc693db54a5",
    "archive": "aeb042bb74e43dd1",
    "delta": "2fa4f0538b4df1b1",
}


def test_every_system_writes_the_same_bytes(cli, isa, tmp_path):
    cli("decompress", GOLDEN / "archive", "-o", "base")
    cli("decompress", GOLDEN / "delta", "-o", "tuned")
    for purpose in ("distribution", "inference", "archive"):
        cli("compress", "tuned", "--for", purpose, "-o", purpose)
    cli("compress", "tuned", "--base", "base", "-o", "delta")
    written = {kind: sorted(read_folder(tmp_path / kind).items()) for kind in WRITTEN}
    digests = {kind: hashlib.sha256(ascii(files).encode()) for kind, files in written.items()}
    assert {kind: digest.hexdigest()[:16] for kind, digest in digests.items()} == WRITTEN


def test_redirected_output_holds_any_name(tmp_path):
    write_folder(tmp_path / "模型 é", model_files())
    done, refused = (
        subprocess.run([*UNWEIGHT, "compress", "模型 é"], cwd=tmp_path, capture_output=True)
        for _ in range(2)
    )
    assert done.returncode == 0 and "模型 é.distribution" in done.stdout.decode()
    assert refused.stderr.decode().startswith("Error: 模型 é.distribution: already exists")


def test_cuda_kernels_are_not_compiled_on_windows(cli, monkeypatch):
    if not system.IS_WINDOWS:
        monkeypatch.setattr(system, "RUNS_GPUS", False)
    assert "WSL" in cli.error("compile", "-o", "kernels")
