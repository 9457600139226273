"""A sender and a receiver, on one folder."""

import gc
import itertools
import operator
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import unweight
from unweight import UnweightError, WeightReceiver, WeightSender
from unweight.bundle.chunks import StoredChunk
from unweight.bundle.manifest import open_manifest
from unweight.files.local import Folder, InputFile
from unweight.sync import replica
from unweight.sync import sender as sending
from unweight.sync.steps import Step
from unweight.torch.loading.tensors import DTYPES

from samples import edit_manifest, flip_bit, gaussian, stepped, with_every_pattern

CONTAINER = "unweight-00001.safetensors"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(sending, "CHUNK_BYTES", 32 << 10)


@pytest.fixture
def sender(tmp_path):
    return WeightSender(tmp_path / "steps")


def bf16(bits):
    return torch.from_numpy(bits).view(torch.bfloat16)


def weights(seed=0):
    shapes = {"embed": (300, 128), "mlp": (64, 100), "experts": (3, 70, 128), "norm": (128,)}
    return {n: bf16(gaussian(*shape, seed=seed + i)) for i, (n, shape) in enumerate(shapes.items())}


def train(tensors, *names, seed=0):
    """Moves a hundredth of the weights, in place as an optimizer does."""
    for name in names or ("embed", "mlp", "experts"):
        tensors[name].copy_(bf16(stepped(tensors[name].view(torch.uint16).numpy(), 0.01, seed)))
    return tensors


def bits(tensors):
    def of(t):
        integers = t.detach().resolve_conj().view(getattr(torch, f"int{8 * t.itemsize}"))
        return t.dtype, t.shape, integers.numpy().tobytes()

    return {name: of(tensor) for name, tensor in tensors.items()}


def run(sender, steps, seed=0):
    """The path and the bits of each step of a short run."""
    tensors = weights(seed)
    return [(sender.send(train(tensors, seed=step)), bits(tensors)) for step in range(steps)]


def size(path):
    return sum(file.stat().st_size for file in path.iterdir())


def is_whole(path):
    return open_manifest(Folder(path)).base is None


def refusal(call, *arguments):
    with pytest.raises(UnweightError) as caught:
        call(*arguments)
    (line,) = str(caught.value).splitlines()
    return line


def test_each_step_returns_what_changed(sender, isa):
    tensors, receiver = weights(), WeightReceiver()
    first = sender.send(tensors)
    assert bits(receiver.receive(first)) == bits(tensors)
    second = sender.send(train(tensors, "embed"))
    assert bits(receiver.receive(second)) == bits({"embed": tensors["embed"]})
    assert size(second) < size(first) / 15
    assert receiver.receive(second) == {} == receiver.receive(sender.send(tensors))
    whole = sender.send(train(tensors, "mlp"), whole=True)
    assert is_whole(whole) and bits(receiver.receive(whole)) == bits({"mlp": tensors["mlp"]})
    assert receiver.receive(first).keys() == {"embed", "mlp"}


def test_a_step_is_an_ordinary_bundle(sender, cli):
    *_, (path, expected) = run(sender, 3)
    cli("verify", path)
    cli("inspect", path, "--tensors")
    cli("decompress", path, "-o", "restored")
    assert bits(load_file("restored/model.safetensors")) == expected
    cli("verify", path, "restored")
    cli("compress", path, "--for", "inference", "-o", "alone")
    assert bits(dict(unweight.iter_tensors(path))) == expected
    assert bits(dict(unweight.iter_tensors("alone"))) == expected


def test_every_type_and_layout(sender, cli):
    rng, receiver = np.random.default_rng(0), WeightReceiver()
    memory = torch.from_numpy(rng.integers(0, 256, (3, 50, 808), np.uint8))
    tensors = {name: memory.view(dtype).transpose(0, 2) for name, dtype in DTYPES.items()}
    wide = memory.view(torch.bfloat16)
    tensors |= {
        "BOOL": memory[0, 0, :7] > 99,
        "every pattern": bf16(with_every_pattern(300)),
        "long strided rows": wide.permute(0, 2, 1),
        "expanded": wide[0, :1].expand(99, -1),
        "one strided": wide[0, :1, 5],
        "conjugate": torch.ones(3, dtype=torch.complex64).mul(1 + 2j).conj(),
        "scalar": torch.tensor(3.0),
        "empty": torch.zeros(0, 4),
        "trained": torch.nn.Parameter(torch.ones(5)),
    }
    held = {}
    for _ in range(2):
        held |= receiver.receive(path := sender.send(tensors))
        assert bits(held) == bits(tensors)
        memory[:, ::9, ::50] ^= 1
    assert not is_whole(path)
    cli("decompress", path, "-o", "restored")
    assert bits(load_file("restored/model.safetensors")) == bits(held)


