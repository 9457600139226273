"""The rows of benchmarks/compare. Each function measures one kind of work."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from unweight import _native
from unweight.checkpoint import hub

import families
from race import THREADS, Row, memory_ceiling, race
from runners import NEW_TOKENS, Linears, LlamaCpp, OpenVino, Remote, Transformers, prompt

DENSE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHORT_TOKENS, PREFILL_TOKENS, LONG_TOKENS = 16, 512, 4096
DECODE_ROUNDS = 5
BEST_ISA = _native.available_isas()[0]
# What holds torch and OpenVINO to an instruction set. MKL, which serves torch's FP32, obeys only on
# Intel's processors.
ISA_LIMITS = {
    "avx512": {
        "ONEDNN_MAX_CPU_ISA": "AVX512_CORE",
        "OV_CPU_MAX_ISA": "AVX512_CORE",
        "MKL_ENABLE_INSTRUCTIONS": "AVX512",
    },
    "avx2": {
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "OV_CPU_MAX_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
    },
}
# Without a config of its own, the exporter would quantise a model of over a billion weights.
_EXPORT = """
import sys
from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig
task = "text-generation-with-past"
main_export(*sys.argv[1:], task, ov_config=OVConfig(), convert_tokenizer=True)
"""


def limits_for(isa: str) -> dict[str, str]:
    return {} if isa == BEST_ISA else ISA_LIMITS.get(isa, {})


def bundle_of(model: Path, folder: Path, purpose: str = "inference") -> Path:
    bundle = folder / f"{model.name}.{purpose}"
    if not bundle.exists():
        command = [sys.executable, "-m", "unweight", "compress", "--for", purpose]
        subprocess.run([*command, str(model), "-o", str(bundle)], check=True, capture_output=True)
    return bundle


@dataclass(frozen=True)
class Setup:
    llama_cpp: Path  # The source that benchmarks/compare has built. All else is kept beside it.
    scratch: Path
    isas: list[str]

    def ours(
        self, model: Path, threads: int = THREADS, purpose: str = "inference", form: str = "palette"
    ) -> Remote:
        return Remote(Transformers, bundle_of(model, self.scratch, purpose), threads, form)

    def gguf(self, model: Path) -> Path:
        gguf = self.llama_cpp.parent / f"{model.name}.gguf"
        if not gguf.exists():
            converter = self.llama_cpp / "vendor/llama.cpp/convert_hf_to_gguf.py"
            unfinished = gguf.with_suffix(".part")
            command = [sys.executable, converter, model, "--outtype=bf16", "--outfile", unfinished]
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
            unfinished.rename(gguf)
        return gguf

    def llama(self, model: Path, isa: str, flash: bool, context: int, sequences: int) -> Remote:
        paths = {"PYTHONPATH": self.llama_cpp, "LLAMA_CPP_LIB_PATH": self.llama_cpp / f"lib-{isa}"}
        environment = {name: str(path) for name, path in paths.items()}
        arguments = self.gguf(model), THREADS, flash, context, sequences
        return Remote(LlamaCpp, *arguments, environment=environment)

    def openvino(self, model: Path, isa: str, attention: str) -> Remote:
        home = self.llama_cpp.parent / "openvino"
        python, exported = home / "bin/python", home / f"{model.name}.ir"
        # benchmarks/compare has turned telemetry off in that home.
        environment = {"HOME": str(home), **limits_for(isa)}
        if not exported.exists():
            unfinished = exported.with_suffix(".part")
            command = list(map(str, [python, "-c", _EXPORT, model, unfinished]))
            subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
            unfinished.rename(exported)
        arguments = exported, THREADS, attention
        return Remote(OpenVino, *arguments, python=python, environment=environment)


class Work(NamedTuple):
    """A prompt, and `steps` greedy tokens for each sequence. With none, the prompt is timed."""

    label: str
    model: str
    prompt_tokens: int = SHORT_TOKENS
    sequences: int = 1
    steps: int = NEW_TOKENS
    rounds: int = DECODE_ROUNDS
    peers: tuple[str, ...] = ("llama.cpp", "OpenVINO")
    has_huffman: bool = False


def _speed(tokens: int, seconds: float) -> str:
    return f"{tokens / seconds:.1f}"


def _peers(work: Work, model: Path, isa: str, setup: Setup) -> Iterator[tuple[str, Remote]]:
    """Each peer at each of the settings that can be its best."""
    context = work.prompt_tokens + 256
    for flash, setting in ((True, "with"), (False, "without")):
        runner = setup.llama(model, isa, flash, context, work.sequences)
        yield f"llama.cpp, {setting} flash attention", runner
    for attention in ("paged", "stateful") if "OpenVINO" in work.peers else ():
        yield f"OpenVINO, {attention}", setup.openvino(model, isa, attention)


def _beside_engines(work: Work, setup: Setup) -> Iterator[Row]:
    model = hub.locate(work.model).path
    tokens = prompt(model, work.prompt_tokens)
    call = ("decode", tokens, work.sequences, work.steps) if work.steps else ("prefill", tokens)
    speed = partial(_speed, work.sequences * work.steps or len(tokens))
    is_long = len(tokens) == LONG_TOKENS
    with ExitStack() as stack:
        forms = ("palette", "huffman") if work.has_huffman else ("palette",)
        ours = {form: stack.enter_context(setup.ours(model, form=form)) for form in forms}
        if is_long:
            ours["palette"]("remember", tokens[:-1])
        for isa in setup.isas:
            for runner in ours.values():
                runner("use_isa", isa)
            with ExitStack() as started:
                peers = {n: started.enter_context(r) for n, r in _peers(work, model, isa, setup)}
                for peer in peers.values() if is_long else ():
                    peer("remember", tokens[:-1])
                calls = {name: partial(runner, *call) for name, runner in (ours | peers).items()}
                seconds, ceiling = race(calls, work.rounds)
            click.echo(f"{work.label}, {isa}, seconds: {seconds}", err=True)
            assert all(runner("path") == "native" for runner in ours.values())
            best = (
                min((name for name in peers if name.startswith(peer)), key=seconds.__getitem__)
                for peer in work.peers
            )
            pairs = [(work.label, "palette", name, name.partition(",")[0]) for name in best]
            if work.has_huffman:
                pairs.append(
                    (f"{work.label}, Huffman-resident", "huffman", "palette", "our palette")
                )
            for label, own, other, peer_label in pairs:
                speeds = speed(seconds[own]), speed(seconds[other])
                ratio = seconds[other] / seconds[own]
                yield Row(label, peer_label, *speeds, ratio, ceiling, isa)


ENGINE_PARTS = {
    name: partial(_beside_engines, work)
    for name, work in {
        "decode": Work("Decode", DENSE_MODEL, has_huffman=True),
        "large": Work("Decode, 1.7B", LARGE_MODEL, steps=8, rounds=3, has_huffman=True),
        "four": Work("Decode, 4 sequences", DENSE_MODEL, sequences=4, steps=16, rounds=3),
        "sixteen": Work("Decode, 16 sequences", DENSE_MODEL, sequences=16, steps=8, rounds=3),
        "prefill": Work("Prefill of 512", DENSE_MODEL, PREFILL_TOKENS, steps=0, rounds=3),
        "moe": Work("Decode, granite MoE", MOE_MODEL, steps=16, peers=("llama.cpp",)),
        "long": Work("Decode at 4,096", DENSE_MODEL, LONG_TOKENS, steps=16, peers=("llama.cpp",)),
    }.items()
}


def linear(setup: Setup) -> Iterator[Row]:
    for isa in setup.isas:
        limits = limits_for(isa)
        with Remote(Linears, 14336, 4096, PREFILL_TOKENS, THREADS, environment=limits) as linears:
            linears("use_isa", isa)
            calls = {name: partial(linears, "multiply", name) for name in linears("names")}
            seconds, ceiling = race(calls, DECODE_ROUNDS)
        ours = seconds.pop("ours")
        best = min(seconds, key=seconds.__getitem__)
        times = f"{1e3 * ours:.0f}", f"{1e3 * seconds[best]:.0f}"
        work = "Linear 14336x4096 at 512 tokens, ms"
        yield Row(work, "torch", *times, seconds[best] / ours, ceiling, isa)


@contextmanager
def _busy_neighbour() -> Iterator[None]:
    """Holds new processes to THREADS cores, and keeps one more process busy on those."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:THREADS])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            yield
        finally:
            neighbour.kill()
            os.sched_setaffinity(0, cores)


