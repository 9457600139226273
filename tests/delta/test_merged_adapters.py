"""Deltas whose matrices have low-rank terms."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl

import unweight
from unweight.archive.compress import compress
from unweight.bundle.presets import Preset
from unweight.checkpoint import hub
from unweight.checkpoint.folder import open_model
from unweight.codec.casts import WIDTHS, cast
from unweight.codec.chunks import checksum
from unweight.delta.chain import open_base
from unweight.lowrank import product

from adapters import adapter, merged, rounded
from samples import (
    ATTENTION,
    MLP,
    as_bytes,
    edit_manifest,
    fine_tuned,
    flip_bit,
    gaussian,
    model_tensors,
    read_folder,
    safetensors_bytes,
    widened,
    write_folder,
)

BASE = model_tensors()
MERGED = BASE | {ATTENTION: merged(BASE[ATTENTION], 2), MLP: merged(BASE[MLP], 8)}
CONTAINER = Path("delta/unweight-00001.safetensors")


def write(name, tensors):
    return write_folder(Path(name), {"model.safetensors": safetensors_bytes(tensors)})


def listed(cli, bundle, key="ranks"):
    tensors = cli.json("inspect", bundle, "--tensors")["tensor_list"]
    return {tensor["name"]: tensor[key] for tensor in tensors if tensor[key]}


def round_trip(cli, base, tensors):
    """Write `delta`, restore it, and return its size as a share of the model's."""
    write("base", base)
    report = cli.json("compress", write("tuned", tensors), "--base", "base", "-o", "delta")
    cli("decompress", "delta", "-o", "restored")
    assert read_folder(Path("restored")) == read_folder(Path("tuned"))
    return report["bundle_bytes"] / report["source_bytes"]


@pytest.fixture
def delta(cli):
    return round_trip(cli, BASE, MERGED)


def test_inspect_shows_the_ranks(cli, delta):
    assert delta < 0.035 and listed(cli, "delta") == {ATTENTION: [2], MLP: [8]}
    assert cli.json("inspect", "delta")["roles"]["mlp"]["ranks"] == [8]
    assert cli("inspect", "delta", "--tensors").stdout.count(", rank 8") == 2


def test_the_bytes_depend_on_no_thread_count(cli, delta):
    for threads in (1, 3):
        cli("compress", "tuned", "--base", "base", "-o", threads, "--threads", threads)
        assert read_folder(Path(str(threads))) == read_folder(Path("delta"))


def test_blas_has_one_thread_for_as_long_as_it_takes(cli, monkeypatch):
    controller, seen = threadpoolctl.ThreadpoolController().select(user_api="blas"), set()
    if not controller.info():
        pytest.skip("this BLAS has no threads to set")

    def counts():
        return {library["num_threads"] for library in controller.info()}

    def step(*arguments, stock=product.step):
        seen.update(counts())
        return stock(*arguments)

    monkeypatch.setattr(product, "step", step)
    cli("store", "add", "s", write("base", BASE))
    with controller.limit(limits=2):
        before = counts()
        unweight.compress(write("tuned", MERGED), "delta", base="s")
        assert (seen, counts()) == ({1}, before)


def test_a_fine_tune_gets_no_terms(cli):
    round_trip(cli, BASE, {name: fine_tuned(bits) for name, bits in BASE.items()})
    assert listed(cli, "delta") == {}


@pytest.mark.parametrize("dtype", WIDTHS)
def test_each_expert_has_its_own_rank(cli, dtype):
    base = widened(gaussian(5, 300, 500))
    tuned = base.copy()
    for expert, rank in ((0, 3), (1, 5), (4, 1)):
        tuned[expert] += adapter(base.shape[1:], rank)
    tuned[3] = widened(fine_tuned(gaussian(300, 500)))
    round_trip(cli, *({"experts": (dtype, rounded(stack, dtype))} for stack in (base, tuned)))
    assert listed(cli, "delta") == {"experts": [3, 5, 1]}
    assert "ranks 1 to 5" in cli("inspect", "delta").stdout