def test_a_compressed_weight_is_sent_as_its_values(sender):
    dense = torch.nn.Linear(128, 300, False, dtype=torch.bfloat16)
    expected = bits(dense.state_dict())
    layer = unweight.Linear.from_linear(dense)
    assert bits(WeightReceiver().receive(sender.send(layer.named_parameters()))) == expected
    assert type(layer.weight).__name__ == "CompressedParameter"


def test_tied_tensors_are_held_once_and_may_part(sender):
    tensors, receiver = weights(), WeightReceiver()
    alone = size(WeightSender(sender._folder.path.with_name("alone")).send(tensors))
    tensors["head"] = tensors["embed"]
    path = sender.send(tensors)
    assert size(path) < alone + 200
    for _ in range(2):
        receiver.receive(path)
        assert (
            receiver._replica.view("head").data_ptr() == receiver._replica.view("embed").data_ptr()
        )
        path = sender.send(train(tensors))
    copies = sender._last.copies
    assert copies["head"].chunks[0].data is copies["embed"].chunks[0].data
    held = receiver.receive(path)
    for name in ("head", "embed"):
        tensors[name] = tensors[name].clone()
        found = receiver.receive(sender.send(train(tensors, name, seed=len(name))))
        assert found.keys() == {name}
        assert bits(found) == bits({name: tensors[name]})
    tensors["head"] = tensors["embed"]
    held = receiver.receive(sender.send(tensors))
    assert bits(held) == bits({"head": tensors["embed"]})


@pytest.mark.parametrize("give", [dict, dict.items])
def test_sparse_steps_update_the_senders_copy_and_no_other(sender, monkeypatch, give):
    monkeypatch.setattr(sending, "CHUNK_BYTES", 1 << 20)
    tensors = {name: bf16(gaussian(300, 256, seed=name == "c")) for name in "abc"}
    receiver, held = WeightReceiver(), {}
    for step, names in enumerate(["", "ac", "b", "abc"]):  # "a" and "b" start equal.
        for name in names:
            tensors[name].view(torch.int16)[step::7, ord(name)] += 1
        sent = bits(tensors)
        path = sender.send(give(tensors))
        held |= receiver.receive(path)
        assert bits(held) == sent == bits(tensors)
        blobs = open_manifest(Folder(path)).blobs
        assert sum(blob.chunks[0].encoding == "sparse" for blob in blobs) == len(names)


def test_tensors_that_become_equal_are_against_the_first_that_came(sender):
    tensors, receiver = {"z": weights(0)["embed"], "a": weights(1)["embed"]}, WeightReceiver()
    receiver.receive(sender.send(tensors))
    tensors["a"] = train(tensors, "z")["z"]
    assert bits(receiver.receive(sender.send(tensors))) == bits(tensors)


def test_no_file_stays_open(sender):
    """Even without the garbage collector: a run has thousands, and Windows cannot delete them."""
    steps, receiver = run(sender, 3), WeightReceiver()
    gc.collect()
    gc.disable()
    try:
        before = sum(type(one) is InputFile for one in gc.get_objects())
        receiver.receive(steps[2][0])
        assert sum(type(one) is InputFile for one in gc.get_objects()) == before
    finally:
        gc.enable()


def test_a_lazy_iterable_may_use_one_buffer_and_any_order(sender):
    tensors, buffer = weights(), torch.empty(1 << 16, dtype=torch.bfloat16)

    def gathered(names):
        for name in names:
            yield name, buffer[: tensors[name].numel()].view_as(tensors[name]).copy_(tensors[name])
            buffer.zero_()

    first = sender.send(gathered(tensors))
    train(tensors)
    second = sender.send(gathered(reversed(tensors)))
    assert size(second) < size(first) / 10
    assert bits(WeightReceiver().receive(second)) == bits(tensors)


