"""The CPU backend: torch's tensors around the native kernels."""

import functools
import math
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight import _native
from unweight.codec import palette
from unweight.codec.forms import RESIDENT_FORMS
from unweight.codec.layout import padded
from unweight.plans import Choice, Hardware
from unweight.torch.internals import EXTENSION_FILE, to_dlpack
from unweight.torch.packed import CPU_PALETTE, Format, PackedWeight

LAYOUT = "cpu"
DEVICE = torch.device("cpu")
SKIPS_EXPERTS = True
PREFETCHES = False
# The native code's numbers for its kernels. With zero it picks by the tokens.
NATIVE_KERNELS = {"registers": 1, "panels": 2}

# AMX's peak is many times that of vectors, and only torch has kernels for it.
HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))
MAX_FUSED_TOKENS_BESIDE_AMX = 8
PANEL_BYTES_PER_THREAD = 1 << 20


# Our kernels run on torch's OpenMP threads, which would otherwise spin against ours.
_native.borrow_openmp(EXTENSION_FILE)


def pack(dense: Tensor, parts: int = 1) -> PackedWeight:
    """A BF16 matrix or stack in the CPU's memory, in the format that all others are made from."""
    bits = dense.detach().resolve_neg().view(torch.uint16).numpy()
    matrices = bits if bits.ndim == 3 else [bits]
    payloads = (torch.from_numpy(palette.pack(m, torch.get_num_threads())) for m in matrices)
    return PackedWeight(CPU_PALETTE, bits.shape, tuple(payloads), parts)


