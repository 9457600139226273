"""No output gives away more than its source did."""

import os
import shutil
import stat

import pytest

from unweight import system
from unweight.files import output
from unweight.files.names import is_secret

from mock_hub import TOKEN
from samples import model_files, read_folder, write_folder

needs_modes = pytest.mark.skipif(system.IS_WINDOWS, reason="Windows has no modes")
PRIVATE, PUBLIC = {0o700, 0o600}, {0o755, 0o644}


@pytest.fixture(autouse=True)
def usual_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


@needs_modes
@pytest.mark.parametrize("closed", ["home", "home/m", "home/m/model.safetensors", "blobs", None])
def test_a_private_model_stays_so(cli, tmp_path, closed):
    model = write_folder(tmp_path / "home/m", model_files() | {"sub/notes.txt": b"n"})
    (model / "link.txt").symlink_to(write_folder(tmp_path / "blobs", {"a": b"a"}) / "a")
    if closed:
        (tmp_path / closed).chmod(0o700)
    cli("compress", model, "-o", "b")
    cli("compress", "b", "--for", "inference", "-o", "converted")
    cli("decompress", "b", "-o", "r", "--file", "sub/notes.txt")
    cli("store", "add", "s", model)
    cli("store", "add", "s", model, "--name", "twin")
    cli("store", "remove", "s", "m")
    for name in ("b", "converted", "r", "s/twin"):
        assert modes(tmp_path / name) == (PRIVATE if closed else PUBLIC)


@needs_modes
def test_a_folder_that_guards_both_changes_nothing(cli, model, tmp_path):
    tmp_path.chmod(0o700)
    cli("compress", model, "-o", "b")
    assert modes(tmp_path / "b") == PUBLIC


@needs_modes
def test_what_is_made_from_a_private_base_is_private(cli, model, tmp_path):
    cli("compress", model, "-o", "base")
    cli("compress", model, "--base", "base", "-o", "open")
    (tmp_path / "base/unweight-00001.safetensors").chmod(0o600)
    cli("decompress", "open", "-o", "r")
    cli("compress", model, "--base", "open", "-o", "delta")
    assert modes(tmp_path / "r") == modes(tmp_path / "delta") == PRIVATE


@needs_modes
def test_an_output_is_as_closed_as_what_it_fills_or_replaces(cli, model, tmp_path):
    (tmp_path / "empty").mkdir(0o700)
    cli("compress", model, "-o", "empty")
    cli("decompress", "empty", "-o", "r")
    cli("compress", model, "-o", "b")
    (tmp_path / "b/unweight.json").chmod(0o600)
    cli("compress", model, "-o", "b", "--force")
    assert modes(tmp_path / "empty") == modes(tmp_path / "b") == PRIVATE
    with output.staged_folder(tmp_path / "b", [], os.listdir("b"), True) as folder:
        assert modes(folder) == {0o700}
    with output.staged_file(tmp_path / "r/config.json", True):
        pass
    assert modes(tmp_path / "r") == PRIVATE


@needs_modes
@pytest.mark.parametrize("is_member", [True, False])
def test_a_groups_model_goes_to_that_group_or_to_none(cli, model, tmp_path, monkeypatch, is_member):
    def refuse(path, group):
        raise PermissionError

    others = [12345] if os.geteuid() == 0 else sorted(set(os.getgroups()) - {os.getegid()})
    if not others:
        pytest.skip("this user is in one group")
    shutil.chown(model, group=others[0])
    model.chmod(0o750)
    if not is_member:
        monkeypatch.setattr(shutil, "chown", refuse)
    cli("compress", model, "-o", "b")
    assert modes(tmp_path / "b") == ({0o750, 0o640} if is_member else PRIVATE)
    assert ({path.stat().st_gid for path in tmp_path.glob("b/*")} == {others[0]}) == is_member


@needs_modes
def test_the_hub_says_whether_a_repository_is_private(cli, mock_hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    mock_hub.repos |= dict.fromkeys(["org/private", "org/open"], model_files())
    cli("compress", "org/private", "-o", "private")
    (tmp_path / "cache").chmod(0o700)
    cli("compress", "org/open", "-o", "open")
    assert (modes(tmp_path / "private"), modes(tmp_path / "open")) == (PRIVATE, PUBLIC)


@needs_modes
def test_an_executable_file_comes_back_so(cli, model, tmp_path):
    write_folder(model, {"run.sh": b"#!/bin/sh\n"}).joinpath("run.sh").chmod(0o700)
    cli("store", "add", "s", model)
    cli("compress", "s/model", "-o", "b")
    cli("decompress", "b", "-o", "r")
    assert modes(tmp_path / "r/run.sh") == {0o700} and modes(tmp_path / "r/config.json") == {0o600}


SECRETS = {".env": b"PASSWORD=made-up", "a/credentials.json": b"made-up", ".ssh/id": b"made-up"}


@pytest.mark.parametrize("purpose", ["distribution", "inference"])
def test_only_an_archive_keeps_secrets(cli, model, purpose, tmp_path):
    write_folder(model, SECRETS)
    assert "May hold secrets: .env" in cli("compress", model, "--for", "archive", "-o", "a").stdout
    assert "May hold secrets: .env" in cli("store", "add", "s", model).stdout
    for command in ("inspect model", "inspect a", "verify a model", "decompress a -o r"):
        assert cli.json(*command.split())["secrets"] == sorted(SECRETS)
    assert read_folder(tmp_path / "r") == model_files() | SECRETS

    for source, bundle in (("model", "direct"), ("a", "converted")):
        report = cli.json("compress", source, "--for", purpose, "-o", bundle)
        assert report["not_stored"] == dict.fromkeys(SECRETS, "may hold secrets")
        assert not any(b"made-up" in data for data in read_folder(tmp_path / bundle).values())
        assert "Not stored: .env (may hold secrets)" in cli("verify", bundle, model).stdout
    assert read_folder(tmp_path / "direct") == read_folder(tmp_path / "converted")


def test_which_names_are_secrets():
    secrets = ".env.local prod.env a/.netrc .aws/credentials id_ed25519 .cache/huggingface/token"
    others = ".env.example env.py tokenizer.json tokens.txt id_rsa.pub public_key.pem cacert.pem"
    assert list(filter(is_secret, f"{secrets} {others}".split())) == secrets.split()
