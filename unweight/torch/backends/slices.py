"""Runs a weight in the offset layout by decoding a slice of its rows at a time.

The scratch is then bounded, however large the matrix. A backend supplies the decoder.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight.codec.layout import padded
from unweight.torch.backends.offsets import (
    COLUMN_ALIGNMENT,
    GROUP_ROWS,
    Offsets,
    is_raw,
    offsets_of,
    padded_shape,
    raw_values,
)
from unweight.torch.packed import PackedWeight

SLICE_WEIGHTS = 1 << 24

# The padded BF16 rows of the groups from the first number up to the second.
Decoder = Callable[[Offsets, int, int], Tensor]


def slice_rows(columns: int) -> int:
    return padded(max(1, SLICE_WEIGHTS // padded(columns, COLUMN_ALIGNMENT)), GROUP_ROWS)


def _slices(decoder: Decoder, weight: PackedWeight, expert: int) -> Iterator[tuple[slice, Tensor]]:
    """Each slice's place among the rows of a matrix or of one expert, and its values."""
    rows, columns, step = weight.rows, weight.columns, slice_rows(weight.columns)
    above = expert * padded_shape(weight)[0]
    for first in range(0, rows, step):
        stop = min(rows, first + step)
        if is_raw(weight):
            yield slice(first, stop), raw_values(weight).view(-1, rows, columns)[expert, first:stop]
        else:
            groups = (above + first) // GROUP_ROWS, padded(above + stop, GROUP_ROWS) // GROUP_ROWS
            yield slice(first, stop), decoder(offsets_of(weight), *groups)[: stop - first, :columns]


def decode(decoder: Decoder, weight: PackedWeight, experts: Iterable[int] | None) -> Tensor:
    if is_raw(weight):
        return raw_values(weight).view(torch.int16).clone().view(torch.bfloat16)
    out = weight.payloads[0].new_empty(weight.shape, dtype=torch.bfloat16)
    bits = out.view(torch.int16).view(-1, weight.rows, weight.columns)  # No NaN is rewritten.
    for expert in range(math.prod(weight.shape[:-2])) if experts is None else experts:
        for rows, dense in _slices(decoder, weight, expert):
            bits[expert, rows] = dense.view(torch.int16)
            del dense  # Before the next is decoded.
    return out


def multiply(
    decoder: Decoder, weight: PackedWeight, x: Tensor, bias: Tensor | None, expert: int = 0
) -> Tensor:
    """`F.linear` with a matrix, or with one expert of a stack."""
    out = x.new_empty((*x.shape[:-1], weight.rows))
    for rows, dense in _slices(decoder, weight, expert):
        part = F.linear(x, dense.to(x.dtype), None if bias is None else bias[rows])
        if len(dense) == weight.rows:
            return part
        out[..., rows] = part
        del dense  # Before the next is decoded.
    return out


def experts(
    decoder: Decoder,
    gate_up: PackedWeight,
    down: PackedWeight,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """The weighted sum of the chosen experts. It waits once, to learn which those are."""
    numbers, routes = chosen.cpu().flatten().sort(stable=True)
    routes = routes.to(x.device)
    inputs, outputs = x[routes // chosen.shape[1]], x.new_zeros((len(routes), down.rows))
    first = 0
    for expert, same in itertools.groupby(numbers.tolist()):
        span = slice(first, first := first + len(list(same)))
        if 0 <= expert < down.shape[0]:
            gate, up = multiply(decoder, gate_up, inputs[span], None, expert).chunk(2, -1)
            outputs[routes[span]] = multiply(decoder, down, F.silu(gate) * up, None, expert)
    return weighted_sum(outputs, weights)


def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    """For each token, the sum of its routes' outputs, which are consecutive rows."""
    shares = outputs.view(*weights.shape, -1) * weights.float()[..., None]
    return shares.sum(1).to(outputs.dtype)