def test_tensors_may_come_go_and_change_their_form(sender):
    tensors, receiver = weights(), WeightReceiver()
    receiver.receive(sender.send(tensors))
    new = {
        "mlp": tensors["mlp"].view(100, 64),
        "norm": tensors["norm"].float(),
        "embed": weights(9)["embed"] * 1000,
        "extra": torch.arange(5),
    }
    del tensors["experts"]
    assert bits(receiver.receive(sender.send(tensors | new))) == bits(new)


def test_missed_steps_and_a_late_start(sender):
    steps, receiver = run(sender, 4), WeightReceiver()
    receiver.receive(steps[0][0])
    shutil.copytree(steps[0][0], spare := steps[0][0].with_name("spare"))
    shutil.rmtree(steps[0][0])
    assert receiver.receive(steps[3][0]).keys() == {"embed", "mlp", "experts"}
    assert "step-000001 is missing" in refusal(WeightReceiver().receive, steps[3][0])
    spare.rename(steps[0][0])
    moved = steps[0][0].parent.rename(steps[0][0].parent.with_name("moved"))
    assert bits(WeightReceiver().receive(moved / steps[3][0].name)) == steps[3][1]


def test_a_change_that_is_undone_among_missed_steps_is_no_change(sender):
    receiver = WeightReceiver()
    receiver.receive(sender.send(weights()))
    sender.send(train(weights()))
    assert receiver.receive(sender.send(train(weights(), "mlp"))).keys() == {"mlp"}


@pytest.mark.slow
def test_a_long_run_opens_one_bundle_a_step(sender, monkeypatch, cli):
    tensors, receiver, opened = {"mlp": weights()["mlp"]}, WeightReceiver(), []
    open_step = Step.__init__
    monkeypatch.setattr(Step, "__init__", lambda s, path: opened.append(path) or open_step(s, path))
    paths = []
    for step in range(40):
        paths.append(sender.send(train(tensors, "mlp", seed=step)))
        assert bits(receiver.receive(paths[-1])) == bits(tensors)
    assert len(opened) == 2 * len(paths)  # The sender reads each back before it is renamed.
    assert [folder.path for folder in opened[1::2]] == paths
    assert bits(WeightReceiver().receive(paths[-1])) == bits(tensors)
    assert len(cli.json("verify", paths[-1])["bases"]) == 39
    shutil.rmtree(paths[0].parent)
    assert bits(receiver.receive(sender.send(train(tensors, "mlp")))) == bits(tensors)


@pytest.mark.slow
def test_a_chain_of_any_length_is_read_by_the_commands(sender, cli, monkeypatch):
    """It has more links than Python has frames for, and than the files that may be open."""
    monkeypatch.setattr("unweight.system.sync", lambda path: None)
    tensors = {"mlp": weights()["mlp"]}
    paths = [sender.send(train(tensors, "mlp", seed=step)) for step in range(300)]
    assert sum(map(is_whole, paths)) == 1
    cli("decompress", paths[-1], "-o", "restored")
    assert bits(load_file("restored/model.safetensors")) == bits(tensors)
    assert bits(dict(unweight.iter_tensors(paths[-1]))) == bits(tensors)
    decode, decoded = StoredChunk.decode, []
    monkeypatch.setattr(StoredChunk, "decode", lambda *args: decoded.append(1) or decode(*args))
    cli("store", "verify", "steps")
    assert "\n" + " " * 16 + "step-000300" in cli("store", "list", "steps").stdout
    flip_bit(paths[5] / CONTAINER, 200)
    assert "step-000006" in cli.error("verify", paths[-1])
    errors = [entry["error"] for entry in cli.json("store", "verify", "steps", status=1)["entries"]]
    assert not any(errors[:5]) and all("step-000006" in error for error in errors[5:])
    assert len(decoded) < 20 * len(paths)


