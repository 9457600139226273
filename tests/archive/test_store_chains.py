"""Every reader of a store sees the same chains, and its work grows in proportion to the store."""

import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner

from unweight.archive import sources, store
from unweight.bundle import manifest
from unweight.bundle.chunks import StoredChunk
from unweight.checkpoint import hub
from unweight.cli import main
from unweight.delta.chain import chain_of, open_bundle
from unweight.files import local
from unweight.files.progress import silent

from samples import (
    as_format_3,
    flip_bit,
    gaussian,
    read_folder,
    safetensors_bytes,
    stepped,
    write_folder,
)

CONTAINER = "unweight-00001.safetensors"


def files_of(tensors):
    """A model with a file for each tensor, so that relatives share whole files."""
    return {f"{name}.safetensors": safetensors_bytes({name: t}) for name, t in tensors.items()}


def add(opened, name, tensors):
    shutil.rmtree("model", ignore_errors=True)
    location = hub.locate(write_folder(Path("model"), files_of(tensors)))
    return opened.add(sources.open_source(location, opened.folder, None), name, silent)


def listed_chains(cli, folder="s"):
    bases = {entry["name"]: entry["base"] for entry in cli.json("store", "list", folder)["entries"]}

    def chain(name):
        return [bases[name], *chain(bases[name])] if bases[name] else []

    return {name: chain(name) for name in bases}


