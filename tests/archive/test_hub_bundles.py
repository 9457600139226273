"""Bundles and bases on a mock Hub, and that each command downloads only what it reads."""

import shutil

import pytest
from huggingface_hub import constants

import unweight
from unweight.bundle import containers

from mock_hub import COMMIT, TOKEN
from samples import model_files, read_folder, sharded_files, write_folder

FILES = sharded_files() | {"config.json": b"{}", "tokenizer.json": b"[]"}
FIRST, SECOND = "model-1-of-2.safetensors", "model-2-of-2.safetensors"


@pytest.fixture
def server(mock_hub):
    mock_hub.repos["org/name"] = model_files()
    return mock_hub


@pytest.fixture
def forget(server, tmp_path):
    """Empties the cache, and the list of downloads."""
    return lambda: (shutil.rmtree(tmp_path / "cache", ignore_errors=True), server.downloads.clear())


@pytest.fixture
def publish(cli, server, tmp_path, monkeypatch, forget):
    def publish(repo, *arguments):
        cli("compress", *arguments, "-o", "draft")
        server.repos[repo] = read_folder(tmp_path / "draft") | {"unlisted.txt": b"added later"}
        shutil.rmtree("draft")
        forget()

    monkeypatch.setattr(containers, "MAX_CONTAINER_BYTES", 100_000)
    write_folder(tmp_path / "m", FILES)
    return publish


def test_only_what_the_files_need_is_downloaded(cli, server, publish, forget, tmp_path):
    publish("org/bundle", "m")
    parts = {name for name in server.repos["org/bundle"] if name.startswith("unweight")}
    cli("decompress", "org/bundle", "--file", "config.json", "-o", "config")
    assert sorted(server.downloads) == ["config.json", "unweight.json"]
    forget()
    cli("decompress", "org/bundle", "--file", SECOND, "-o", "shard")
    assert read_folder(tmp_path / "shard") == {SECOND: FILES[SECOND]}
    assert set(server.downloads) < parts
    assert sum(len(server.repos["org/bundle"][name]) for name in server.downloads) < 50_000
    forget()
    cli("inspect", "org/bundle")
    assert set(server.downloads) == parts
    cli("verify", "org/bundle")
    assert set(server.downloads) == parts | {"config.json", "tokenizer.json"}


@pytest.mark.parametrize("command", ["verify", "decompress"])
def test_a_model_is_not_downloaded_to_be_refused(cli, server, command):
    assert "is not a bundle" in cli.error(command, "org/name")
    assert server.downloads == []


def test_a_bundle_with_a_file_missing_is_salvaged(cli, server, publish):
    publish("org/bundle", "m")
    del server.repos["org/bundle"]["config.json"]
    report = cli.json("decompress", "org/bundle", "--salvage", status=1)
    assert list(report["not_restored"]) == ["config.json"]


def test_converting_keeps_the_originals_commit(cli, publish, tmp_path):
    publish("org/bundle", "org/name")
    cli("compress", "org/name", "--for", "archive")
    cli("compress", "org/bundle", "--for", "archive")
    assert read_folder(tmp_path / "bundle.archive") == read_folder(tmp_path / "name.archive")


def test_a_base_on_the_hub_is_found_by_its_commit(
    cli, server, publish, forget, monkeypatch, tmp_path
):
    server.repos["org/base"] = FILES
    report = cli.json("compress", "m", "--base", "org/base", "-o", "d")
    hub = {"repo": "org/base", "commit": COMMIT}
    assert report["base"] == {"path": None, "relative": None, "hub": hub}
    assert sorted(server.downloads) == [FIRST, SECOND]
    forget()
    assert f"Base: org/base at {COMMIT}" in cli("inspect", "d").stdout
    cli("decompress", "d", "--file", "config.json", "-o", "config")
    assert server.downloads == []
    (tmp_path / "org").mkdir()  # It would hide the id from a person, but not from a record.
    cli("decompress", "d", "--file", SECOND, "-o", "shard")
    assert server.downloads == [SECOND]
    cli("verify", "d", "m")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cli("verify", "d")
    forget()
    assert "d: cannot read its base: org/base" in cli.error("verify", "d")


def test_a_chain_on_the_hub(cli, server, publish, tmp_path):
    publish("org/first", "org/name", "--for", "archive")
    publish("org/second", "m", "--base", "org/first")
    cli("decompress", "org/second")
    assert read_folder(tmp_path / "second.restored") == FILES
    cli("verify", "org/second", "--base", "org/name")


def test_a_loader_fetches_the_base_with_its_own_token(cli, server, publish, forget, monkeypatch):
    server.repos["org/private"] = model_files()
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", TOKEN)
        publish("org/delta", "m", "--base", "org/private")
    with pytest.raises(unweight.UnweightError, match="cannot read its base"):
        dict(unweight.iter_tensors("org/delta"))
    assert len(dict(unweight.iter_tensors("org/delta", token=TOKEN, revision="v2"))) == 4
