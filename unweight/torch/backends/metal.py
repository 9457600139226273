"""Apple's backend: the kernels of offsets.metal, which torch compiles at first use."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight.codec.layout import padded
from unweight.plans import Choice, Hardware
from unweight.torch.backends import offsets, slices, stock
from unweight.torch.backends.offsets import (
    COLUMN_ALIGNMENT,
    GROUP_ROWS,
    Offsets,
    is_raw,
    offsets_of,
)
from unweight.torch.packed import PackedWeight

LAYOUT = offsets.LAYOUT
DEVICE = torch.device("mps")
SKIPS_EXPERTS = True
PREFETCHES = False
MAX_TOKENS = 8  # Each count up to this has a kernel. With more, torch multiplies decoded slices.
LANES = 32  # The kernels' kLanes.

repack = offsets.repack
choices = stock.choices
multiply_together = stock.multiply_together
swiglu = stock.swiglu


def source() -> str:
    return Path(__file__).with_name("offsets.metal").read_text(encoding="utf-8")


@functools.cache
def _library() -> Any:
    return torch.mps.compile_shader(source())


@functools.cache  # torch builds a pipeline at each look-up.
def _kernel(name: str) -> Callable[..., None]:
    kernel: Callable[..., None] = getattr(_library(), name)
    return kernel


def _launch(name: str, form: Offsets, *arguments: Tensor | int, threads: tuple[int, ...]) -> None:
    """Queue a kernel. Its tensors must be contiguous, as torch passes no strides."""
    group_size = (LANES, 1, 1)[: len(threads)]
    _kernel(name)(*form, _chunks(form), *arguments, threads=threads, group_size=group_size)


def _chunks(form: Offsets) -> int:
    return 2 * form.pairs.shape[2] // COLUMN_ALIGNMENT


def _groups(weight: PackedWeight) -> int:
    return padded(weight.rows, GROUP_ROWS) // GROUP_ROWS


def obstacle(device: torch.device) -> str | None:
    return None if device.type == DEVICE.type else "Metal runs only on Apple's GPUs"


def hardware(device: torch.device) -> Hardware:
    return Hardware(stock.device_name(device), "metal", 1)


def scratch_bytes(rows: int, columns: int, resident: str, tokens: int, choice: Choice) -> int:
    if tokens <= MAX_TOKENS:
        return 0
    return 2 * min(padded(rows, GROUP_ROWS), slices.slice_rows(columns)) * columns


def _decode_groups(form: Offsets, first: int, stop: int) -> Tensor:
    shape = (stop - first) * GROUP_ROWS, _chunks(form) * COLUMN_ALIGNMENT
    out = form.pairs.new_empty(shape, dtype=torch.bfloat16)
    _launch("decode_groups", form, out, first, threads=(_chunks(form), stop - first))
    return out


def decode(weight: PackedWeight, experts: Iterable[int] | None = None) -> Tensor:
    return slices.decode(_decode_groups, weight, experts)


def gather(weight: PackedWeight, indices: Tensor) -> Tensor:
    if is_raw(weight):
        return stock.gather(weight, indices)
    form = offsets_of(weight)
    bits = form.values.new_empty((*indices.shape, _chunks(form) * COLUMN_ALIGNMENT))
    if count := indices.numel():
        rows = indices.long().resolve_neg().contiguous()
        _launch("gather_rows", form, bits, rows, weight.rows, threads=(_chunks(form), count))
    return bits[..., : weight.columns].contiguous().view(torch.bfloat16)


def _in_chunks(x: Tensor) -> Tensor:
    """`x` as the kernels load it: aligned, and with zeros to meet the weights' padding."""
    if padding := -x.shape[-1] % COLUMN_ALIGNMENT:
        x = F.pad(x, (0, padding))
    if x.is_contiguous() and not x.storage_offset() % COLUMN_ALIGNMENT and not x.is_neg():
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _is_fused(weight: PackedWeight, x: Tensor) -> bool:
    is_short = x.numel() <= MAX_TOKENS * x.shape[-1]
    return is_short and x.dtype is torch.bfloat16 and not is_raw(weight)


def multiply(weight: PackedWeight, x: Tensor, bias: Tensor | None, choice: Choice) -> Tensor | None:
    if not _is_fused(weight, x):
        return slices.multiply(_decode_groups, weight, x, bias) if x.is_floating_point() else None
    out, name = x.new_empty((*x.shape[:-1], weight.rows)), f"multiply_{x.numel() // weight.columns}"
    x = _in_chunks(x)
    biases = (x, 0) if bias is None else (bias, 1)  # Every buffer must be bound.
    threads = LANES, _groups(weight)
    _launch(name, offsets_of(weight), out, x, *biases, weight.rows, threads=threads)
    return out


def experts(
    gate_up: PackedWeight, down: PackedWeight, x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor | None:
    if not x.is_floating_point():
        return None
    if not (_is_fused(gate_up, x) and _is_fused(down, x)):
        return slices.experts(_decode_groups, gate_up, down, x, chosen, weights)
    chosen = chosen.long().resolve_neg().contiguous()
    gate, up = _multiply_routes(gate_up, x, chosen).chunk(2, -1)
    return slices.weighted_sum(_multiply_routes(down, F.silu(gate) * up, chosen), weights)


def _multiply_routes(stack: PackedWeight, x: Tensor, chosen: Tensor) -> Tensor:
    """A row for each route. `x` has a row for each token, or else for each route."""
    routes = chosen.numel()
    out, sizes = x.new_empty((routes, stack.rows)), (routes // len(x), stack.shape[0], stack.rows)
    threads = LANES, _groups(stack), routes
    _launch(
        "multiply_routes", offsets_of(stack), out, _in_chunks(x), chosen, *sizes, threads=threads
    )
    return out