def check_readers_agree(cli, models):
    """`list` and a plain reader see the same chain for each entry. Returns their lengths."""
    chains = listed_chains(cli)
    assert chains.keys() == models.keys()
    for name, tensors in models.items():
        bundle = open_bundle(hub.locate(f"s/{name}"), on_damage="stop")
        read = {f.path: b"".join(p.tobytes() for p in bundle.stream(f)) for f in bundle.files}
        assert read == files_of(tensors)
        chain = chain_of(bundle)
        assert [base.name for base in (chain.bases() if chain else [])] == chains[name]
    if models:
        cli("store", "verify", "s")
    return {name: len(chain) for name, chain in chains.items()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_stores_of_models_that_share_files(cli, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(store, "MAX_LINKS", 3)
    rng, models, depths, folder = random.Random(seed), {}, {}, tmp_path / "s"
    for turn in range(40):
        names, verb = sorted(models), rng.random()
        free = [name for name in "abcdefghijkl" if name not in models]
        with store.writing(folder, create=True) as opened:
            if free and (verb < 0.45 or len(names) < 3):
                parent = models[rng.choice(names)] if names else {}
                tensors = {}
                for part in ("body", "head"):
                    fresh = gaussian(66, 66, seed=rng.randrange(1000))
                    old = parent.get(part, fresh)
                    tensors[part] = rng.choice([old, old, stepped(old, 0.1, turn), fresh])
                models[name := rng.choice(free)] = tensors
                assert add(opened, name, tensors) == "added"
            elif verb < 0.55:
                flip_bit(folder / (name := rng.choice(names)) / CONTAINER, rng.choice([-20, 140]))
                assert add(opened, name, models[name]) == "repaired"
                del depths[name]
            elif verb < 0.7:
                opened.remove(leaving := rng.sample(names, rng.choice([1, 2])), silent)
                models, depths = {n: models[n] for n in names if n not in leaving}, {}
            elif verb < 0.78:
                as_format_3(folder / rng.choice(names), with_digests=rng.random() < 0.5)
                depths = {}
            else:
                a, b = rng.sample(names, 2) if verb < 0.9 or not free else (names[0], free[0])
                for old, new in ((a, "spare"), (b, a), ("spare", b)):
                    if (folder / old).exists():
                        (folder / old).rename(folder / new)
                models, depths = {{a: b, b: a}.get(n, n): t for n, t in models.items()}, {}
        before, depths = depths, check_readers_agree(cli, models)
        assert all(depths[name] <= depth for name, depth in before.items())


def test_a_new_entry_under_an_old_name_does_not_lengthen_a_chain(cli, tmp_path):
    body, head = gaussian(99, 99), gaussian(99, 99, seed=1)
    models = {"root": {"body": body}, "child": {"body": body, "head": head}}
    with store.writing(tmp_path / "s", create=True) as opened:
        for name, tensors in models.items():
            add(opened, name, tensors)
    os.rename("s/root", "s/renamed")
    models |= {"renamed": models["root"], "root": {"body": body, "head": stepped(head, 0.1)}}
    with store.writing(tmp_path / "s") as opened:
        add(opened, "root", models["root"])
    assert check_readers_agree(cli, models)["child"] == 1


def test_damage_to_another_entry_under_the_recorded_name_does_not_matter(cli, tmp_path):
    body = gaussian(99, 99)
    models = {"root": body, "child": stepped(body, 0.1), "other": gaussian(99, 99, seed=1)}
    with store.writing(tmp_path / "s", create=True) as opened:
        for name, bits in models.items():
            add(opened, name, {"body": bits})
    os.rename("s/root", "s/renamed")
    os.rename("s/other", "s/root")
    flip_bit(tmp_path / "s/root" / CONTAINER, -2000)
    assert cli.json("verify", "s/child")["bases"][0]["path"].endswith("renamed")
    shutil.rmtree("s/renamed")
    flip_bit(tmp_path / "s/root/unweight.json", 99)
    os.rename("s/root", "s/z")
    assert "which is missing, unless it is" in cli.error("verify", "s/child")


@pytest.fixture(scope="module", params=["relatives", "one shared file"])
def stores(request, tmp_path_factory):
    """Stores of 50 and of 200 entries, in two families."""
    folder, rng, count = tmp_path_factory.mktemp("stores"), random.Random(0), 50
    models = [{"body": gaussian(66, 66, seed=seed)} for seed in (0, 1)]
    with pytest.MonkeyPatch.context() as patch, store.writing(folder / "large", True) as opened:
        patch.chdir(folder)
        patch.setattr("unweight.system.sync", lambda path: None)
        patch.setattr("unweight.delta.choice.MAX_CANDIDATES", 1)
        for i in range(4 * count):
            if i > 1 and request.param == "relatives":
                models.append({"body": stepped(rng.choice(models)["body"], 0.1, i)})
            elif i > 1:
                models.append(models[i % 2] | {"head": gaussian(66, 66, seed=i)})
            add(opened, f"m{i:03}", models[i])
            if i == count - 1:
                shutil.copytree("large", "small", ignore=shutil.ignore_patterns(".*"))
    return folder


HARM = {
    "intact": lambda root: None,
    "a flipped bit": lambda root: flip_bit(root / CONTAINER, -2000),
    "a damaged manifest": lambda root: flip_bit(root / "unweight.json", 99),
    "a missing root": shutil.rmtree,
    "a renamed root": lambda root: root.rename(root.with_name("z")),
}


def counted(monkeypatch, work):
    """How many files `work` opens, manifests it parses and chunks it decodes."""
    counts = Counter()
    with monkeypatch.context() as patch:
        for owner, name in (
            (local.InputFile, "__init__"),
            (manifest, "parse_manifest"),
            (StoredChunk, "decode"),
        ):
            real = getattr(owner, name)
            patch.setattr(owner, name, lambda *a, f=real, n=name: counts.update([n]) or f(*a))
        work()
    return counts


def assert_proportional(small, large):
    # Chains are a little longer in the larger store.
    assert small["parse_manifest"] and all(large[key] <= 5.5 * max(small[key], 50) for key in large)


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARM)
def test_list_and_verify_grow_with_the_store(cli, stores, tmp_path, monkeypatch, harm):
    def work(size):
        HARM[harm](shutil.copytree(stores / size, tmp_path / size) / "m000")
        is_whole = harm in ("intact", "a renamed root")

        def commands():
            cli("store", "list", size)
            report = cli.json("store", "verify", size, status=0 if is_whole else 1)
            errors = {entry["name"]: entry["error"] for entry in report["entries"]}
            assert not errors["m001"] and is_whole == (not any(errors.values()))
            assert all("m000" in error for error in errors.values() if error)

        return counted(monkeypatch, commands)

    assert_proportional(work("small"), work("large"))


@pytest.mark.slow
def test_removing_half_grows_with_the_store(cli, stores, tmp_path, monkeypatch):
    monkeypatch.setattr("unweight.system.sync", lambda path: None)

    def work(size):
        names = sorted(os.listdir(shutil.copytree(stores / size, tmp_path / size)))
        older = names[: len(names) // 2]
        said = []
        counts = counted(
            monkeypatch, lambda: said.append(cli.json("store", "remove", size, *older))
        )
        cli("store", "verify", size)
        assert max(map(len, listed_chains(cli, size).values())) <= store.MAX_LINKS
        return {key: count / len(said[0]["rewritten"]) for key, count in counts.items()}

    small, large = work("small"), work("large")
    assert all(large[key] < 2 * small[key] for key in small)  # For each entry that is rewritten.


def test_a_folder_with_no_entries_does_not_verify(cli, tmp_path):
    write_folder(tmp_path / "backup", {".hidden": b""})
    (tmp_path / "backup/lost+found").mkdir()
    assert "backup: holds no entries" in cli.error("store", "verify", "backup")
    assert cli.json("store", "list", "backup")["entries"] == []


@pytest.mark.parametrize(
    "command", ["decompress s/c -o out", "verify s/c", "store verify s", "store list s"]
)
@pytest.mark.parametrize("leaving", "ab")
def test_a_reader_that_overlaps_a_removal_blames_nothing(
    cli, tmp_path, monkeypatch, command, leaving
):
    """The removal runs just before each of the files that the reader opens, in turn."""
    bits = gaussian(66, 66)
    with store.writing(tmp_path / "start", create=True) as opened:
        for seed, name in enumerate("abc"):
            add(opened, name, {"body": (bits := stepped(bits, 0.1, seed))})
    monkeypatch.setattr("unweight.system.sync", lambda path: None)
    real_open, countdown = local.Folder.open, [0]

    def open_after_removal(folder, name):
        countdown[0] -= 1
        if countdown[0] == 0:
            with store.writing(tmp_path / "s") as opened:
                opened.remove([leaving], silent)
        return real_open(folder, name)

    monkeypatch.setattr(local.Folder, "open", open_after_removal)
    for turn in range(1, 99):
        for old in ("s", "out"):
            shutil.rmtree(old, ignore_errors=True)
        shutil.copytree("start", "s")
        countdown[0] = turn
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        if result.exit_code or result.stderr:
            assert "store" not in command and "run this again" in result.stderr, turn
        elif "out" in command:
            assert read_folder(tmp_path / "out") == files_of({"body": bits})
        if countdown[0] > 0:
            break
    assert 3 < turn < 98
