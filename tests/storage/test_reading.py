"""Reading a URL: what is fetched, what a bad connection does, and what a message may say."""

import contextlib
import io
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch

import unweight
from unweight.files import client
from unweight.files.urls import Url

from samples import gaussian, model_files, read_folder, safetensors_bytes, write_folder

CONTAINER = "GET .*/b/unweight-00001"


@pytest.fixture(params=["s3", "http"])
def root(request, bucket):
    return bucket.url if request.param == "s3" else bucket.web


@pytest.fixture
def url(root, bucket, model, small_requests):
    """A bundle of `model`."""
    unweight.compress(model, model.with_name("local"))
    bucket.upload(model.with_name("local"), "b")
    return f"{root}/b"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(client, "WEB_SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(client, "WEB_ATTEMPTS", 3)
    monkeypatch.setattr("s3fs.S3FileSystem.read_timeout", 0.5)
    monkeypatch.setattr("s3fs.S3FileSystem._cache", {})


def fetched(bucket, name="unweight-0"):
    return [r.sent_bytes for r in bucket.requests if r.method == "GET" and name in r.path]


@pytest.mark.parametrize("fault", ["cut", "stall", "lost", 503])
def test_a_bad_reply_is_retried(bucket, impatient, url, model, fault, tmp_path):
    bucket.fail(CONTAINER, fault, times=2, after=3)
    unweight.decompress(url, tmp_path / "restored")
    assert read_folder(tmp_path / "restored") == read_folder(model)


@pytest.mark.parametrize(
    ("fault", "words", "code"),
    [
        ("cut", "the connection failed", "unavailable"),
        pytest.param("stall", "the connection stalled", "unavailable", marks=pytest.mark.slow),
        (503, "keeps limiting requests", "unavailable"),
        (500, "answers HTTP 500", "unavailable"),
        (403, "access is denied", "denied"),
    ],
)
def test_a_fault_that_lasts_gets_one_line(cli, bucket, impatient, url, fault, words, code):
    bucket.fail(CONTAINER, fault, after=3)
    result = cli("decompress", url, "--json", status=1)
    (line,) = result.stderr.splitlines()
    assert f"{url}/unweight-00001.safetensors: " in line and words in line
    assert f'"code": "{code}"' in result.stdout and not Path("b.restored").exists()


def test_no_access_is_not_taken_for_no_bundle(cli, bucket, url, root):
    assert cli.error("verify", f"{root}/absent").endswith("/absent: no such folder")
    bucket.fail("list-type", 403)
    cli("verify", url)  # It needs no listing.
    bucket.fail("", 403)
    assert "access is denied" in cli.error("verify", url)


def test_a_closed_port_gets_one_line(cli, bucket):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        line = cli.error("inspect", f"http://127.0.0.1:{ours.getsockname()[1]}/b")
    assert "the connection failed" in line


@pytest.mark.parametrize("change", ["other bytes", "shorter", "removed"])
def test_an_object_that_changes_is_an_error(cli, bucket, url, change):
    key = "b/unweight-00001.safetensors"
    stored = bucket.objects("b")["unweight-00001.safetensors"]
    changes = {
        "other bytes": lambda: bucket.put(key, stored[::-1]),
        "shorter": lambda: bucket.put(key, stored[:1000]),
        "removed": lambda: bucket.delete(key),
    }
    bucket.fail(CONTAINER, changes[change], times=1, after=4)
    assert cli.json("decompress", url, status=1)["code"] == "changed"
    assert not Path("b.restored").exists()


def test_a_server_without_ranges_is_named(cli, bucket, model):
    cli("compress", model, "-o", f"{bucket.url}/b")
    bucket.fail("GET /web", "whole")
    assert "does not send ranges" in cli.error("verify", f"{bucket.web}/b")


def test_each_byte_is_fetched_once_and_a_file_fetches_only_its_own(cli, bucket, root, tmp_path):
    def shard(seed):
        return safetensors_bytes({f"t{i}": gaussian(64, 256, seed=seed + i) for i in range(40)})

    files = {"a.safetensors": shard(0), "b.safetensors": shard(100)}
    cli("compress", write_folder(tmp_path / "two", files), "-o", "local")
    bucket.upload(Path("local"), "b")
    size = Path("local/unweight-00001.safetensors").stat().st_size
    cli("verify", f"{root}/b")
    assert size <= sum(fetched(bucket)) < 1.01 * size and len(fetched(bucket)) <= 6
    bucket.requests.clear()
    cli("decompress", f"{root}/b", "--file", "b.safetensors")
    assert read_folder(Path("b.restored")) == {"b.safetensors": files["b.safetensors"]}
    assert sum(fetched(bucket)) < 0.51 * size


def test_an_entry_of_a_synced_store_opens(cli, bucket, root, model, tuned):
    cli("store", "add", "store", model, tuned)
    bucket.upload(Path("store"), "store")
    assert (
        cli.json("verify", f"{root}/store/tuned", tuned)["bases"][0]["path"]
        == f"{root}/store/model"
    )


def test_a_base_that_was_renamed_in_a_bucket_is_found(cli, bucket, model, tuned):
    cli("store", "add", "store", model, tuned)
    Path("store/model").rename("store/renamed")
    cli("verify", bucket.upload(Path("store"), "store") + "/tuned", tuned)


@pytest.mark.parametrize("is_plain", [True, False])
def test_secrets_are_sent_and_never_shown(cli, bucket, model, tuned, is_plain):
    cli("compress", model, "-o", "local")
    bucket.upload(model if is_plain else Path("local"), "a b")
    shown = f"{bucket.web}/a%20b"
    signed = shown.replace("//", "//user:SECRET@") + "?sig=SECRET%2B"
    outputs = [
        cli("compress", tuned, "--base", signed, "-o", "delta", "--json").output,
        cli("verify", "local", "--base", signed).output,
        cli("verify", "delta", "--base", signed, "--json").output,
        cli("compress", model, "-o", signed, status=1).output,
        cli("store", "add", signed, model, status=1).output,
        cli("verify", signed, "--min-reduction", 99, "--json", status=1).output,
        cli("verify", "local", signed, "--json", status=1).output,
        cli("verify", "s3://key:SEC/SECRET@models/b", status=1).output,
        manifest := Path("delta/unweight.json").read_text(),
    ]
    assert f'"url":"{shown}"' in manifest
    assert any(r.query == "sig=SECRET%2B" and "Authorization" in r.headers for r in bucket.requests)
    for fault in (403, 500, "lost"):
        bucket.mend()
        bucket.fail("", fault)
        with pytest.raises(unweight.UnweightError) as raised:
            unweight.verify("delta", base=signed)
        outputs += traceback.format_exception(raised.value)
    assert "SECRET" not in "".join(outputs) + repr(Url.parse(signed))


def test_a_recorded_base_that_is_denied_says_so(cli, bucket, url, tuned):
    cli("compress", tuned, "--base", url, "-o", "away/delta")
    cli("verify", "away/delta", tuned)
    bucket.fail("", 403)
    assert cli.json("verify", "away/delta", status=1)["code"] == "denied"
    bucket.requests.clear()
    cli("verify", "away/delta", "--base", "local")
    assert not bucket.requests


@pytest.mark.parametrize(
    ("scheme", "module", "advice"),
    [("s3", "s3fs", "unweight[s3]"), ("gs", "gcsfs", "gcsfs"), ("az", "adlfs", "adlfs")],
)
def test_a_missing_package_is_named(scheme, module, advice):
    program = f"import sys; sys.modules['{module}'] = None; import unweight.__main__"
    command = [sys.executable, "-c", program, "verify", f"{scheme}://models/b"]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert f"needs the package {module}" in line and advice in line


def test_a_local_path_imports_no_client(model, tmp_path):
    program = (
        "import sys, unweight; unweight.compress('model', 'b'); unweight.decompress('b');"
        "assert not {'fsspec', 'asyncio', 'aiohttp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_after_a_read_can_read(url):
    unweight.verify(url)
    if not (child := os.fork()):
        try:
            os._exit(0 if unweight.verify(url)["ok"] else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("resident", ["palette", "huffman"])
def test_from_pretrained_keeps_no_weights_on_disk(bucket, root, purpose, resident, tmp_path):
    from tiny_models import tiny_model

    dense, ids = tiny_model("llama"), torch.arange(8)[None]
    dense.save_pretrained(tmp_path / "llama")
    unweight.compress(tmp_path / "llama", tmp_path / "local", purpose=purpose)
    bucket.upload(tmp_path / "local", "b")
    query = "?sig=SECRET" * root.startswith("http")
    loaded = unweight.from_pretrained(f"{root}/b{query}", resident, exact=True)
    assert torch.equal(loaded(ids).logits.view(torch.int16), dense(ids).logits.view(torch.int16))
    assert loaded.name_or_path == f"{root}/b"
    size = (tmp_path / "local" / "unweight-00001.safetensors").stat().st_size
    assert sum(fetched(bucket)) < 1.01 * size and len(fetched(bucket)) < len(dense.state_dict())
    cached = {path.name for path in (tmp_path / "cache").rglob("*") if path.is_file()}
    assert cached == {"config.json", "generation_config.json"}


def test_a_side_file_is_checked_in_the_bucket_and_in_the_cache(bucket, url, tmp_path):
    unweight.iter_tensors(url)
    (config,) = (tmp_path / "cache").rglob("config.json")
    config.write_text("spoiled")
    unweight.iter_tensors(url)
    assert config.read_bytes() == model_files()["config.json"]
    config.unlink()
    bucket.put("b/config.json", model_files()["config.json"].upper())
    with pytest.raises(unweight.UnweightError, match="was changed or damaged"):
        unweight.iter_tensors(url)
    assert not config.exists()


def test_load_model_fills_a_module(bucket, tmp_path):
    dense = torch.nn.Sequential(torch.nn.Linear(256, 256, dtype=torch.bfloat16))
    step = unweight.WeightSender(f"{bucket.url}/steps").send(dense.state_dict())
    empty = torch.nn.Sequential(torch.nn.Linear(256, 256, device="meta"))
    loaded, x = unweight.load_model(empty, step, exact=True), torch.randn(2, 256).bfloat16()
    assert torch.equal(loaded(x).view(torch.int16), dense(x).view(torch.int16))


def test_a_long_transfer_shows_progress_on_a_terminal(bucket, url, monkeypatch):
    from huggingface_hub.utils import enable_progress_bars

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    enable_progress_bars()
    monkeypatch.setattr("unweight.files.progress.BAR_DELAY_SECONDS", 0)
    with contextlib.redirect_stderr(Terminal()) as terminal:
        list(unweight.iter_tensors(url))
        unweight.verify(url)
    assert "Fetching" in terminal.getvalue() and "Verifying" in terminal.getvalue()


@pytest.mark.slow
def test_generate_takes_a_url(cli, bucket, real_model):
    cli("compress", real_model, "-o", "local")
    url = bucket.upload(Path("local"), "b")
    prompt = "Hello", "--max-new-tokens", 4, "--temperature", 0
    assert cli("generate", url, *prompt).stdout == cli("generate", "local", *prompt).stdout


@pytest.mark.slow
def test_a_process_that_ends_with_requests_in_flight_prints_one_line(bucket, url):
    program = "import unweight.files.read_ahead as r; r.REQUEST_BYTES = 100_000"
    command = [sys.executable, "-c", f"{program}; import unweight.__main__", "verify", url]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
    bucket.fail(CONTAINER + r".* bytes=\d{1,4}-\d{6}$", 403)  # The first weights.
    bucket.fail(CONTAINER + r".* bytes=[5-9]\d{5}-", "stall")
    printed = subprocess.run(command, capture_output=True, text=True).stderr
    assert "access is denied" in printed and printed.count("\n") == 1, printed
