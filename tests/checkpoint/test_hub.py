import errno
import os
import shutil
import socket

import huggingface_hub
import pytest
from huggingface_hub import constants

import unweight
from unweight import UnweightError
from unweight.checkpoint import hub, repo_files

from mock_hub import COMMIT, TOKEN
from samples import model_files, read_folder, sharded_files, write_folder

COPIES = {"pytorch_model.bin": b"PK", "onnx/model.onnx": b"x", "onnx/model.onnx_data": b"y"}
ONLY_COPIES = {"adapter_model.bin": b"a", "speaker_model.pt": b"s", "voice[1].onnx": b"v"}
needs_listings = pytest.mark.skipif(
    not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this client caches no listing"
)


@pytest.fixture
def server(mock_hub):
    mock_hub.repos["org/name"] = model_files() | COPIES | ONLY_COPIES
    return mock_hub


@pytest.fixture(params=["offline", "outage", "unreachable"])
def lose_the_hub(request, server, monkeypatch):
    return {
        "offline": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
        "outage": lambda: setattr(server, "failure", 503),
        "unreachable": server.stop,
    }[request.param]


def cache_only(names, tmp_path):
    """As transformers leaves a cache: some files, and no listing."""
    for name in names:
        huggingface_hub.hf_hub_download("org/name", name)
    for listing in tmp_path.glob("cache/*/trees"):
        shutil.rmtree(listing)


def test_a_hub_id_records_its_commit_and_what_was_skipped(cli, server, tmp_path):
    report = cli.json("compress", "org/name", "--revision", "v2")
    assert report["bundle"] == "name.distribution"
    assert report["hub"] == {"repo": "org/name", "commit": COMMIT}
    reason = "named as another format of model.safetensors"
    assert report["not_stored"] == dict.fromkeys(COPIES, reason)
    assert sorted(server.downloads) == sorted(model_files() | ONLY_COPIES)
    assert "Not stored: pytorch_model.bin" in cli("verify", "name.distribution").stdout
    cli("decompress", "name.distribution", "-o", "restored")
    assert read_folder(tmp_path / "restored") == model_files() | ONLY_COPIES


def test_a_cache_with_all_that_is_needed_serves(cli, server, lose_the_hub):
    cli("compress", "org/name", "-o", "b")
    lose_the_hub()
    cli("verify", "b", "org/name")
    assert cli.json("compress", "org/name")["hub"]["commit"] == COMMIT


@needs_listings
def test_a_gap_in_a_listed_cache_is_refused(cli, server, lose_the_hub):
    hub.locate("org/name", select=lambda names: set(names) - {"config.json"})
    lose_the_hub()
    assert "org/name: the cache lacks config.json, and " in cli.error("compress", "org/name")


def test_an_unlisted_cache_is_not_taken_for_its_repository(cli, server, lose_the_hub, tmp_path):
    cache_only(["model.safetensors"], tmp_path)
    lose_the_hub()
    (snapshot,) = tmp_path.glob("cache/*/snapshots/*")
    assert cli.json("compress", snapshot, "-o", "b")["hub"] is None
    for command in ("compress", "verify b", "inspect", "store add s"):
        error = cli.json(*command.split(), "org/name", status=1)["error"]
        assert "may be only partly in the cache" in error and str(snapshot) in error


@pytest.mark.parametrize("command", ["store add . org/name", "compress org/name --for archive"])
def test_an_archive_leaves_out_only_exports(cli, server, tmp_path, monkeypatch, command):
    checkpoints = {"tf_model.h5": b"h", "original/consolidated.00.pth": b"c"}
    server.repos["org/name"] |= checkpoints
    monkeypatch.chdir(write_folder(tmp_path / "here", {}))
    cli(*command.split())
    (name,) = os.listdir()
    left_out = cli.json("verify", name, "org/name")["not_stored"]
    assert sorted(left_out) == ["onnx/model.onnx", "onnx/model.onnx_data"]
    cli("decompress", name, "-o", "../r")
    assert read_folder(tmp_path / "r").keys() == server.repos["org/name"].keys() - left_out.keys()


def test_verify_follows_the_bundle_in_what_it_asks_of_the_hub(cli, server, tmp_path):
    cli("compress", write_folder(tmp_path / "all", server.repos["org/name"]), "-o", "whole")
    assert f"identical to org/name at {COMMIT}" in cli("verify", "whole", "org/name").stdout
    cli("compress", "org/name", "-o", "less")
    assert "; 3 not stored" in cli("verify", "less", "org/name").stdout
    cli("compress", "less", "--for", "archive", "-o", "archive")
    assert "pytorch_model.bin: holds weights" in cli.error("verify", "archive", "org/name")


