"""What the CPU benchmarks time. Each runner lives in a process of its own.

`Remote` starts this file, under any interpreter, and calls the runner's methods through a pipe.
The runners use only Unweight's released names, so an older checkout's interpreter can run them.
"""

import copy
import ctypes
import gc
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

NEW_TOKENS = 32
TEXT = "The printing press changed how knowledge spread through Europe, because for the first time "


def prompt(model: Path, length: int) -> list[int]:
    from tokenizers import Tokenizer

    ids: list[int] = Tokenizer.from_file(str(model / "tokenizer.json")).encode(TEXT * length).ids
    return ids[:length]


def variations(tokens: list[int], count: int) -> list[list[int]]:
    """Prompts of one length that share no prefix."""
    return [tokens[i:] + tokens[:i] for i in range(count)]


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def use_isa(isa: str) -> None:
    from unweight import _native

    _native.use_isa(isa)


class Transformers:
    """A model under `model.generate`: a bundle in a resident form, or the plain model."""

    use_isa = staticmethod(use_isa)

    def __init__(self, path: str, threads: int, form: str = "palette") -> None:
        import torch
        import transformers

        import unweight

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        transformers.logging.disable_progress_bar()
        plain = partial(transformers.AutoModelForCausalLM.from_pretrained, path, dtype="bfloat16")
        self._load = plain if form == "plain" else partial(unweight.from_pretrained, path, form)
        self._path, self._tensor = path, torch.tensor
        self._model: Any = None
        self._cache: Any = None

    @property
    def model(self) -> Any:
        self._model = self._model or self._load()
        return self._model

    def weight_bytes(self) -> int:
        return int(self.model.get_memory_footprint())

    def path(self) -> str:
        import unweight

        return str(unweight.explain(self.model).path)

    def leave_native_path(self) -> None:
        self.model.model.layers[0].register_forward_hook(lambda *_: None)

    def prefill(self, tokens: list[int]) -> float:
        model, start = self.model, time.perf_counter()
        model(self._tensor([tokens]), logits_to_keep=1)
        return time.perf_counter() - start

    def first_token(self, tokens: list[int]) -> float:
        self._model, start = None, time.perf_counter()
        self.prefill(tokens)
        return time.perf_counter() - start

    def added_memory(self, tokens: list[int]) -> tuple[int, int]:
        """What loading and one pass add to a fresh process: at the end, and at the peak.

        Mapped pages count. Library code does not: a small dense model of the same kind runs first.
        """
        import transformers

        config = transformers.AutoConfig.from_pretrained(self._path)
        config.update({"num_hidden_layers": 1, "vocab_size": 64, "pad_token_id": 0})
        small = transformers.AutoModelForCausalLM.from_config(config)
        small(self._tensor([range(len(tokens))]))
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_bytes("VmRSS")
        self.prefill(tokens)
        gc.collect()
        return resident_bytes("VmRSS") - before, resident_bytes("VmHWM") - before

    def remember(self, tokens: list[int]) -> None:
        """Keep the KV cache of a prefix, which each later `decode` starts from."""
        self._cache = self.model(self._tensor([tokens]), logits_to_keep=1).past_key_values

    def decode(self, tokens: list[int], sequences: int = 1, steps: int = NEW_TOKENS) -> float:
        times: list[float] = []  # Of the prompt, and of each token.
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        ids = self._tensor(variations(tokens, sequences))
        self.model.generate(
            ids,
            attention_mask=ids >= 0,
            streamer=clock,
            do_sample=False,
            eos_token_id=None,
            max_new_tokens=1 + steps,
            **({"past_key_values": copy.deepcopy(self._cache)} if self._cache else {}),
        )
        return times[1 + steps] - times[1]


class LlamaCpp:
    """A GGUF file under llama.cpp's C interface, with space for `context` tokens a sequence."""

    def __init__(self, path: str, threads: int, flash: bool, context: int, sequences: int) -> None:
        import llama_cpp as library

        self._library, self._prefix_tokens = library, 0
        self._state = Path(path).with_suffix(f".{context}-{'flash' if flash else 'plain'}.state")
        library._logger.set_verbose(False)
        library.llama_backend_init()
        model = library.llama_model_load_from_file(
            os.fsencode(path), library.llama_model_default_params()
        )
        self._vocabulary = library.llama_vocab_n_tokens(library.llama_model_get_vocab(model))
        settings = library.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context * sequences
        settings.n_seq_max = sequences
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash)
        self._context = library.llama_init_from_model(model, settings)
        self._batch = library.llama_batch_init(context * sequences, 0, 1)

    def _feed(self, rows: list[list[int]], position: int) -> list[list[int]]:
        """Appends a row of tokens to each sequence, and returns each one's likeliest next token."""
        batch, length = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * length
        for i in range(batch.n_tokens):
            sequence, place = divmod(i, length)
            batch.token[i] = rows[sequence][place]
            batch.pos[i] = position + place
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = sequence
            batch.logits[i] = place == length - 1
        assert self._library.llama_decode(self._context, batch) == 0
        logits = self._library.llama_get_logits(self._context)
        scores = np.ctypeslib.as_array(logits, (len(rows), self._vocabulary))
        return [[int(token)] for token in scores.argmax(1)]

    def _start(self, rows: list[list[int]]) -> list[list[int]]:
        memory = self._library.llama_get_memory(self._context)
        self._library.llama_memory_seq_rm(memory, -1, self._prefix_tokens, -1)
        return self._feed([row[self._prefix_tokens :] for row in rows], self._prefix_tokens)

    def prefill(self, tokens: list[int]) -> float:
        start = time.perf_counter()
        self._start([tokens])
        return time.perf_counter() - start

    def remember(self, tokens: list[int]) -> None:
        """Keep the KV cache of a prefix. It takes long to compute, so it is saved for next time."""
        library, count = self._library, len(tokens)
        state = self._context, bytes(self._state), (ctypes.c_int32 * count)(*tokens), count
        if not self._state.exists():
            self.prefill(tokens)
            assert library.llama_state_save_file(*state)
        loaded = ctypes.c_size_t()
        assert library.llama_state_load_file(*state, ctypes.byref(loaded)) and loaded.value == count
        self._prefix_tokens = count

    def decode(self, tokens: list[int], sequences: int = 1, steps: int = NEW_TOKENS) -> float:
        rows = self._start(variations(tokens, sequences))
        start = time.perf_counter()
        for step in range(steps):
            rows = self._feed(rows, len(tokens) + step)
        return time.perf_counter() - start


