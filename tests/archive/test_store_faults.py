"""A store under kills, full disks and moves. It forks, so it runs in a process with no threads."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from unweight import UnweightError, system
from unweight.archive import sources, store
from unweight.checkpoint import hub
from unweight.delta.chain import open_entry
from unweight.files.progress import silent

from samples import gaussian, safetensors_bytes, stepped, write_folder

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")]


def stopped(action, stop, fault):
    """Run `action` in a child, with a fault at its `stop`th change to the disk. Did that come?"""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 7, -signal.SIGKILL), "an exception escaped"
        return status != 7
    events, status = itertools.count(1), 9

    def hook(event, args):
        is_write = event == "open" and "unweight-" in str(args[0]) and args[2] & os.O_CREAT
        is_change = is_write or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if (is_change or event == "os.exchange") and next(events) == stop:
            if fault == "full disk":
                raise OSError(errno.ENOSPC, "No space left on device")
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(hook)
        try:
            action()
        except (UnweightError, OSError):
            if next(events) <= stop:
                raise
        status = 0 if next(events) > stop else 7
    finally:
        if status == 9:
            sys.excepthook(*sys.exc_info())
        os._exit(status)


def set_swapping(swaps, exchange=system.exchange):
    system.exchange = lambda a, b: sys.audit("os.exchange") or (swaps and exchange(a, b))


def add(folder, name, bits):
    shutil.rmtree("model", ignore_errors=True)
    model = write_folder(Path("model"), {"model.safetensors": safetensors_bytes({"w": bits})})
    with store.writing(folder, create=True) as opened:
        opened.add(sources.open_source(hub.locate(model), folder, None), name, silent)


def remove(folder, names):
    with store.writing(folder) as opened:
        opened.remove(names, silent)


def check(folder, models, doubtful=()):
    """Each model is restored, or is wholly gone if it is `doubtful`. Returns the rest."""
    opened = store.reading(folder)
    assert set(models) - set(doubtful) <= set(os.listdir(folder)) <= set(models)
    for name, entry in opened.entries.items():
        bundle = open_entry(opened.catalog, entry, "stop")
        data = b"".join(part.tobytes() for part in bundle.stream(bundle.files[0]))
        assert data == safetensors_bytes({"w": models[name]})
        assert opened.catalog.depth(entry) <= store.MAX_LINKS
    return {name: models[name] for name in opened.entries}


def every_stop(fault, swaps):
    set_swapping(swaps)
    models = {"a": gaussian(70, 70)}
    for seed, (name, parent) in enumerate(("ba", "cb", "db", "ec")):
        models[name] = stepped(models[parent], 0.2, seed)
    for name, bits in models.items():
        add(Path("start"), name, bits)
    for stop in itertools.count(1):
        folder = Path(shutil.copytree("start", str(stop)))
        if not stopped(lambda folder=folder: remove(folder, ["b", "c"]), stop, fault):
            break
        check(folder, models, "bc")
    assert stop > 25 and set(check(folder, models, "bc")) == set("ade")


def random_history(seed):
    rng, folder, models = random.Random(seed), Path("store"), {}
    store.MAX_LINKS = 3  # So that it is often reached.
    folder.mkdir()
    for turn in range(40):
        set_swapping(rng.random() < 0.5)
        names, stop = sorted(models), rng.choice([rng.randrange(1, 25), 9999])
        fault, verb = rng.choice(["kill", "full disk"]), rng.random()
        if verb < 0.5 or len(names) < 3:
            bits = models[rng.choice(names[-3:])] if names else None
            if bits is None or rng.random() < 0.1:
                bits = gaussian(70, 70, seed=turn)
            models[name := f"m{turn:02}"] = bits = stepped(bits, rng.choice([0, 0.1, 0.3]), turn)
            action, changed = (lambda f=folder, n=name, b=bits: add(f, n, b)), [name]
        elif verb < 0.8:
            changed = rng.sample(names, rng.choice([1, 1, 2]))
            action = lambda f=folder, n=changed: remove(f, n)  # noqa: E731
        else:
            a, b = rng.sample(names, 2)
            for old, new in ((a, "spare"), (b, a), ("spare", b)):
                (folder / old).rename(folder / new)
            models[a], models[b] = models[b], models[a]
            action, changed = (lambda: None), []
        was_stopped = stopped(action, stop, fault)
        if rng.random() < 0.3:  # With whatever a kill has left in it.
            folder = folder.rename(f"store{turn}")
        left = check(folder, models, changed)
        if not was_stopped:
            assert all((name in left) != (name in names) for name in changed)
        models = left


def run_apart(tmp_path, call):
    script = f"from test_store_faults import *; {call}"
    paths = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    environment = os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.parametrize(
    ("fault", "swaps"), [("kill", True), ("kill", False), ("full disk", False)]
)
def test_remove_loses_nothing_wherever_it_stops(tmp_path, fault, swaps):
    run_apart(tmp_path, f"every_stop({fault!r}, {swaps})")


@pytest.mark.parametrize("seed", range(3))
def test_random_adds_removals_moves_and_kills(tmp_path, seed):
    run_apart(tmp_path, f"random_history({seed})")