def neighbour(setup: Setup) -> Iterator[Row]:
    model = hub.locate(DENSE_MODEL).path
    tokens = prompt(model, SHORT_TOKENS)
    with _busy_neighbour(), setup.ours(model) as many, setup.ours(model, threads=1) as one:
        calls = {"many": partial(many, "decode", tokens), "one": partial(one, "decode", tokens)}
        seconds, ceiling = race(calls, DECODE_ROUNDS)
    speeds = _speed(NEW_TOKENS, seconds["many"]), _speed(NEW_TOKENS, seconds["one"])
    ratio = seconds["one"] / seconds["many"]
    yield Row("Decode beside a busy process", "ours on one thread", *speeds, ratio, ceiling)


def new_families(setup: Setup) -> Iterator[Row]:
    for name, rates in families.measure_rates(THREADS).items():
        ours, llama = (f"{rate / 1e9:.1f}" for rate in rates)
        peer, ratio = f"our {families.REFERENCE}", rates[0] / rates[1]
        yield Row(f"Layers of {name}, GB/s", peer, ours, llama, ratio, memory_ceiling())


def first_token(setup: Setup) -> Iterator[Row]:
    model = hub.locate(DENSE_MODEL).path
    tokens, purposes = prompt(model, SHORT_TOKENS), ("inference", "distribution")
    with ExitStack() as stack:
        runners = {p: stack.enter_context(setup.ours(model, purpose=p)) for p in purposes}
        runners["plain"] = stack.enter_context(Remote(Transformers, model, THREADS, "plain"))
        calls = {name: partial(runner, "first_token", tokens) for name, runner in runners.items()}
        seconds, ceiling = race(calls, DECODE_ROUNDS)
    for purpose in purposes:
        times = f"{seconds[purpose]:.2f}", f"{seconds['plain']:.2f}"
        work, ratio = f"First token, {purpose} bundle, s", seconds["plain"] / seconds[purpose]
        yield Row(work, "transformers BF16", *times, ratio, ceiling)


