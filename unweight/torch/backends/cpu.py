"""The CPU backend. Native code takes addresses, so layouts are made sure of here."""

import ctypes
import functools
import platform
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight import _native
from unweight.codec import palette
from unweight.codec.layout import padded
from unweight.plans import PIPELINES, Choice, Hardware
from unweight.torch.backends.stacks import Stack

PAYLOAD_DTYPES = {"palette": torch.uint8, "huffman": torch.int16}
# The native code's numbers for its kernels. With zero it picks by the tokens.
NATIVE_KERNELS = {"registers": 1, "panels": 2}

# AMX's peak is many times that of vectors, and only torch has kernels for it.
HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))
MOST_FUSED_TOKENS_BESIDE_AMX = 8
PANEL_BYTES_PER_THREAD = 1 << 20


def _borrow_torch_threads() -> None:
    """Run our kernels on torch's OpenMP pool. Without one, they start threads of their own."""
    # A look-up through torch's extension module searches the libraries that it depends on.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        _native.borrow_openmp(ctypes.cast(parallel, ctypes.c_void_p).value or 0)


_borrow_torch_threads()


def pack(weight: Tensor) -> Tensor:
    bits = weight.detach().view(torch.uint16).numpy()
    return torch.from_numpy(palette.pack(bits, torch.get_num_threads()))


@functools.cache
def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def hardware(device: torch.device) -> Hardware:
    return Hardware(processor_name(), "cpu", torch.get_num_threads())


def repack(payload: Tensor, rows: int, columns: int, resident: str) -> Tensor:
    if resident == "palette":
        return payload
    coded = palette.to_huffman(payload.numpy(), rows, columns, torch.get_num_threads())
    return torch.from_numpy(coded).view(PAYLOAD_DTYPES[resident])


def choices(device: torch.device, resident: str, tokens: int) -> list[Choice]:
    usual = "registers" if tokens <= _native.most_tokens_in_registers() else "panels"
    usual = "torch" if _torch_is_faster(tokens) else usual
    kernels = [kernel for kernel in (*NATIVE_KERNELS, "torch") if kernel != usual]
    return [Choice(PIPELINES[resident][0], kernel) for kernel in ("auto", *kernels)]


def scratch_bytes(rows: int, columns: int, resident: str, tokens: int, choice: Choice) -> int:
    # A thread transcodes at most one tall panel's rows, and widens 256 columns of them at a time.
    panel_rows = _native.MOST_PANEL_ROWS
    transcoded = 3 * panel_rows * padded(columns, 64) // 2 if resident == "huffman" else 0
    size = torch.get_num_threads() * (transcoded + 4 * panel_rows * min(padded(columns, 64), 256))
    if choice.kernel == "torch" or _torch_is_faster(tokens):
        size += 2 * columns * _torch_panel_rows(rows, columns, tokens)
    return size


def describe(payload: Tensor, rows: int, columns: int) -> tuple[int, int, int, int, bool]:
    return payload.data_ptr(), payload.nbytes, rows, columns, payload.dtype is torch.int16


def describe_experts(gate_up: Stack, down: Stack) -> tuple[int, int, int, int, int, bool]:
    tables = gate_up.tensors[0].data_ptr(), down.tensors[0].data_ptr()
    return *tables, down.experts, down.rows, down.columns, down.is_huffman


def decode(payload: Tensor, rows: int, columns: int) -> Tensor:
    out = torch.empty((rows, columns), dtype=torch.bfloat16, device="cpu")
    _native.prefer_huge_pages(out.data_ptr(), out.nbytes)
    return decode_rows(payload, rows, 0, out)


def decode_rows(payload: Tensor, rows: int, first_row: int, out: Tensor) -> Tensor:
    count, columns = out.shape
    if count and columns:
        matrix, threads = describe(payload, rows, columns), torch.get_num_threads()
        _native.matrix_decode(matrix, first_row, first_row + count, out.data_ptr(), threads)
    return out