def test_a_convolution(cli):
    base = gaussian(256, 288)
    pair = ({"conv": bits.reshape(256, 32, 3, 3)} for bits in (base, merged(base, 4)))
    assert round_trip(cli, *pair) < 0.05 and listed(cli, "delta") == {"conv": [4]}


@pytest.mark.parametrize("is_cast_first", [True, False])
@pytest.mark.parametrize(("base_type", "dtype"), list(itertools.permutations(WIDTHS, 2)))
def test_across_types(cli, base_type, dtype, is_cast_first):
    base = rounded(np.random.default_rng(0).normal(0, 0.02, (2, 400, 500)), base_type)
    values = cast(as_bytes(base), base_type, "F32").view(np.float32).reshape(base.shape)
    if is_cast_first:
        values = cast(as_bytes(rounded(values, dtype)), dtype, "F32").view("f").reshape(base.shape)
    tuned = rounded(values + adapter(base.shape, 4), dtype)
    share = round_trip(cli, {"w": (base_type, base)}, {"w": (dtype, tuned)})
    assert listed(cli, "delta") == {"w": [4, 4]} and share < (0.11 if dtype == "F32" else 0.035)


def test_odd_values_come_back(cli):
    odd = [0x7FC0, 0xFFC1, 0x7F80, 0xFF80, 0x7F7F, 0x8000, 0, 1]
    base, tuned = BASE[MLP].copy(), MERGED[MLP].copy()
    base[500, :64], tuned[500, :64] = zip(*itertools.product(odd, odd), strict=True)
    assert round_trip(cli, {MLP: base}, {MLP: tuned}) < 0.04


def test_a_merge_on_top_of_an_earlier_one(cli, delta):
    write("again", MERGED | {MLP: merged(MERGED[MLP], 4, seed=1)})
    for base, rank in (("delta", 4), ("base", 12)):
        cli("compress", "again", "--base", base, "-o", rank)
        cli("verify", rank, "again")
        assert listed(cli, rank)[MLP] == [rank]