def gain(setup: Setup) -> Iterator[str]:
    """Weight memory, and where the gain over transformers comes from, as sentences."""
    model = hub.locate(DENSE_MODEL).path
    tokens = prompt(model, SHORT_TOKENS)
    plain = Remote(Transformers, model, THREADS, "plain")
    with plain, setup.ours(model) as layers, setup.ours(model) as native:
        layers("leave_native_path")
        runners = {"plain": plain, "layers": layers, "native": native}
        calls = {name: partial(runner, "decode", tokens) for name, runner in runners.items()}
        seconds, _ = race(calls, 3)
        assert (layers("path"), native("path")) == ("layers", "native")
        ours, dense = native("weight_bytes"), plain("weight_bytes")
    speeds = {name: _speed(NEW_TOKENS, taken) for name, taken in seconds.items()}
    yield (
        f"The weights take {ours / 1e6:.0f} MB of memory, {ours / dense:.1%} of BF16's "
        f"{dense / 1e6:.0f} MB."
    )
    yield (
        f"Decode is {seconds['plain'] / seconds['native']:.2f} times as fast as transformers' in "
        f"BF16 ({speeds['plain']} tokens/s). Compressed weights, in transformers' own "
        f"layers, give {seconds['plain'] / seconds['layers']:.2f} times ({speeds['layers']}), of "
        f"which reading fewer bytes can explain at most {dense / ours:.2f}. The native decoder "
        f"gives {seconds['layers'] / seconds['native']:.2f} times more ({speeds['native']})."
    )
