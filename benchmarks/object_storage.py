"""The time to load a model from S3: its bundle with Unweight, and dense with the Run:ai streamer.

The server is on loopback, behind a link of a set speed. Unweight's time is all of
`from_pretrained`, with a new client and an empty cache. The streamer's ends when the dense tensors
are in memory, with no model built. Each figure is the best of the rounds, and the streamer tries
another concurrency in each. It needs `pip install '.[s3]' 'runai-model-streamer[s3]'`.
"""

import gc
import itertools
import math
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import click

from link import Link, serving

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONCURRENCIES = (8, 32, 2)  # The first is the streamer's default.


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    requests: int
    sent_bytes: int


def load_bundle() -> object:
    import s3fs

    import unweight

    s3fs.S3FileSystem.clear_instance_cache()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        return unweight.from_pretrained("s3://models/bundle")


def stream_dense(names: list[str], concurrency: int) -> object:
    from runai_model_streamer import SafetensorsStreamer

    for name in ("RUNAI_STREAMER_CONCURRENCY", "RUNAI_STREAMER_OBJ_CONCURRENCY"):
        os.environ[name] = str(concurrency)
    with SafetensorsStreamer() as streamer:
        streamer.stream_files([f"s3://models/dense/{name}" for name in names])
        return dict(streamer.get_tensors())


def timed(link: Link, load: Callable[[], object]) -> Run:
    gc.collect()
    link.requests.value = link.sent_bytes.value = 0
    start, cpu_start = time.perf_counter(), time.process_time()
    loaded = load()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    del loaded
    return Run(seconds, cpu_seconds, link.requests.value, link.sent_bytes.value)


@click.command(help=__doc__)
@click.argument("model", default=MODEL)
@click.option("--speeds", default="100,200,400,800,1600", show_default=True, help="In MB/s.")
@click.option("--delay", default=20.0, show_default=True, help="Of each request, in ms.")
@click.option("--rounds", default=3, show_default=True)
def main(model: str, speeds: str, delay: float, rounds: int) -> None:
    import torch
    import transformers

    import unweight
    from unweight.checkpoint import hub, repo_files
    from unweight.torch.backends.cpu import processor_name

    transformers.logging.disable_progress_bar()
    files = sorted(hub.locate(model, select=repo_files.to_load).path.iterdir())
    names = [file.name for file in files if file.suffix == ".safetensors"]
    dense_bytes = sum(file.stat().st_size for file in files if file.name in names)
    link = Link(delay / 1000)

    def race(speed: float) -> float:
        """Print a row, and return how many times as fast as the streamer we are."""
        link.bytes_per_second.value, ours, theirs = speed * 1e6, [], []
        for concurrency in itertools.islice(itertools.cycle(CONCURRENCIES), rounds):
            ours.append(timed(link, load_bundle))
            theirs.append(timed(link, partial(stream_dense, names, concurrency)))
        best, peer, wire = min(ours), min(theirs), dense_bytes / (speed * 1e6)
        print(
            f"| {speed:.0f} | {wire:.2f} | {peer.seconds:.2f} | {best.seconds:.2f} | "
            f"{wire / best.seconds:.2f} | {peer.seconds / best.seconds:.2f} | "
            f"{best.cpu_seconds:.2f} | {best.requests} | {best.sent_bytes / 1e6:.0f} |",
            flush=True,
        )
        return peer.seconds / best.seconds

    with tempfile.TemporaryDirectory() as root, serving(Path(root), link):
        (dense := Path(root, "models", "dense")).mkdir(parents=True)
        for file in filter(Path.is_file, files):
            (dense / file.name).symlink_to(file.resolve())
        unweight.compress(dense, dense.with_name("bundle"))
        link.bytes_per_second.value = math.inf
        load_bundle()  # For imports, and for the server's page cache.
        stream_dense(names, CONCURRENCIES[0])

        print(f"{model}, {processor_name()}, {torch.get_num_threads()} threads, {delay:g} ms\n")
        print(
            "| Link, MB/s | Dense bytes alone, s | Streamer, s | Unweight, s "
            "| Times the dense bytes | Times the streamer | Our CPU, s | Our requests | Our MB |"
        )
        print("| --- " * 9 + "|")
        leads = {speed: race(speed) for speed in sorted(map(float, speeds.split(",")))}
        for slow, fast in itertools.pairwise(leads):
            if leads[slow] > 1 >= leads[fast]:
                for _ in range(2):
                    middle = math.sqrt(slow * fast)
                    slow, fast = (middle, fast) if race(middle) > 1 else (slow, middle)
                print(f"\nUnweight stops winning between {slow:.0f} and {fast:.0f} MB/s.")
                return
        outcome = "wins" if min(leads.values()) > 1 else "does not go from winning to losing"
        print(f"\nUnweight {outcome} over these speeds.")


if __name__ == "__main__":
    main()