def test_no_command_leaves_a_step_without_the_one_before(sender, cli):
    steps = run(sender, 3)
    assert "is a training step" in cli.error("store", "remove", "steps", "step-000001")
    cli("decompress", steps[0][0], "-o", "plain")
    assert "is a base of" in cli.error("compress", "plain", "-o", steps[0][0], "--force")
    assert bits(WeightReceiver().receive(steps[2][0])) == steps[2][1]
    whole = sender.send(weights(), whole=True)
    cli("store", "remove", "steps", *(path.name for path, _ in steps))
    assert bits(WeightReceiver().receive(whole)) == bits(weights())


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-64])


def wrong_digest(body):
    body["files"][0]["xxh3"] = "0" * 32


def other_run(path):
    (_, (foreign, _)) = run(WeightSender(path.parent.with_name("other")), 2, seed=7)
    shutil.rmtree(path)
    foreign.rename(path)


DAMAGE = {
    "a flipped bit": lambda path: flip_bit(path / CONTAINER, -200),
    "a flipped bit in the manifest": lambda path: flip_bit(path / "unweight.json", 99),
    "cut short": lambda path: cut_short(path / CONTAINER),
    "no container": lambda path: (path / CONTAINER).unlink(),
    "no manifest": lambda path: (path / "unweight.json").unlink(),
    "missing": shutil.rmtree,
    "another run's": other_run,
    "forged": lambda path: edit_manifest(path, wrong_digest),
}


