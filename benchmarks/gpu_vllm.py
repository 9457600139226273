"""The GPU report's vLLM phase: memory and decode speed, dense and with `--quantization unweight`.

The model has random weights, and 16 layers of Llama 3 8B's shape, or as many as fit the card. With
only a few, a fast card would wait for vLLM's scheduler. Each engine runs under CUDA graphs, in a
process of its own. The last also uses vLLM's compiler, which takes long to start.
"""

import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch

from unweight.cuda import selection
from unweight.torch.backends.cpu import processor_name

import gpu_rows

SETTINGS = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that this process sees which kernels ran.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
PROMPT_TOKENS = 32
MAX_TOKENS = 128  # Of a sequence.
MEMORY_SHARE = 0.8  # Of the GPU's free memory, for an engine.
# The mean difference of log-probabilities. BF16 has steps of 1/32 at this model's largest logits,
# and a wrong matrix gives more than 1.
TOLERANCE = 0.1


class Size(NamedTuple):
    hidden: int
    inner: int
    vocabulary: int
    layers: int
    batches: tuple[int, ...]
    new_tokens: int
    share_of_card: float = MEMORY_SHARE  # As vLLM counts it: of all the memory, free or not.


FULL = Size(4096, 14336, 32000, 16, (1, 16, 64, 256), 64)
TOY = Size(512, 512, 256, 1, (1, 2), 3)


class Result(NamedTuple):
    tokens_per_second: dict[int, float]  # By batch.
    logprobs: list[float]  # Of a prompt.
    kv_cache_tokens: int
    labels: dict[str, str]


def fitted(size: Size, free_bytes: int, total_bytes: int) -> Size:
    """`size` with as many layers as a dense engine can hold, with the largest batch's KV cache."""
    kv_width, usable_bytes = size.hidden // 2, MEMORY_SHARE * free_bytes
    weights = size.hidden * (2 * size.hidden + kv_width + 3 * size.inner)
    layer_bytes = 2 * (weights + kv_width * MAX_TOKENS * max(size.batches))
    embedding_and_head_bytes = 2 * 2 * size.vocabulary * size.hidden
    left_bytes = usable_bytes - embedding_and_head_bytes
    layers = gpu_rows.layers_that_fit(size.layers, layer_bytes, left_bytes)
    return size._replace(layers=layers, share_of_card=usable_bytes / total_bytes)


def write_model(folder: Path, size: Size) -> None:
    import transformers

    config = transformers.AutoConfig.for_model(
        "llama",
        hidden_size=size.hidden,
        intermediate_size=size.inner,
        vocab_size=size.vocabulary,
        num_hidden_layers=size.layers,
        num_attention_heads=size.hidden // 128,
        num_key_value_heads=size.hidden // 512,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def measure(folder: Path, size: Size, quantization: str | None, is_compiled: bool) -> Result:
    from vllm import LLM, SamplingParams

    is_gpu = torch.cuda.is_available()
    compilation: dict[str, Any] = {"cudagraph_capture_sizes": list(size.batches)}
    if not is_compiled:
        compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    llm = LLM(
        str(folder),
        quantization=quantization,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=MAX_TOKENS,
        max_num_seqs=max(size.batches),
        gpu_memory_utilization=size.share_of_card,
        enforce_eager=not is_gpu,
        compilation_config=compilation if is_gpu else {"custom_ops": ["none"]},
    )
    prompts = torch.randint(
        size.vocabulary, (max(size.batches), PROMPT_TOKENS), generator=torch.manual_seed(1)
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts.tolist()]

    def generate(batch: int, tokens: int, **options: Any) -> Any:
        settings = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)
        return llm.generate(requests[:batch], settings, use_tqdm=False)

    def seconds(batch: int, tokens: int) -> float:
        start = time.perf_counter()
        generate(batch, tokens)
        return time.perf_counter() - start

    speeds = {}
    for batch in size.batches:
        # The best of three, less the time to the first token.
        whole, first = (min(seconds(batch, n) for _ in range(3)) for n in (size.new_tokens, 1))
        speeds[batch] = batch * (size.new_tokens - 1) / (whole - first)
    # Another engine may pick other tokens, so the graphs are checked against this one's prefill.
    (decoded,) = generate(1, size.new_tokens, logprobs=0)[0].outputs
    requests[0]["prompt_token_ids"] += decoded.token_ids
    prefilled = logprobs_of(generate(1, 1, prompt_logprobs=0)[0].prompt_logprobs[1:])
    compare(logprobs_of(decoded.logprobs), prefilled[PROMPT_TOKENS - 1 :], "decode and prefill")
    logprobs = prefilled[: PROMPT_TOKENS - 1]
    cache = llm.llm_engine.vllm_config.cache_config
    labels = kernel_labels() if quantization else {}
    return Result(speeds, logprobs, cache.num_gpu_blocks * cache.block_size, labels)


def logprobs_of(steps: list[dict[int, Any]]) -> list[float]:
    return [entry.logprob for step in steps for entry in step.values()]


def kernel_labels() -> dict[str, str]:
    if not torch.cuda.is_available():
        return {"card": processor_name(), "backend": "cpu", "variant": "native"}
    launcher = selection.launcher_for(torch.cuda.current_device())
    if not (launched := launcher.device.launched):
        raise click.ClickException("none of our kernels ran in vLLM")
    variant = " ".join(sorted(launched))
    return {"card": launcher.device.name, "backend": launcher.name, "variant": variant}


def in_own_process(function: Any, *arguments: Any) -> Any:
    """Only the end of its process is sure to give an engine's GPU memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(found: list[float], expected: list[float], sides: str) -> float:
    error = float((torch.tensor(found) - torch.tensor(expected)).abs().mean())
    if not error <= TOLERANCE:
        raise click.ClickException(f"{sides} differ in log-probabilities, by {error:.3f}")
    return error


@click.command()
@click.option("--toy", is_flag=True, help="Use a model small enough for a CPU.")
def main(toy: bool) -> None:
    """Compare vLLM with and without --quantization unweight."""
    size = TOY if toy else fitted(FULL, *torch.cuda.mem_get_info())
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.update(SETTINGS)
        os.environ.setdefault("VLLM_CACHE_ROOT", f"{temporary}/cache")
        folder = Path(temporary, "model")
        write_model(folder, size)
        torch.cuda.empty_cache()
        dense = in_own_process(measure, folder, size, None, False)
        for is_compiled in (False, True):
            packed = in_own_process(measure, folder, size, "unweight", is_compiled)
            error = compare(packed.logprobs, dense.logprobs, "Unweight and dense vLLM")
            for batch in size.batches:
                figures: dict[str, Any] = {"Layers": size.layers, "Batch": batch}
                if not is_compiled:  # Or the two would not be alike.
                    figures["Dense tokens/s"] = round(dense.tokens_per_second[batch], 1)
                    figures["Dense KV cache tokens"] = dense.kv_cache_tokens
                figures["Unweight tokens/s"] = round(packed.tokens_per_second[batch], 1)
                figures["Unweight KV cache tokens"] = packed.kv_cache_tokens
                figures["Log-probability error"] = round(error, 4)
                table = "vLLM, compiled" if is_compiled else "vLLM"
                print(json.dumps({"table": table, **packed.labels, **figures}), flush=True)


if __name__ == "__main__":
    main()
