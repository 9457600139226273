"""The operations on a payload, as plain functions and as torch operators.

Going through torch's dispatcher costs about as much as a small matrix's whole product, so an
operator is used only when autograd or a tracer has to see the call.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight.plans import Choice
from unweight.torch.backends import backend_of


def is_traced(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def decode(payload: Tensor, rows: int, columns: int) -> Tensor:
    return (_decode_op if is_traced(payload) else _decode)(payload, rows, columns)


def gather(payload: Tensor, rows: int, columns: int, indices: Tensor) -> Tensor:
    return (_gather_op if is_traced(indices) else _gather)(payload, rows, columns, indices)


def linear(
    payload: Tensor, rows: int, columns: int, x: Tensor, bias: Tensor | None, choice: Choice
) -> Tensor:
    needs_grad = torch.is_grad_enabled() and (
        x.requires_grad or (bias is not None and bias.requires_grad)
    )
    if needs_grad or is_traced(x):
        traced: Tensor = _linear_op(payload, rows, columns, x, bias, *choice)
        return traced
    return _linear(payload, rows, columns, x, bias, choice)


def _decode(payload: Tensor, rows: int, columns: int) -> Tensor:
    return backend_of(payload).decode(payload, rows, columns)


def _gather(payload: Tensor, rows: int, columns: int, indices: Tensor) -> Tensor:
    if indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"indices must be int64 or int32, not {indices.dtype}")
    _check_device(payload, indices)
    return backend_of(payload).gather(payload, rows, columns, indices)


def _linear(
    payload: Tensor, rows: int, columns: int, x: Tensor, bias: Tensor | None, choice: Choice
) -> Tensor:
    if x.shape[-1:] != (columns,):
        raise RuntimeError(f"an input of shape {tuple(x.shape)} cannot meet {columns} features")
    _check_device(payload, x)
    backend, dtype = backend_of(payload), x.dtype
    if bias is not None:
        _check_device(payload, bias)
        bias = bias.to(dtype).expand(rows).contiguous()
    if choice.pipeline != "full" and rows and x.numel():
        fused = backend.multiply(payload, rows, columns, x, bias, choice)
        if fused is not None:
            return fused
    if not dtype.is_floating_point:
        raise RuntimeError(f"the input must be floating point, not {dtype}")
    # For a strided input torch picks its matmul by whether the weight requires a gradient, as the
    # parameters of a freshly loaded model do.
    weight = backend.decode(payload, rows, columns).to(dtype).requires_grad_()
    with torch.no_grad():
        return F.linear(x, weight, bias)


def _check_device(payload: Tensor, other: Tensor) -> None:
    if not (payload.is_cpu and other.is_cpu) and payload.device != other.device:
        raise RuntimeError(f"the weights are on {payload.device} but an input on {other.device}")


_decode_op = torch.library.custom_op("unweight::decode", _decode, mutates_args=())
_gather_op = torch.library.custom_op("unweight::gather", _gather, mutates_args=())


@torch.library.custom_op("unweight::linear", mutates_args=())
def _linear_op(
    payload: Tensor,
    rows: int,
    columns: int,
    x: Tensor,
    bias: Tensor | None,
    pipeline: str,
    kernel: str,
    decoder_sms: int,
) -> Tensor:
    return _linear(payload, rows, columns, x, bias, Choice(pipeline, kernel, decoder_sms))


@_decode_op.register_fake
def _fake_decode(payload: Tensor, rows: int, columns: int) -> Tensor:
    return payload.new_empty((rows, columns), dtype=torch.bfloat16)


@_gather_op.register_fake
def _fake_gather(payload: Tensor, rows: int, columns: int, indices: Tensor) -> Tensor:
    return payload.new_empty((*indices.shape, columns), dtype=torch.bfloat16)


@_linear_op.register_fake
def _fake_linear(payload: Tensor, rows: int, columns: int, x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


def _save_payload(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    payload, ctx.rows, ctx.columns, *_ = inputs
    ctx.save_for_backward(payload)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Decodes again, so that a training step holds no dense weights between its two passes."""
    grad_x = grad_bias = None
    if ctx.needs_input_grad[3]:
        grad_x = grad @ decode(ctx.saved_tensors[0], ctx.rows, ctx.columns).to(grad.dtype)
    if ctx.needs_input_grad[4]:
        grad_bias = grad.sum_to_size(ctx.rows)
    return None, None, None, grad_x, grad_bias, None, None, None


_linear_op.register_autograd(_linear_backward, setup_context=_save_payload)