@pytest.mark.parametrize("bad", [1, 2], ids=["a missed step", "the step"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_step_changes_nothing(sender, tmp_path, damage, bad):
    steps, receiver = run(sender, 3), WeightReceiver()
    held, path = receiver.receive(steps[0][0]), steps[bad][0]
    shutil.copytree(path, tmp_path / "good")
    DAMAGE[damage](path)
    shutil.rmtree(steps[0][0])
    culprit = steps[2][0] if damage == "forged" else path  # Only decoding shows that fault.
    assert str(culprit) in refusal(receiver.receive, steps[2][0])
    assert bits(held) == steps[0][1]
    shutil.rmtree(path, ignore_errors=True)
    (tmp_path / "good").rename(path)
    changed = receiver.receive(steps[2][0])
    assert bits(held | changed) == steps[2][1] and "norm" not in changed


def test_damage_is_reported_even_if_the_weights_are_held(sender):
    receiver = WeightReceiver()
    receiver.receive(path := sender.send(weights()))
    flip_bit(path / CONTAINER, 500)
    assert "fails its checksum" in refusal(receiver.receive, path)


def test_a_bundle_that_no_sender_wrote(bundle, model):
    assert "no WeightSender wrote" in refusal(WeightReceiver().receive, bundle)
    assert "is not a bundle" in refusal(WeightReceiver().receive, model)


def test_a_step_that_follows_itself(sender):
    _, (path, _) = run(sender, 2)

    def loop(body):
        body["base"].update(digests=[body["files"][0]["xxh3"]], relative=".")

    edit_manifest(path, loop)
    assert "its own base" in refusal(WeightReceiver().receive, path)


def test_what_is_returned_keeps_its_values(sender):
    """Random runs, in which tensors become equal and part, and results are held, cut or written."""
    rng, receiver, held = np.random.default_rng(0), WeightReceiver(), []
    tensors, last = {name: torch.ones(256, dtype=torch.bfloat16) for name in "abcd"}, {}
    for step in range(60):
        first, second = rng.choice(list(tensors), 2)
        if rng.random() < 0.4:
            tensors[first] = tensors[second].clone()
        else:
            tensors[first][step] += 1
        path = sender.send(tensors, whole=rng.random() < 0.2)
        if rng.random() < 0.2:
            continue
        changed = receiver.receive(path)
        now = bits(tensors)
        assert bits(changed) == {name: one for name, one in now.items() if one != last.get(name)}
        if changed and rng.random() < 0.3:
            changed.popitem()[1].neg_()
            assert all(one == now[name] for name, one in bits(changed).items())
        assert all(np.array_equal(array, copy) for array, copy in held)
        arrays = [tensor[3:].view(torch.int16).numpy() for tensor in changed.values()]
        held = [pair for pair in held if rng.random() < 0.7] + [(a, a.copy()) for a in arrays[1:]]
        last = now
        del changed, arrays


def test_a_write_to_a_returned_tensor_needs_the_steps_since_a_whole_one(sender):
    tensors, receiver = weights(), WeightReceiver()
    receiver.receive(first := sender.send(tensors))["embed"][-1] += 1
    receiver.receive(sender.send(train(tensors)))["embed"][-1] += 1
    third = sender.send(train(tensors, seed=1))
    shutil.rmtree(first)
    assert "has been written to" in refusal(receiver.receive, third)
    assert bits(tensors | receiver.receive(sender.send(tensors, whole=True))) == bits(tensors)


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("where", ["_decode", "Replica._as_tensor"])
def test_an_interrupted_call_changes_nothing(sender, monkeypatch, where, is_held):
    steps, receiver = run(sender, 2), WeightReceiver()
    held = receiver.receive(steps[0][0]) if is_held else len(receiver.receive(steps[0][0]))
    work, calls = operator.attrgetter(where)(replica), itertools.count()

    def interrupted(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return work(*arguments)

    monkeypatch.setattr(f"unweight.sync.replica.{where}", interrupted)
    with pytest.raises(KeyboardInterrupt):
        receiver.receive(steps[1][0])
    if is_held:
        assert bits(held) == steps[0][1]
        shutil.rmtree(steps[0][0])
    del steps[1][1]["norm"]
    assert bits(receiver.receive(steps[1][0])) == steps[1][1]


def test_a_restarted_sender_goes_on(sender):
    steps, receiver = run(sender, 2), WeightReceiver()
    receiver.receive(steps[1][0])
    shutil.rmtree(steps[0][0])
    ((path, expected),) = run(WeightSender(steps[0][0].parent), 1, seed=5)
    assert path.name == "step-000003" and is_whole(path)
    assert bits(receiver.receive(path)) == expected


@pytest.mark.parametrize("error", [RuntimeError, TimeoutError, KeyboardInterrupt])
def test_a_failed_send_leaves_nothing_and_the_next_is_whole(sender, error):
    tensors = weights()
    first = sender.send(tensors)

    def failing():
        yield from train(tensors).items()
        assert [p.name for p in first.parent.glob("step-*")] == [first.name]
        raise error

    with pytest.raises(error):
        sender.send(failing())
    assert list(first.parent.iterdir()) == [first]
    path = sender.send(tensors)
    assert is_whole(path)
    assert bits(WeightReceiver().receive(path)) == bits(tensors)


@pytest.mark.parametrize(
    "pairs, cause",
    [
        ([], "no tensors"),
        ([("a", torch.ones(1))] * 2, "'a' twice"),
        ([("a", [1.0])], "it is a list"),
        ([(3, torch.ones(1))], "no such name"),
        ([("a", torch.ones(1, device="meta"))], "no dense values"),
        ([("a", torch.ones(1, dtype=torch.complex128))], "cannot hold its torch.complex128"),
    ],
)
def test_what_cannot_be_sent(sender, tmp_path, pairs, cause):
    assert cause in refusal(sender.send, pairs)
    assert not list(tmp_path.iterdir())


def test_each_side_holds_one_copy(sender, monkeypatch):
    monkeypatch.setattr("unweight.codec.workers.MAX_DEFAULT_THREADS", 2)
    monkeypatch.setattr(sending, "MAX_NEW_BYTES", 0)
    tensors = {f"layer {n}": bf16(gaussian(1024, 256, seed=n)) for n in range(8)}
    renamed = {name.upper(): tensor for name, tensor in tensors.items()}
    one_copy, receiver = sum(t.nbytes for t in tensors.values()), WeightReceiver()

    def peak(work):
        tracemalloc.start()
        results = work()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return results, most / one_copy

    def send_all():
        yield sender.send(tensors)
        for tensor in tensors.values():
            tensor[::50, 0] += 1
        yield from (sender.send(tensors), sender.send(tensors, whole=True), sender.send(renamed))

    paths, most = peak(lambda: list(send_all()))
    assert 1 < most < 1.4
    assert 1 < peak(lambda: [len(receiver.receive(path)) for path in paths])[1] < 1.4