def gather(payload: Tensor, rows: int, columns: int, indices: Tensor) -> Tensor:
    indices = indices.long().contiguous()
    out = payload.new_empty((*indices.shape, columns), dtype=torch.bfloat16)
    _native.matrix_gather(
        describe(payload, rows, columns), indices.data_ptr(), indices.numel(), out.data_ptr()
    )
    return out


def multiply(
    payload: Tensor, rows: int, columns: int, x: Tensor, bias: Tensor | None, choice: Choice
) -> Tensor | None:
    if x.dtype is torch.float16:
        wide = multiply(
            payload, rows, columns, x.float(), None if bias is None else bias.float(), choice
        )
        return None if wide is None else wide.half()
    tokens, is_bf16 = x.numel() // columns, x.dtype is torch.bfloat16
    if not is_bf16 and x.dtype is not torch.float32:
        return None
    kernel = NATIVE_KERNELS.get(choice.kernel, 0)
    if is_bf16 and not kernel and (choice.kernel == "torch" or _torch_is_faster(tokens)):
        return _multiply_with_torch(payload, rows, x, bias)
    x = x.contiguous()
    out = x.new_empty((*x.shape[:-1], rows))
    _native.matrix_multiply(
        describe(payload, rows, columns),
        x.data_ptr(),
        tokens,
        is_bf16,
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
        torch.get_num_threads(),
        kernel,
    )
    return out


def is_native(x: Tensor, tokens: int) -> bool:
    return x.dtype is torch.float32 or (x.dtype is torch.bfloat16 and not _torch_is_faster(tokens))


def swiglu(matrices: list[tuple[Tensor, int, int]], x: Tensor) -> Tensor | None:
    tokens, is_bf16 = x.numel() // x.shape[-1], x.dtype is torch.bfloat16
    if not is_native(x, tokens):
        return None
    x, out = x.contiguous(), x.new_empty((*x.shape[:-1], matrices[2][1]))
    described = [describe(*matrix) for matrix in matrices]
    _native.swiglu(
        described, x.data_ptr(), tokens, is_bf16, out.data_ptr(), torch.get_num_threads()
    )
    return out


def experts(
    gate_up: Stack, down: Stack, x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor | None:
    if not is_native(x, 1):
        return None
    x, chosen, weights = x.contiguous(), chosen.long().contiguous(), weights.float().contiguous()
    out = torch.empty_like(x)
    _native.experts(
        describe_experts(gate_up, down),
        chosen.data_ptr(),
        weights.data_ptr(),
        chosen.shape[1],
        x.data_ptr(),
        len(x),
        x.dtype is torch.bfloat16,
        out.data_ptr(),
        torch.get_num_threads(),
    )
    return out


def _torch_is_faster(tokens: int) -> bool:
    return HAS_AMX and tokens > MOST_FUSED_TOKENS_BESIDE_AMX


def _torch_panel_rows(rows: int, columns: int, tokens: int) -> int:
    # Each panel reads all the activations again, so it is at least as large as they are.
    wanted = max(PANEL_BYTES_PER_THREAD * torch.get_num_threads() // (2 * columns), tokens)
    return min(rows, padded(wanted, 64))


def _multiply_with_torch(payload: Tensor, rows: int, x: Tensor, bias: Tensor | None) -> Tensor:
    columns = x.shape[-1]
    flat = x.reshape(-1, columns)
    panel_rows = _torch_panel_rows(rows, columns, len(flat))
    scratch, out = x.new_empty((panel_rows, columns)), x.new_empty((len(flat), rows))
    for first in range(0, rows, panel_rows):
        panel = decode_rows(payload, rows, first, scratch[: rows - first])
        span = slice(first, first + panel_rows)
        out[:, span] = F.linear(flat, panel, None if bias is None else bias[span])
    return out.view(*x.shape[:-1], rows)
