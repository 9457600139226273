"""The operations on a `PackedWeight`, as plain functions and as torch operators.

Going through torch's dispatcher costs about as much as a small matrix's whole product, so an
operator is used only when autograd or a tracer has to see the call.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight.plans import Choice
from unweight.torch import backends
from unweight.torch.internals import is_watched
from unweight.torch.packed import PackedWeight, from_fields

# An operator is given only payloads, and finds here what has been prepared for them.
_by_payload: weakref.WeakValueDictionary[int, PackedWeight] = weakref.WeakValueDictionary()


def fields_of(weight: PackedWeight) -> tuple[list[Tensor], str, str, list[int], int]:
    """The first arguments of each operator on payloads."""
    _by_payload[id(weight.payloads[0])] = weight
    return list(weight.payloads), *weight.format, list(weight.shape), weight.parts


def _weight_of(*fields: Any) -> PackedWeight:
    weight = from_fields(*fields)
    known = _by_payload.get(id(weight.payloads[0]))
    is_same = known and (known.format, known.shape) == (weight.format, weight.shape)
    return known if known and is_same else weight


def _runnable(weight: PackedWeight) -> PackedWeight:
    if backends.can_run(weight):
        return weight
    return backends.place(weight, weight.device, weight.resident)


def decode(weight: PackedWeight) -> Tensor:
    """The dense BF16 values."""
    if is_watched(weight.payloads[0]):
        dense: Tensor = decode_op(*fields_of(weight))
        return dense
    return backends.decode(weight)


def gather(weight: PackedWeight, indices: Tensor) -> Tensor:
    """The BF16 rows with these indices."""
    if is_watched(indices) or is_watched(weight.payloads[0]):
        rows: Tensor = gather_op(*fields_of(weight), indices)
        return rows
    if indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"indices must be int64 or int32, not {indices.dtype}")
    _check_device(weight, indices)
    return backends.backend_of(weight).gather(weight, indices)


def multiply(weight: PackedWeight, x: Tensor, bias: Tensor | None, choice: Choice) -> Tensor:
    """`F.linear` on plain tensors, unseen by autograd and tracers. The result has `x`'s type."""
    if weight.matmuls and bias is None:
        prepared = weight.matmuls.get((x.shape, x.dtype, x.device, choice))
        if prepared:
            return prepared(x)
    if x.shape[-1:] != (weight.columns,):
        raise RuntimeError(
            f"an input of shape {tuple(x.shape)} cannot meet {weight.columns} features"
        )
    _check_device(weight, x)
    backend, dtype = backends.backend_of(weight), x.dtype
    if bias is not None:
        _check_device(weight, bias)
        if bias.dtype is not dtype or bias.shape != (weight.rows,):
            bias = bias.to(dtype).expand(weight.rows)
        bias = bias.resolve_neg().contiguous()
    if choice.pipeline != "full" and weight.rows and x.numel():
        fused = backend.multiply(weight, x, bias, choice)
        if fused is not None:
            return fused
    if not dtype.is_floating_point:
        raise RuntimeError(f"the input must be floating point, not {dtype}")
    # For a strided input torch picks its matmul by whether the weight requires a gradient, as the
    # parameters of a freshly loaded model do.
    dense = backend.decode(weight).to(dtype).requires_grad_()
    with torch.no_grad():
        return F.linear(x, dense, bias)


def _check_device(weight: PackedWeight, other: Tensor) -> None:
    if other.device != weight.device:
        raise RuntimeError(f"the weights are on {weight.device} but an input on {other.device}")


@torch.library.custom_op("unweight::decode", mutates_args=())
def decode_op(
    payloads: Sequence[Tensor], layout: str, resident: str, shape: Sequence[int], parts: int
) -> Tensor:
    return backends.decode(_weight_of(payloads, layout, resident, shape, parts))


@torch.library.custom_op("unweight::gather", mutates_args=())
def gather_op(
    payloads: Sequence[Tensor],
    layout: str,
    resident: str,
    shape: Sequence[int],
    parts: int,
    indices: Tensor,
) -> Tensor:
    weight = _runnable(_weight_of(payloads, layout, resident, shape, parts))
    _check_device(weight, indices)
    return backends.backend_of(weight).gather(weight, indices)


@torch.library.custom_op("unweight::multiply", mutates_args=())
def multiply_op(
    payloads: Sequence[Tensor],
    layout: str,
    resident: str,
    shape: Sequence[int],
    parts: int,
    x: Tensor,
    bias: Tensor | None,
    pipeline: str,
    kernel: str,
    decoder_sms: int,
) -> Tensor:
    weight = _runnable(_weight_of(payloads, layout, resident, shape, parts))
    return multiply(weight, x, bias, Choice(pipeline, kernel, decoder_sms))


@torch.library.custom_op("unweight::linear", mutates_args=())
def linear_op(
    x: Tensor, weight: Tensor, bias: Tensor | None, pipeline: str, kernel: str, decoder_sms: int
) -> Tensor:
    """What autograd and tracers see of a layer. A compressed `weight` lowers it to `multiply`."""
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


@decode_op.register_fake
def _fake_decode(payloads: list[Tensor], _: str, __: str, shape: list[int], parts: int) -> Tensor:
    return payloads[0].new_empty(shape, dtype=torch.bfloat16)


@gather_op.register_fake
def _fake_gather(*arguments: Any) -> Tensor:
    _, _, _, shape, _, indices = arguments
    rows: Tensor = indices.new_empty((*indices.shape, shape[1]), dtype=torch.bfloat16)
    return rows


@multiply_op.register_fake
def _fake_multiply(*arguments: Any) -> Tensor:
    _, _, _, shape, _, x, *_ = arguments
    out: Tensor = x.new_empty((*x.shape[:-1], shape[0]))
    return out


@linear_op.register_fake
def _fake_linear(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of the input and the bias. It decodes again, so no dense weight is saved."""
    (weight,), (for_x, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    assert not for_weight, "a weight that is trained is dense, and takes torch's own path"
    grad_x = grad @ weight.to(grad.dtype) if for_x else None
    grad_bias = grad.sum_to_size(weight.shape[0]) if for_bias else None
    return grad_x, None, grad_bias, None, None, None


linear_op.register_autograd(_linear_backward, setup_context=_save_weight)