def test_chunks_that_differ_only_in_their_terms(cli):
    """Both have the same base bytes, and are just what their terms predict."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (2, 2, 256))
    tuned = {f"w{i}": rounded(4.5 + np.outer(*pair) / 32, "BF16") for i, pair in enumerate(signs)}
    round_trip(cli, {name: np.full_like(bits, 0x4090) for name, bits in tuned.items()}, tuned)
    assert listed(cli, "delta", "encodings") == {"w0": ["same"], "w1": ["same"]}
    base = open_base(hub.locate(Path("delta")))
    (file,) = base.files.values()
    for segment in file.segments[1:]:
        assert np.array_equal(
            file.open().read(segment.offset, 512), as_bytes(tuned[segment.label][0])
        )


def test_two_adapters_of_one_base_both_attach_to_it(cli):
    """As plain deltas, the second would be nearer to the first."""
    first = adapter(BASE[MLP].shape, 4)
    second = first + adapter(first.shape, 4, 0.0005, seed=1)
    write("base", BASE)
    for name, update in (("first", first), ("second", second)):
        write(name, BASE | {MLP: rounded(widened(BASE[MLP]) + update, "BF16")})
    entries = cli.json("store", "add", "s", "base", "first", "second")["entries"]
    assert [entry["base"] for entry in entries] == [None, "base", "base"]
    assert listed(cli, "s/second") == {MLP: [8]}
    cli("store", "remove", "s", "base")
    cli("verify", "s/second", "second")


def test_fitting_shows_progress(cli):
    model = open_model(hub.locate(write("tuned", {MLP: MERGED[MLP]})))
    base, stages = open_base(hub.locate(write("base", BASE))), {}

    def progress(label, total_bytes):
        return stages.setdefault(label, [-total_bytes]).append

    compress(model, Path("delta"), Preset("archive"), progress=progress, base=base)
    # It has two chunks.
    assert sum(stages["Compressing"]) == 0 and np.count_nonzero(stages["Compressing"]) > 8


def test_a_base_that_differs_by_one_bit_is_refused(cli, delta):
    flip_bit(Path("base/model.safetensors"), 600_000)
    for arguments in (["verify", "delta"], ["decompress", "delta", "-o", "out"]):
        assert f"its tensor {MLP} differs" in cli.error(*arguments)
    assert not Path("out").exists()


def first_term():
    """Its entry in the manifest, and its offset in the container."""
    offset = 128
    for blob in json.loads(Path("delta/unweight.json").read_bytes())["blobs"]:
        if "terms" in blob:
            return blob["terms"][0], offset
        offset += sum(chunk[2] for chunk in blob["chunks"])


def edit_blob(edit, number=0):
    edit_manifest(
        Path("delta"), lambda body: edit([b for b in body["blobs"] if "terms" in b][number])
    )


def test_a_damaged_term_is_named(cli, delta):
    entry, offset = first_term()
    flip_bit(CONTAINER, offset + entry[5] - 1)
    assert f"the low-rank term of {ATTENTION} fails its checksum" in cli.error("verify", "delta")


@pytest.mark.parametrize(("change", "cause"), [(-120, "exponent out of range"), (-1, "does not")])
def test_a_crafted_factor_is_refused(cli, delta, change, cause):
    (entry, offset), data = first_term(), bytearray(CONTAINER.read_bytes())
    data[offset + 2] += change  # The first exponent.
    CONTAINER.write_bytes(data)
    crafted = f"{checksum(bytes(data[offset:][: entry[5]])):016x}"
    edit_blob(lambda blob: blob["terms"][0].__setitem__(6, crafted))
    assert cause in cli.error("decompress", "delta", "-o", "out") and not Path("out").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({4: 0}, "out of range"),
        ({4: 257}, "rank is too great"),
        ({4: 1 << 62}, "rank is too great"),
        ({2: 1 << 40, 3: 1 << 40}, "rank is too great"),
        ({4: 256}, "a term has the wrong size"),
        ({5: 1 << 30}, "a term has the wrong size"),
        ({1: "F64"}, "a text is malformed"),
        ({1: "F32"}, "does not fit its blob"),
        ({0: 2}, "does not fit its blob"),
        ({2: 1099}, "cuts a chunk"),
        ({0: 1024, 2: 1099}, "cuts a chunk"),
        ({7: "F32"}, "a term is malformed"),
    ],
)
def test_a_crafted_entry_is_refused(cli, delta, changes, cause):
    def edit(blob):
        blob["terms"] = [list((dict(enumerate(blob["terms"][0])) | changes).values())]

    edit_blob(edit, 1)
    assert cause in cli.error("inspect", "delta")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda blob: blob["terms"].append(blob["terms"][0]), "does not fit its blob"),
        (lambda blob: blob.update(base=[blob["base"][0][2]]), "not of one tensor"),
        (lambda blob: blob.update(chunks=[["raw", *blob["chunks"][0][1:4]]]), "a term is unused"),
    ],
)
def test_a_term_must_serve_one_matrix(cli, delta, edit, cause):
    edit_blob(edit)
    assert cause in cli.error("inspect", "delta")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("module.", ""), ("", "_orig_mod."), ("_orig_mod.module.", "module."), ("net.", "ema.")],
)
def test_a_prefix_on_every_name_does_not_hide_the_base(cli, ours, theirs):
    base = {theirs + name: bits for name, bits in BASE.items()} | {f"{theirs}head": gaussian(9)}
    assert round_trip(cli, base, {ours + name: bits for name, bits in MERGED.items()}) < 0.035


def test_a_store_finds_the_base_of_a_wrapped_model_among_many(cli):
    for seed in range(8):
        cli("store", "add", "s", write(f"m{seed}", {"w": gaussian(128, 128, seed=seed)}))
    write("wrapped", {"module.w": merged(gaussian(128, 128), 2)})
    assert cli.json("store", "add", "s", "wrapped")["entries"][0]["base"] == "m0"
