"""Writing to a bucket, when a connection fails, a run is killed, or another writer comes."""

import contextlib
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import unweight

from samples import model_files, read_folder, safetensors_bytes, write_folder

PUT_CONTAINER, PUT_MANIFEST = "PUT .*unweight-0", r"PUT .*unweight\.json"


@pytest.fixture
def url(bucket):
    return f"{bucket.url}/b"


@pytest.fixture
def other(tmp_path):
    return write_folder(tmp_path / "other", model_files(seed=1))


def changes(bucket):
    made = (r for r in bucket.requests if r.method in ("PUT", "POST", "DELETE"))
    return [f"{r.method} {r.path.rpartition('/')[2]}" for r in made]


def test_the_manifest_goes_last_and_old_weights_after_it(bucket, url, model, other):
    unweight.compress(model, url)
    bucket.requests.clear()
    unweight.compress(other, url, force=True)
    assert changes(bucket) == [
        "PUT unweight-00002.safetensors",
        "PUT config.json",
        "PUT unweight.json",
        "DELETE unweight-00001.safetensors",
    ]


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A model of five parts of an upload."""
    monkeypatch.setattr("unweight.files.remote.PART_BYTES", 5 << 20)
    noise = np.random.default_rng(0).integers(1 << 16, size=11 << 20, dtype=np.uint16)
    return write_folder(tmp_path / "large", {"model.safetensors": safetensors_bytes({"a": noise})})


def test_it_uploads_as_it_encodes(bucket, url, large):
    from unweight.archive import commands
    from unweight.bundle.presets import Preset

    done, at_first_part = [], []
    bucket.fail("partNumber=1", lambda: at_first_part.append(sum(done)))
    bucket.fail("partNumber=2", 503, times=1)
    bars = contextlib.nullcontext(lambda label, total: done.append)
    commands.compress(str(large), url, Preset(), bars=lambda: bars)
    assert at_first_part[0] < 18 << 20
    unweight.verify(url, large)


def test_a_failed_upload_leaves_nothing(cli, bucket, url, large):
    bucket.fail("partNumber=2", 500)
    assert "answers HTTP 500" in cli.error("compress", large, "-o", url)
    assert not bucket.objects("b") and not bucket.unfinished_uploads


@pytest.mark.parametrize("request_", [PUT_CONTAINER, "GET .*unweight-00002", "PUT .*config"])
def test_a_failure_keeps_the_old_bundle(cli, bucket, url, model, other, request_):
    cli("compress", model, "-o", url)
    before = bucket.objects("b")
    bucket.fail(request_, 403)
    assert "access is denied" in cli.error("compress", other, "-o", url, "--force")
    assert bucket.objects("b") == before


def test_what_the_bucket_spoils_is_never_named(cli, bucket, url, model):
    def spoil():
        stored = bucket.objects("b")["unweight-00001.safetensors"]
        bucket.put("b/unweight-00001.safetensors", stored[:-9000] + bytes(9000))

    bucket.fail("HEAD .*unweight-00001", spoil, times=1)
    assert "did not read back" in cli.error("compress", model, "-o", url)
    assert not bucket.objects("b")


@pytest.mark.parametrize("force", [False, True])
def test_a_lost_reply_to_the_manifest_loses_nothing(bucket, url, model, other, force):
    if force:
        unweight.compress(other, url)
    bucket.fail(PUT_MANIFEST, "lost", times=1)
    unweight.compress(model, url, force=force)
    unweight.verify(url, model)


@pytest.mark.slow
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("moment", ["GET .*unweight-0", PUT_MANIFEST, r"GET .*unweight\.json"])
def test_after_a_kill_the_next_run_mends_it(bucket, url, model, other, moment, force):
    if force:
        unweight.compress(other, url)
    has_begun, has_come, is_dead = threading.Event(), threading.Event(), threading.Event()

    def wait_for_the_kill():
        if has_begun.is_set() and not is_dead.is_set():
            has_come.set()
            is_dead.wait()
            return "dropped"

    is_committed = moment == r"GET .*unweight\.json"
    bucket.fail(PUT_MANIFEST if is_committed else PUT_CONTAINER, has_begun.set)
    bucket.fail(moment, wait_for_the_kill)
    command = [sys.executable, "-m", "unweight", "compress", model, "-o", url, "--force"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(model.parent)}) as process:
        assert has_come.wait(60)
        process.kill()
    is_dead.set()
    if force or is_committed:
        unweight.verify(url, model if is_committed else other)
    else:
        with pytest.raises(unweight.UnweightError, match=r"unweight\.json: is missing"):
            unweight.verify(url)
    unweight.compress(model, url, force=force or is_committed)
    unweight.verify(url, model)
    assert len(bucket.objects("b")) == 3


def test_only_a_killed_runs_files_are_replaced_without_force(cli, bucket, url, model):
    bucket.put("b/config.json", b"mine")
    assert "already exists" in cli.error("compress", model, "-o", url)
    bucket.put("b/unweight-00001.safetensors", b"left")
    cli("compress", model, "-o", url)
    assert sorted(bucket.objects("b")) == [
        "config.json",
        "unweight-00002.safetensors",
        "unweight.json",
    ]


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("moment", [PUT_CONTAINER, "GET .*unweight-0", PUT_MANIFEST])
def test_of_two_writers_one_wins_whole(bucket, url, model, other, moment, force):
    if force:
        unweight.compress(model, url, purpose="archive")
    bucket.fail(moment, lambda: unweight.compress(other, url, force=force), times=1)
    with pytest.raises(unweight.UnweightError) as raised:
        unweight.compress(model, url, force=force)
    assert raised.value.code == "busy"
    unweight.verify(url, other)
    assert len(bucket.objects("b")) == 3


def test_a_delta_of_a_local_base_names_no_local_path(cli, bucket, url, model, tuned):
    assert "give its readers --base" in cli("compress", tuned, "--base", model, "-o", url).stderr
    assert b'"relative":"../model"' in bucket.objects("b")["unweight.json"]
    cli("verify", url, tuned, "--base", model)
    bucket.upload(model, "model")
    cli("verify", url, tuned)


def test_what_cannot_be_written_is_refused(cli, bucket, url, model, tmp_path):
    before = read_folder(tmp_path)
    assert "can only be read" in cli.error("compress", model, "-o", f"{bucket.web}/b")
    assert "no such file, folder or bucket" in cli.error("compress", model, "-o", "s3://absent/b")
    assert "is a URL" in cli.error("store", "add", url, model)
    assert "is a URL" in cli.error("store", "remove", url, "entry")
    with pytest.raises(unweight.UnweightError, match="can only be read"):
        unweight.WeightSender(f"{bucket.web}/steps")
    assert read_folder(tmp_path) == before and not bucket.objects("b")


def test_a_receiver_fetches_each_step_once(bucket):
    sender, receiver = unweight.WeightSender(f"{bucket.url}/steps"), unweight.WeightReceiver()
    weights = {"a": torch.randn(512, 512).bfloat16()}
    for _ in range(2):
        weights["a"][0] += 1
        step = sender.send(weights)
        bucket.requests.clear()
        assert torch.equal(receiver.receive(step)["a"], weights["a"])
        stored = sum(map(len, bucket.objects(step.removeprefix(f"{bucket.url}/")).values()))
        fetched = sum(r.sent_bytes for r in bucket.requests if "/unweight" in r.path)
        assert stored <= fetched < stored + 1000


def test_a_failed_step_changes_no_receiver_and_the_next_is_whole(bucket):
    sender, receiver = unweight.WeightSender(f"{bucket.url}/steps"), unweight.WeightReceiver()
    weights = {"a": torch.randn(64, 64).bfloat16()}
    receiver.receive(sender.send(weights))
    weights["a"][0] += 1
    second = sender.send(weights)
    bucket.fail("GET .*step-000002/unweight-0", "cut")
    with pytest.raises(unweight.UnweightError, match="connection failed"):
        receiver.receive(second)
    bucket.mend()
    assert torch.equal(receiver.receive(second)["a"], weights["a"])
    bucket.fail(PUT_CONTAINER, 403, times=1)
    with pytest.raises(unweight.UnweightError, match="denied"):
        sender.send(weights)
    assert unweight.verify(sender.send(weights))["base"] is None