@functools.cache
def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def obstacle(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "the CPU's kernels read only its own memory"


def hardware(device: torch.device) -> Hardware:
    return Hardware(processor_name(), "cpu", torch.get_num_threads())


def repack(weight: PackedWeight, resident: str) -> PackedWeight:
    if resident == "palette":
        return weight
    rows = math.prod(weight.shape[:-1]) // len(weight.payloads)

    def recode(payload: Tensor) -> Tensor:
        if not rows * weight.columns:
            return payload
        threads = torch.get_num_threads()
        coded = palette.to_huffman(payload.numpy(), rows, weight.columns, threads)
        # The code suits weights of one scale. The kernels know either payload by its first bytes.
        return torch.from_numpy(coded) if coded.nbytes < payload.nbytes else payload

    return replace(weight.with_payloads(recode), format=Format(LAYOUT, resident))


def choices(device: torch.device, resident: str, tokens: int) -> list[Choice]:
    usual = "panels" if _native.are_panels_faster(tokens) else "registers"
    usual = "torch" if _torch_is_faster(tokens) else usual
    kernels = [kernel for kernel in (*NATIVE_KERNELS, "torch") if kernel != usual]
    return [Choice(RESIDENT_FORMS[resident].pipelines[0], kernel) for kernel in ("auto", *kernels)]


def scratch_bytes(rows: int, columns: int, resident: str, tokens: int, choice: Choice) -> int:
    # A thread transcodes at most one tall panel's rows, and widens 256 columns of them at a time.
    panel_rows = _native.MAX_PANEL_ROWS
    transcoded = 3 * panel_rows * padded(columns, 64) // 2 if resident == "huffman" else 0
    size = torch.get_num_threads() * (transcoded + 4 * panel_rows * min(padded(columns, 64), 256))
    if choice.kernel == "torch" or _torch_is_faster(tokens):
        size += 2 * columns * _torch_panel_rows(rows, columns, tokens)
    return size


def native_matrix(weight: PackedWeight) -> _native.Matrix:
    """The native object of a matrix. It keeps the payload alive."""
    matrix: _native.Matrix | None = weight.cache.get("matrix")
    if matrix is None:
        (payload,) = weight.payloads
        matrix = _native.Matrix(payload.numpy(), weight.rows, weight.columns, weight.form.id)
        weight.cache["matrix"] = matrix
    return matrix


def native_experts(gate_up: PackedWeight, down: PackedWeight) -> _native.Experts:
    """The native object of a layer's experts. It checks each when it is first routed to."""
    known: tuple[PackedWeight, _native.Experts] | None = gate_up.cache.get("experts")
    if known is None or known[0] is not down:
        twin = replace(gate_up)  # A cycle through the cache would delay freeing the payloads.

        def open_expert(number: int) -> tuple[list[_native.Matrix], _native.Matrix]:
            return [*map(native_matrix, twin.expert(number))], native_matrix(*down.expert(number))

        count, hidden, inner = down.shape
        known = gate_up.cache["experts"] = down, _native.Experts(count, hidden, inner, open_expert)
    return known[1]


def decode(weight: PackedWeight, experts: Iterable[int] | None = None) -> Tensor:
    out = torch.empty(weight.shape, dtype=torch.bfloat16, device="cpu")
    if out.ndim == 2:
        _native.prefer_huge_pages(out.data_ptr(), out.nbytes)
        return decode_rows(weight, 0, out)
    for number in range(len(out)) if experts is None else experts:
        decode_expert(weight, number, out[number])
    return out


def decode_rows(weight: PackedWeight, first_row: int, out: Tensor) -> Tensor:
    if out.numel():
        native_matrix(weight).decode(first_row, to_dlpack(out), torch.get_num_threads())
    return out


def decode_expert(weight: PackedWeight, number: int, out: Tensor) -> Tensor:
    matrices = weight.expert(number)
    for matrix, rows in zip(matrices, out.chunk(len(matrices)), strict=True):
        decode_rows(matrix, 0, rows)
    return out


def gather(weight: PackedWeight, indices: Tensor) -> Tensor:
    indices = indices.long().resolve_neg().contiguous()
    out = indices.new_empty((*indices.shape, weight.columns), dtype=torch.bfloat16)
    native_matrix(weight).gather(to_dlpack(indices), to_dlpack(out))
    return out


def multiply(weight: PackedWeight, x: Tensor, bias: Tensor | None, choice: Choice) -> Tensor | None:
    if x.dtype is torch.float16:
        wide = multiply(weight, x.float(), None if bias is None else bias.float(), choice)
        return None if wide is None else wide.half()
    is_bf16 = x.dtype is torch.bfloat16
    if not is_bf16 and x.dtype is not torch.float32:
        return None
    kernel, tokens = NATIVE_KERNELS.get(choice.kernel, 0), x.numel() // weight.columns
    if is_bf16 and not kernel and (choice.kernel == "torch" or _torch_is_faster(tokens)):
        return _multiply_with_torch(weight, x, bias)
    out = x.new_empty((*x.shape[:-1], weight.rows))
    native_matrix(weight).multiply(
        to_dlpack(x.contiguous()),
        None if bias is None else to_dlpack(bias),
        to_dlpack(out),
        torch.get_num_threads(),
        kernel,
    )
    return out


def multiply_together(
    weights: Sequence[PackedWeight], x: Tensor, biases: Sequence[Tensor | None]
) -> list[Tensor] | None:
    return None


def is_native(x: Tensor, tokens: int) -> bool:
    """Whether our own kernels are the way to multiply that many tokens of this type."""
    return x.dtype is torch.float32 or (x.dtype is torch.bfloat16 and not _torch_is_faster(tokens))


def swiglu(gate: PackedWeight, up: PackedWeight, down: PackedWeight, x: Tensor) -> Tensor | None:
    if not is_native(x, x.numel() // gate.columns):
        return None
    out = x.new_empty((*x.shape[:-1], down.rows))
    _native.swiglu(
        native_matrix(gate),
        native_matrix(up),
        native_matrix(down),
        to_dlpack(x.contiguous()),
        to_dlpack(out),
        torch.get_num_threads(),
    )
    return out


def experts(
    gate_up: PackedWeight, down: PackedWeight, x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor | None:
    if not is_native(x, 1):
        return None
    out = x.new_empty(x.shape)
    native_experts(gate_up, down).run(
        to_dlpack(x.contiguous()),
        to_dlpack(chosen.long().contiguous()),
        to_dlpack(weights.float().contiguous()),
        to_dlpack(out),
        torch.get_num_threads(),
    )
    return out


def _torch_is_faster(tokens: int) -> bool:
    return HAS_AMX and tokens > MAX_FUSED_TOKENS_BESIDE_AMX


def _torch_panel_rows(rows: int, columns: int, tokens: int) -> int:
    # Each panel reads all the activations again, so it is at least as large as they are.
    wanted = max(PANEL_BYTES_PER_THREAD * torch.get_num_threads() // (2 * columns), tokens)
    return min(rows, padded(wanted, 64))


def _multiply_with_torch(weight: PackedWeight, x: Tensor, bias: Tensor | None) -> Tensor:
    rows, columns = weight.shape
    flat = x.reshape(-1, columns)
    panel_rows = _torch_panel_rows(rows, columns, len(flat))
    scratch, out = x.new_empty((panel_rows, columns)), x.new_empty((len(flat), rows))
    for first in range(0, rows, panel_rows):
        panel = decode_rows(weight, first, scratch[: rows - first])
        span = slice(first, first + panel_rows)
        out[:, span] = F.linear(flat, panel, None if bias is None else bias[span])
    return out.view(*x.shape[:-1], rows)