def test_a_silent_hub_gives_way_to_the_cache_or_an_error(cli, server, monkeypatch):
    cli("compress", "org/name", "-o", "b")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert hub.locate("org/name").hub["commit"] == COMMIT
        report = cli.json("compress", "org/other", status=1)
    assert report["code"] == "unavailable" and "timed out" in report["error"]


@pytest.mark.parametrize(
    "error",
    [OSError(errno.EDQUOT, "Over quota"), RuntimeError("No space left on device (os error 28)")],
)
def test_a_full_cache_is_not_blamed_on_the_connection(cli, server, monkeypatch, tmp_path, error):
    def fail(*args, **options):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert f"{tmp_path / 'cache'}: the disk is full" in cli.error("compress", "org/name")


@pytest.mark.parametrize(
    "cached",
    [
        ["a/model-1-of-2.safetensors", "a/model.safetensors.index.json"],
        ["a/model-1-of-2.safetensors"],
        ["a/model.safetensors.index.json", "model.safetensors"],
    ],
)
def test_a_gap_in_the_shards_of_an_unlisted_cache_is_refused(
    cli, server, monkeypatch, tmp_path, cached
):
    server.repos["org/name"] |= {f"a/{name}": data for name, data in sharded_files().items()}
    cache_only(cached, tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (snapshot,) = tmp_path.glob("cache/*/snapshots/*")
    assert "-of-2.safetensors: is missing" in cli.error("compress", snapshot)


def test_a_cached_bundle_needs_no_listing(cli, server, model, monkeypatch, tmp_path):
    cli("compress", model, "-o", "b")
    files = read_folder(tmp_path / "b")
    server.repos["org/name"] = files | {"README.md": b"Its page", ".gitattributes": b""}
    cli("verify", "org/name")
    assert sorted(server.downloads) == sorted(files)
    cache_only([], tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("verify", "org/name").stderr == ""


def test_running_a_model_fetches_only_what_loading_reads(cli, server, monkeypatch, tmp_path):
    from chat_models import save_chat_model

    files = read_folder(save_chat_model(tmp_path / "tiny"))
    server.repos["org/name"] = files | COPIES | ONLY_COPIES | {"README.md": b""}
    for command in ("verify", "decompress"):
        assert cli.error(command, "org/name").startswith("Error: org/name: is not a bundle")
    with pytest.raises(UnweightError, match="org/name: has none of the files"):
        unweight.from_pretrained("org/name", subfolder="typo")
    assert server.downloads == []
    answer = cli("generate", "org/name", "Hi", "--max-new-tokens", 4).stdout
    assert sorted(server.downloads) == sorted(files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("generate", "org/name", "Hi", "--max-new-tokens", 4).stdout == answer


def test_more_files_can_be_fetched_later(server):
    location = hub.locate("org/name", select=lambda names: ["config.json"])
    location.fetch(["README.md", "not in the repository"])
    assert server.downloads == ["config.json", "README.md"]
    assert set(read_folder(location.path)) == {"config.json", "README.md"}


def test_a_repository_with_no_safetensors_is_stored_and_not_downloaded_to_run(cli, server):
    server.repos["org/name"] = COPIES
    with pytest.raises(UnweightError, match=r"only a pickle \(pytorch_model.bin\)"):
        hub.locate("org/name", select=repo_files.to_load)
    server.repos["org/text"] = {"README.md": b"no weights"}
    assert "holds no .safetensors file" in cli.error("compress", "org/text")
    assert server.downloads == []
    assert {file["path"] for file in cli.json("compress", "org/name")["files"]} == set(COPIES)


@pytest.mark.parametrize(
    ("args", "failure", "cause", "cure"),
    [
        (["org/gated"], None, "it is gated", "ask for access at http://127.0.0.1"),
        (["org/private"], None, "no such public repository", "if it is private log in"),
        (["org/typo"], None, "no such public repository", "check the name"),
        (["org/name", "--revision", "v3"], None, "no revision v3", "a branch, tag or commit"),
        (["org/na--me"], None, "not a valid Hub id", "check the name"),
        (["org/name"], 402, "download allowance", "wait"),
        (["org/name"], 403, "refuses access", "check your token"),
        (["org/name"], 429, "limiting your requests", "wait"),
        (["org/name"], 503, "the Hub is down (HTTP 503)", "try again later"),
    ],
)
def test_each_refusal_has_its_own_line(cli, server, args, failure, cause, cure):
    server.repos |= {"org/gated": model_files(), "org/private": model_files()}
    server.failure = failure
    line = cli.error("compress", *args)
    assert line.startswith(f"Error: {args[0]}: ")
    assert cause in line and cure in line.partition(";")[2]


def test_a_signed_address_is_not_shown(cli, server, monkeypatch):
    def fail(*args, **options):
        raise RuntimeError("no answer from 'http://127.0.0.1/blob?Signature=made-up'")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert "(no answer from 'http://127.0.0.1/blob')" in cli.error("compress", "org/name")


def test_an_unreachable_hub_is_one_line(cli, server):
    server.stop()
    assert "the Hub cannot be reached (" in cli.error("compress", "org/name")


def test_the_token_reaches_the_hub(cli, server, monkeypatch):
    server.repos |= {"org/gated": model_files(), "org/private": model_files()}
    assert hub.locate("org/private", token=TOKEN).hub["commit"] == COMMIT
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    cli("compress", "org/gated")
    assert "that your token may read" in cli.error("compress", "org/typo")


def test_offline_nothing_is_asked_of_the_hub(cli, server, monkeypatch):
    with pytest.raises(UnweightError, match="local_files_only is set"):
        hub.locate("org/name", local_files_only=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in cli.error("compress", "org/name")
    assert server.requests == 0


def test_a_typo_in_a_local_folder_does_not_reach_the_hub(cli, server, model):
    assert "no such file or folder" in cli.error("compress", "model/typo")
    assert "only a Hub id takes a revision" in cli.error("compress", "model", "--revision", "v2")
    assert server.requests == 0


@pytest.mark.parametrize(
    ("weights", "copies", "others"),
    [
        (
            "model-00001-of-00002.safetensors",
            """pytorch_model-00001-of-00003.bin tf_model.h5 flax_model.msgpack rust_model.ot
            original/consolidated.00.pth model.onnx model.onnx.data onnx/model_q4f16.onnx
            onnx/model.onnx_data_1 onnx/decoder_model_merged_int8.onnx onnx/model_qint8_avx512.onnx
            openvino/openvino_model.bin openvino/openvino_model.xml Name-7B.Q4_K_M.gguf
            coreml/fill-mask/float32_model.mlpackage/Data/com.apple.CoreML/weights/weight.bin
            coreml/Name-7B-Instruct-4bit.mlpackage/Manifest.json""",
            """adapter_model.bin speaker_model.pt model.pt training_args.bin optimizer.pt
            voice_encoder.onnx onnx/vocoder.onnx onnx/model_head.onnx 2_Dense/pytorch_model.bin
            pytorch_model.ema.bin mmproj-f16.gguf draft.gguf original/tokenizer.model
            a/model.onnx coreml/notes.md vocoder.mlpackage/Manifest.json""",
        ),
        ("adapter_model.safetensors", "adapter_model.bin", "pytorch_model.bin onnx/model.onnx"),
        (
            "unet/diffusion_pytorch_model.fp16.safetensors",
            "unet/diffusion_pytorch_model.fp16.bin",
            "unet/diffusion_pytorch_model.bin vae/diffusion_pytorch_model.fp16.bin model.onnx",
        ),
    ],
    ids=["model", "adapter", "pipeline"],
)
def test_only_the_same_weights_in_another_format_are_left_out(weights, copies, others):
    names = [weights, *copies.split(), *others.split()]
    assert set(repo_files.other_formats(names, "name-7b")) == set(copies.split())


@pytest.mark.parametrize(
    ("options", "needed", "others"),
    [
        (
            {},
            "config.json merges.txt tokenizer.model model-1-of-1.safetensors chat_template.jinja",
            """README.md logo.png consolidated.safetensors model.fp16.safetensors optimizer.pt
            checkpoint-9/model.safetensors onnx/config.json""",
        ),
        (
            {"subfolder": "a"},
            "a/config.json a/odd.safetensors",
            "config.json model.safetensors a/b/model.safetensors",
        ),
        (
            {"variant": "fp16"},
            """model_index.json tokenizer/vocab.json vae/diffusion_pytorch_model.safetensors
            unet/diffusion_pytorch_model.fp16.safetensors""",
            "whole.safetensors unet/diffusion_pytorch_model.safetensors grid.jpg",
        ),
    ],
    ids=["model", "subfolder", "pipeline"],
)
def test_loading_needs_only_some_files(options, needed, others):
    assert repo_files.to_load(needed.split() + others.split(), **options) == sorted(needed.split())
