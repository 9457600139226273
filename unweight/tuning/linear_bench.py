"""Times one compressed Linear against torch's dense ones."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from unweight import _native
from unweight.torch.backends import backend_for
from unweight.torch.layers.linear import Linear
from unweight.torch.loading.device_map import one_device
from unweight.tuning.timing import COLD_BYTES, median_seconds, memory_reader

# isort: split
import torch  # After unweight.torch, which says how to install it.
from torch import Tensor, nn

# Without BF16 instructions torch's BF16 matmul takes seconds beyond this, and FP32 is its best.
MAX_TOKENS_FOR_EMULATED_BF16 = 16
HAS_BF16_INSTRUCTIONS = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
GPU_CALLS = 32  # At least this many precede each wait, which would otherwise be much of the time.


def _gpu_memory_reader(device: torch.device) -> Callable[[], None]:
    memory = torch.ones(COLD_BYTES // 4, dtype=torch.float32, device=device)

    def read() -> None:
        for _ in range(GPU_CALLS):
            memory.sum()
        torch.accelerator.synchronize(device)

    return read


@torch.inference_mode()
def bench_linear(
    rows: int,
    columns: int,
    batch_sizes: Sequence[int],
    threads: int | None = None,
    device_name: str = "cpu",
) -> dict[str, Any]:
    """On a GPU the times include launching, as they do in a model that runs layer by layer."""
    device = one_device(device_name)
    hardware, is_cpu = backend_for(device).hardware(device), device.type == "cpu"
    threads = threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    dense = nn.Linear(columns, rows, bias=False, dtype=torch.bfloat16)
    dense.weight.copy_(torch.randn(rows, columns) * 0.02)
    ours = Linear.from_linear(dense.to(device))
    assert ours.packed
    packed_bytes = ours.packed.nbytes
    wide = copy.deepcopy(dense).float()
    # Copies take turns, so that none is still in the cache when its turn comes again.
    count = min(1 + COLD_BYTES // packed_bytes, 4096)
    pools: dict[str, list[nn.Linear]] = {
        "unweight": [Linear.from_linear(dense) for _ in range(count)],
        "bf16": [copy.deepcopy(dense) for _ in range(1 + count * 3 // 4)],
        "fp32": [copy.deepcopy(wide) for _ in range(1 + count * 3 // 8)],
    }
    turns = {name: itertools.cycle(pool) for name, pool in pools.items()}
    read_memory = memory_reader(threads) if is_cpu else _gpu_memory_reader(device)

    def candidate(name: str, x: Tensor, calls: int) -> Callable[[], None]:
        def run() -> None:
            for layer in itertools.islice(turns[name], calls):
                layer(x)
            if not is_cpu:
                torch.accelerator.synchronize(device)

        return run

    results = []
    for tokens in batch_sizes:
        x = torch.randn(tokens, columns).bfloat16().to(device)
        inputs = {"unweight": x, "bf16": x, "fp32": x.float()}
        if is_cpu and tokens > MAX_TOKENS_FOR_EMULATED_BF16 and not HAS_BF16_INSTRUCTIONS:
            del inputs["bf16"]
        calls = max(1, count // tokens) if is_cpu else max(count, GPU_CALLS)
        candidates = {name: candidate(name, given, calls) for name, given in inputs.items()}
        seconds = median_seconds({**candidates, "memory": read_memory}, 11 if tokens <= 64 else 5)
        ceiling = COLD_BYTES * (1 if is_cpu else GPU_CALLS) / seconds.pop("memory")
        expected = wide(x.float())
        results.append(
            {
                "tokens": tokens,
                "milliseconds": {name: 1e3 * time / calls for name, time in seconds.items()},
                "speedup": {
                    n: t / seconds["unweight"] for n, t in seconds.items() if n != "unweight"
                },
                "weight_gb_per_second": packed_bytes * calls / seconds["unweight"] / 1e9,
                "ceiling_gb_per_second": ceiling / 1e9,
                "relative_error": float((ours(x).float() - expected).norm() / expected.norm()),
            }
        )
    return {
        "processor": hardware.name,
        "backend": hardware.backend,
        "isa": _native.active_isa(),
        "threads": threads,
        "torch": str(torch.__version__),
        "shape": [rows, columns],
        "bits_per_weight": 8 * packed_bytes / (rows * columns),
        "batches": results,
    }