class OpenVino:
    """An exported model under OpenVINO GenAI, with nothing quantised and no prompt cached."""

    def __init__(self, path: str, threads: int, attention: str) -> None:
        import openvino
        import openvino_genai as genai

        has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        settings = {
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "bf16" if has_bf16 else "f32",
            "KV_CACHE_PRECISION": "bf16" if has_bf16 else "f16",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        self._genai, self._tensor, self._is_paged = genai, openvino.Tensor, attention == "paged"
        if self._is_paged:
            scheduler = genai.SchedulerConfig()
            scheduler.enable_prefix_caching = False
            scheduler.max_num_batched_tokens = 1 << 16  # All prompts fit the first step.
            self._pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", settings)
        else:
            self._pipeline = genai.LLMPipeline(path, "CPU", ATTENTION_BACKEND="SDPA", **settings)

    def _token_times(self, rows: list[list[int]], count: int) -> list[float]:
        """When each of `count` new tokens came, in seconds from some moment."""
        config = self._genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        ids, times = np.array(rows, np.int64), []
        if self._is_paged:
            # A request runs for as long as its handle lives.
            handles = [
                self._pipeline.add_request(i, self._tensor(row[None]), config)
                for i, row in enumerate(ids)
            ]
            while self._pipeline.has_non_finished_requests():
                self._pipeline.step()
                times.append(time.perf_counter())
            del handles
        else:
            metrics = self._pipeline.generate(self._tensor(ids), config).perf_metrics
            times = [ms / 1e3 for ms in metrics.raw_metrics.m_new_token_times]
        assert len(times) == count
        return times

    def prefill(self, tokens: list[int]) -> float:
        start = time.perf_counter()
        self._token_times([tokens], 1)
        return time.perf_counter() - start

    def decode(self, tokens: list[int], sequences: int = 1, steps: int = NEW_TOKENS) -> float:
        times = self._token_times(variations(tokens, sequences), 1 + steps)
        return times[-1] - times[0]


class Linears:
    """One Linear with Gaussian weights: compressed, and as torch's in BF16 and FP32."""

    use_isa = staticmethod(use_isa)

    def __init__(self, rows: int, columns: int, tokens: int, threads: int) -> None:
        import torch

        import unweight

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        dense = torch.nn.Linear(columns, rows, bias=False, dtype=torch.bfloat16)
        dense.weight.copy_(torch.randn(rows, columns) * 0.02)
        x = torch.randn(tokens, columns).bfloat16()
        self._calls = {
            "ours": partial(unweight.Linear.from_linear(copy.deepcopy(dense)), x),
            "FP32": partial(copy.deepcopy(dense).float(), x.float()),
        }
        # Without oneDNN, torch's BF16 takes many times as long as its FP32.
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            self._calls["BF16"] = partial(dense, x)

    def names(self) -> list[str]:
        return list(self._calls)

    def multiply(self, name: str) -> float:
        start = time.perf_counter()
        self._calls[name]()
        return time.perf_counter() - start


class Remote:
    """A runner in another process, with more `environment` variables."""

    def __init__(
        self,
        runner: type,
        *arguments: object,
        python: str | Path = sys.executable,
        environment: Mapping[str, str] = {},
    ) -> None:
        self._process = subprocess.Popen(
            [python, __file__, runner.__name__, json.dumps(arguments, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
        )

    def __call__(self, method: str, *arguments: object) -> Any:
        assert self._process.stdout
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise RuntimeError(f"the runner failed in {method}")
        return json.loads(reply)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def serve(name: str, arguments: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints stays out of the replies.
    runner = globals()[name](*json.loads(arguments))
    for line in sys.stdin:
        method, *given = json.loads(line)
        print(json.dumps(getattr(runner, method)(*given)), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
