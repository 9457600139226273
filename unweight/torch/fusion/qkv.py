"""Runs an attention module's q, k and v projections as one GPU launch."""

from typing import Any

import torch
from torch import Tensor, nn

from unweight.torch.backends import backend_of
from unweight.torch.guard.calls import call_obstacle, module_obstacle
from unweight.torch.guard.plain import stand_in
from unweight.torch.layers.linear import Linear

_NAMES = ("q_proj", "k_proj", "v_proj")


class _Projections:
    """The first that is called computes all three, and the others collect their results."""

    def __init__(self, linears: list[Linear]) -> None:
        self._linears = linears
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def project(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            self._input, self._outputs = x, dict(enumerate(self._together(x) or ()))
        output = self._outputs.pop(index, None)
        if not self._outputs:
            self._input = None
        return self._linears[index](x) if output is None else output

    def _together(self, x: Tensor) -> list[Tensor] | None:
        if torch.is_grad_enabled() or call_obstacle(x) or not x.ndim or not x.numel():
            return None
        weights, biases = [], []
        for linear in self._linears:
            pipeline, kernel, _ = linear.choice_for(x.numel() // x.shape[-1])
            weight, bias = linear.packed, linear.bias
            if (
                not weight
                or (weight.columns, weight.device) != (x.shape[-1], x.device)
                or not weight.rows
                or pipeline == "full"
                or kernel != "auto"  # A plan has chosen for this matrix alone.
                or not (bias is None or _is_ready(bias, weight.rows, x))
                or module_obstacle("", linear)
            ):
                return None
            weights.append(weight)
            biases.append(bias)
        return backend_of(weights[0]).multiply_together(weights, x, biases)


def _is_ready(bias: Tensor, rows: int, x: Tensor) -> bool:
    is_plain = type(bias) in (Tensor, nn.Parameter) and bias.is_contiguous() and not bias.is_neg()
    return is_plain and (bias.shape, bias.dtype, bias.device) == ((rows,), x.dtype, x.device)


def with_fused_qkv(attention: nn.Module) -> nn.Module:
    """A stand-in for `attention` whose three projections share a launch, or else the module itself.

    The caller must know that its `forward` only calls them, and leaves their input unchanged.
    """
    linears: list[Any] = [attention._modules.get(name) for name in _NAMES]
    if any(type(linear) is not Linear for linear in linears):
        return attention
    project = _Projections(linears).project
    calls = {name: lambda x, i=i: project(i, x) for i, name in enumerate(_NAMES)}
    fused: nn.Module = stand_in(attention, **calls)
    return fused
