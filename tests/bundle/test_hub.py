import fnmatch
import http.server
import subprocess
import sys
import threading

import huggingface_hub
import pytest

from unweight.bundle import hub

from samples import model_files, write_folder

COMMIT = "c0ffee" * 6 + "c0de"
REPO = model_files() | {"pytorch_model.bin": b"PK", "onnx/model.onnx": b"x"}


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    """Stands in for the Hub's client, and records the revisions asked of it."""
    revisions, snapshot = [], tmp_path / "cache" / COMMIT

    def download(repo, revision=None, ignore_patterns=(), local_files_only=False):
        revisions.append(revision)
        if local_files_only and not snapshot.exists():
            raise FileNotFoundError("not cached")
        if not local_files_only:
            ignored = {n for p in ignore_patterns for n in fnmatch.filter(REPO, p)}
            write_folder(snapshot, {n: data for n, data in REPO.items() if n not in ignored})
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", lambda *_, **__: list(REPO))
    return revisions


def go_offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route\n\nand more\nand a lot more")

    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", refuse)


def test_a_hub_id_records_its_commit_and_what_was_skipped(cli, fake_hub, tmp_path):
    report = cli.json("compress", "org/name", "--revision", "v2")
    assert fake_hub == ["v2"]
    assert report["bundle"] == "name.distribution"
    assert report["hub"] == {"repo": "org/name", "commit": COMMIT}
    assert set(report["not_stored"]) == {"pytorch_model.bin", "onnx/model.onnx"}
    assert not list(tmp_path.glob("cache/*/*.bin"))
    assert "Not stored: pytorch_model.bin" in cli("verify", "name.distribution").stdout


def test_the_cache_serves_when_the_hub_does_not(cli, fake_hub, monkeypatch):
    cli("compress", "org/name")
    go_offline(monkeypatch)
    cli("verify", "name.distribution", "org/name")


def test_an_unreachable_hub_is_one_line(cli, fake_hub, monkeypatch):
    go_offline(monkeypatch)
    assert cli.error("compress", "org/name").endswith("did not supply it: no route and more")


def test_a_typo_in_a_local_folder_does_not_reach_the_hub(cli, fake_hub, model):
    assert "no such file or folder" in cli.error("compress", "model/typo")
    assert "only a Hub id takes a revision" in cli.error("compress", "model", "--revision", "v2")
    assert fake_hub == []


def test_a_pickle_that_is_the_only_copy_is_kept():
    names = ["model.safetensors", "2_Dense/pytorch_model.bin", "training_args.bin"]
    assert hub.other_copies([*names, "original/consolidated.00.pth"]) == [
        "original/consolidated.00.pth"
    ]


@pytest.mark.parametrize("is_offline", [False, True])
def test_the_token_and_the_offline_setting_reach_the_client(tmp_path, is_offline):
    requests = []

    class Gated(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Gated) as server:
        threading.Thread(target=server.serve_forever).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_TOKEN": "hf_example",
            "HF_HUB_OFFLINE": str(int(is_offline)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-m", "unweight", "compress", "org/name", "--revision", "v2"]
        result = subprocess.run(command, env=settings, cwd=tmp_path, capture_output=True, text=True)
        server.shutdown()
    assert result.returncode == 1 and result.stderr.startswith("Error: org/name: ")
    asked = {("/v2" in path, token) for path, token in requests}
    assert asked == (set() if is_offline else {(True, "Bearer hf_example")})
