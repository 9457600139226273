"""The bytes and the time of a training step, sent by Unweight and by XOR with zstd -1.

STEPS is a folder of checkpoints, which are taken in order of name, shorter names first. Without it,
a cut of SmolLM2-135M-Instruct is trained for a few small steps. It needs `pip install zstandard`.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click
import numpy as np
import torch
import zstandard
from torch import Tensor

import unweight
from unweight import _native, system
from unweight.codec.layout import CHUNK_BYTES, Bytes
from unweight.codec.workers import thread_count
from unweight.torch.backends.cpu import processor_name

Weights = dict[str, Tensor]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def trained_steps(layers: int = 8, warm_up: int = 9, steps: int = 4) -> Iterator[Weights]:
    """BF16 weights after each step of AdamW in FP32, at a rate usual in reinforcement learning."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, num_hidden_layers=layers
    )
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer.backend_tokenizer.encode("\n".join(topics.values())).ids)
    batches = tokens.unfold(0, 256, 1)[:-1, None]
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-6, weight_decay=0)
    for step in range(warm_up + steps):
        batch = batches[torch.randint(len(batches), ())]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= warm_up:
            yield {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}


def chunks(weights: Weights) -> list[Bytes]:
    arrays = (weights[name].flatten().view(torch.uint8).numpy() for name in sorted(weights))
    return [a[at : at + CHUNK_BYTES] for a in arrays for at in range(0, a.size, CHUNK_BYTES)]


class XorZstd:
    """The peer: a megabyte at a time, so that each stays in the cache, and with no digests."""

    def __init__(self, folder: Path, first: Weights) -> None:
        self._path, self._pool = folder / "patch", ThreadPoolExecutor(thread_count(None))
        self._sent = [chunk.copy() for chunk in chunks(first)]
        self._received = [chunk.copy() for chunk in self._sent]

    def send(self, weights: Weights) -> Path:
        def encode(new: Bytes, old: Bytes) -> bytes:
            patch: bytes = zstandard.compress(np.bitwise_xor(new, old, out=old).data, 1)
            old[:] = new
            return patch

        patches = list(self._pool.map(encode, chunks(weights), self._sent))
        self._ends = np.cumsum([len(patch) for patch in patches])
        self._path.write_bytes(b"".join(patches))
        system.sync(self._path)
        return self._path

    def receive(self, path: Path) -> None:
        def decode(patch: Bytes, old: Bytes) -> None:
            old ^= np.frombuffer(zstandard.decompress(patch.data), np.uint8)

        patches = np.split(np.fromfile(path, np.uint8), self._ends[:-1])
        list(self._pool.map(decode, patches, self._received))

    def held(self) -> list[Bytes]:
        return self._received


class Unweight:
    """Like the peer, it updates one copy in place: what it returns is dropped before a step."""

    def __init__(self, folder: Path, first: Weights) -> None:
        self.send = unweight.WeightSender(folder).send
        self._receiver = unweight.WeightReceiver()
        self._weights: Weights = {}
        self.receive(Path(self.send(first)))
        self.held()

    def receive(self, path: Path | str) -> None:
        self._changed = self._receiver.receive(path)

    def held(self) -> list[Bytes]:
        self._weights |= {name: self._changed.pop(name).clone() for name in list(self._changed)}
        return chunks(self._weights)


def timed(work: Callable[[Any], Any], argument: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(argument), time.perf_counter() - start


def one_step(side: XorZstd | Unweight, weights: Weights) -> tuple[int, float, float]:
    """The bytes that were sent, and the seconds to send and to receive them."""
    path, sending = timed(side.send, weights)
    _, receiving = timed(side.receive, path)
    if not all(map(np.array_equal, side.held(), chunks(weights))):
        raise click.ClickException(f"{type(side).__name__} received other weights than were sent")
    files = path.iterdir() if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files), sending, receiving


@click.command(help=__doc__)
@click.argument("steps", required=False, type=click.Path(True, False, path_type=Path))
@click.option("--rounds", default=5, type=click.IntRange(1), help="Times to send every step.")
def main(steps: Path | None, rounds: int) -> None:
    if steps:
        paths = sorted(steps.iterdir(), key=lambda path: (len(path.name), path.name))
        first, *rest = (dict(unweight.iter_tensors(path)) for path in paths)
    else:
        first, *rest = trained_steps()
    if not rest:
        raise click.ClickException(f"{steps}: holds one checkpoint, and a step needs two")
    samples: dict[str, list[tuple[int, float, float]]] = {"Unweight": [], "XOR and zstd -1": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            sides = Unweight(Path(folder), first), XorZstd(Path(folder), first)
            for weights in rest:
                for found, side in zip(samples.values(), sides, strict=True):
                    found.append(one_step(side, weights))  # type: ignore[arg-type]

    dense_bytes = sum(weight.nbytes for weight in first.values())
    click.echo(
        f"{processor_name()}, {_native.active_isa()}, {thread_count(None)} threads. "
        f"{len(rest)} steps of {dense_bytes / 1e6:.0f} MB: mean sizes, and median times.\n\n"
        "| | Sent | Send | Receive | Both |\n| --- | --- | --- | --- | --- |"
    )
    results = []
    for name, found in samples.items():
        sizes, sending, receiving = np.transpose(found)
        times = [
            statistics.median(seconds) for seconds in (sending, receiving, sending + receiving)
        ]
        cells = [f"{sizes.mean() / 1e3:,.0f} kB", *(f"{1e3 * t:.0f} ms" for t in times)]
        click.echo(f"| {name} | {' | '.join(cells)} |")
        results.append(np.array([sizes.mean(), times[-1]]))
    smaller, faster = results[1] / results[0]
    click.echo(f"| Ratio | {smaller:.2f} | | | {faster:.2f} |")


if __name__ == "__main__":
    main()
