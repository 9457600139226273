"""The CPU backend. Native code takes addresses, so layouts are made sure of here."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight import _native
from unweight.codec import palette
from unweight.codec.layout import padded

PAYLOAD_DTYPE = torch.uint8

# With AVX-512 BF16 or AMX, torch multiplies a rebuilt panel faster than our FP32 kernels can.
TORCH_HAS_BF16_KERNELS = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
MOST_FUSED_TOKENS_BESIDE_BF16_KERNELS = 8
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


def from_host(payload: Tensor, rows: int, columns: int, device: torch.device) -> Tensor:
    return payload


def decode(payload: Tensor, rows: int, columns: int) -> Tensor:
    out = torch.empty((rows, columns), dtype=torch.bfloat16, device="cpu")
    _native.prefer_huge_pages(out.data_ptr(), out.nbytes)
    return _decode_rows(payload, rows, 0, out)


def _decode_rows(payload: Tensor, rows: int, first_row: int, out: Tensor) -> Tensor:
    count, columns = out.shape
    if count and columns:
        matrix = (payload.data_ptr(), payload.nbytes, rows, columns)
        threads = torch.get_num_threads()
        _native.matrix_decode(*matrix, first_row, first_row + count, out.data_ptr(), threads)
    return out


def gather(payload: Tensor, rows: int, columns: int, indices: Tensor) -> Tensor:
    indices = indices.long().contiguous()
    out = payload.new_empty((*indices.shape, columns), dtype=torch.bfloat16)
    matrix = (payload.data_ptr(), payload.nbytes, rows, columns)
    _native.matrix_gather(*matrix, indices.data_ptr(), indices.numel(), out.data_ptr())
    return out


def multiply(
    payload: Tensor, rows: int, columns: int, x: Tensor, bias: Tensor | None
) -> Tensor | None:
    if x.dtype is torch.float16:
        wide = multiply(payload, rows, columns, x.float(), None if bias is None else bias.float())
        return None if wide is None else wide.half()
    tokens, is_bf16 = x.numel() // columns, x.dtype is torch.bfloat16
    if not is_bf16 and x.dtype is not torch.float32:
        return None
    if TORCH_HAS_BF16_KERNELS and is_bf16 and tokens > MOST_FUSED_TOKENS_BESIDE_BF16_KERNELS:
        return _multiply_with_torch(payload, rows, x, bias)
    x = x.contiguous()
    out = x.new_empty((*x.shape[:-1], rows))
    _native.matrix_multiply(
        payload.data_ptr(),
        payload.nbytes,
        rows,
        columns,
        x.data_ptr(),
        tokens,
        is_bf16,
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
        torch.get_num_threads(),
    )
    return out


def _multiply_with_torch(payload: Tensor, rows: int, x: Tensor, bias: Tensor | None) -> Tensor:
    columns = x.shape[-1]
    flat = x.reshape(-1, columns)
    # Each panel reads all the activations again, so it is at least as large as they are.
    panel_rows = max(PANEL_BYTES_PER_THREAD * torch.get_num_threads() // (2 * columns), len(flat))
    panel_rows = min(rows, padded(panel_rows, 64))
    scratch, out = x.new_empty((panel_rows, columns)), x.new_empty((len(flat), rows))
    for first in range(0, rows, panel_rows):
        panel = _decode_rows(payload, rows, first, scratch[: rows - first])
        span = slice(first, first + panel_rows)
        out[:, span] = F.linear(flat, panel, None if bias is None else bias[span])
    return out.view(*x.shape[:-1], rows)
