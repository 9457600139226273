"""The backend of last resort: torch's own operators, on any device, over the offset layout.

It shifts and masks only int32, since some devices cannot do so with unsigned types. An int32 holds
two neighbouring words, which halves the elements that an operator visits.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from unweight.codec.forms import RESIDENT_FORMS
from unweight.codec.layout import padded
from unweight.plans import Choice, Hardware
from unweight.torch.backends import cpu, offsets, slices
from unweight.torch.backends.offsets import GROUP_ROWS, Offsets, is_raw, offsets_of, raw_values
from unweight.torch.packed import PackedWeight

LAYOUT = offsets.LAYOUT
DEVICE = cpu.DEVICE
SKIPS_EXPERTS = True
PREFETCHES = False
GATHERED_AT_ONCE = 1 << 20  # Weights. Each takes about 50 bytes of scratch.

_SPARE_BITS = 0x78007800
_OWN_BITS = ~_SPARE_BITS

repack = offsets.repack


def obstacle(device: torch.device) -> str | None:
    return "it holds no values" if device.type == "meta" else None


def hardware(device: torch.device) -> Hardware:
    return Hardware(device_name(device), "stock", 1)


def device_name(device: torch.device) -> str:
    if device.type == "mps":
        return str(torch.backends.mps.get_name())
    name_of = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return str(name_of(device)) if name_of else device.type


def choices(device: torch.device, resident: str, tokens: int) -> list[Choice]:
    return [Choice(RESIDENT_FORMS[resident].pipelines[0])]


def scratch_bytes(rows: int, columns: int, resident: str, tokens: int, choice: Choice) -> int:
    weights = min(padded(rows, GROUP_ROWS), slices.slice_rows(columns)) * columns
    return 9 * weights // 2  # The slice, the spare bits, and two of the fourth row's parts.


def _expand(pairs: Tensor, bases: Tensor, out: Tensor) -> None:
    """Write the groups' weights to `out`, with its row's base in the place of each exception."""
    spare = pairs & _SPARE_BITS
    fourth = spare[:, 0] >> 11
    fourth |= spare[:, 1] >> 7
    fourth |= spare[:, 2] >> 3
    fourth += _SPARE_BITS  # A sign in bit 11 carries up to bit 15.
    torch.bitwise_and(pairs, _OWN_BITS, out=out[:, :3])
    torch.bitwise_and(fourth, _OWN_BITS, out=out[:, 3])
    out += bases  # A magnitude has 15 bits, so nothing carries into a sign.


def _decode_groups(form: Offsets, first: int, stop: int) -> Tensor:
    columns = 2 * form.pairs.shape[2]
    count = (stop - first) * GROUP_ROWS * columns
    scratch = form.pairs.new_empty(count // 2 + 1)
    out = scratch[:-1].view(stop - first, GROUP_ROWS, -1)
    _expand(form.pairs[first:stop], form.bases[first:stop], out)
    # To find the slice's own exceptions would be to wait. The others land past its end.
    places = form.positions
    if stop - first < len(form.pairs):
        places = (places - first * GROUP_ROWS * columns).clamp_(-1, count)
    bits = scratch.view(torch.int16)
    bits[places] = form.values
    return bits[:count].view(torch.bfloat16).view(-1, columns)


def decode(weight: PackedWeight, experts: Iterable[int] | None = None) -> Tensor:
    return slices.decode(_decode_groups, weight, experts)


def gather(weight: PackedWeight, indices: Tensor) -> Tensor:
    rows, columns = indices.long().reshape(-1), weight.columns
    if is_raw(weight):
        bits = raw_values(weight).view(torch.int16).index_select(0, rows)
        return bits.view(torch.bfloat16).view(*indices.shape, columns)
    out = indices.new_empty((*indices.shape, columns), dtype=torch.bfloat16)
    bits, step = out.view(torch.int16).view(-1, columns), max(1, GATHERED_AT_ONCE // columns)
    for first in range(0, len(rows), step):
        bits[first : first + step] = _gather_rows(weight, rows[first : first + step])
    return out


def _gather_rows(weight: PackedWeight, rows: Tensor) -> Tensor:
    form, device = offsets_of(weight), rows.device
    # Without the rows of padding, torch refuses the indices that it would for a dense weight.
    bases = form.bases.view(-1, 1, 1)[: weight.rows].index_select(0, rows)
    pairs = form.pairs.index_select(0, rows // GROUP_ROWS)
    groups = pairs.new_empty((len(rows), GROUP_ROWS, pairs.shape[2]))
    _expand(pairs, bases, groups)
    bits = groups[torch.arange(len(rows), device=device), rows % GROUP_ROWS].view(torch.int16)
    wanted = rows[:, None] * bits.shape[1] + torch.arange(weight.columns, device=device)
    entries = torch.searchsorted(form.positions, wanted)  # The last weight ends every search.
    is_listed = form.positions[entries] == wanted
    return torch.where(is_listed, form.values[entries], bits[:, : weight.columns])


def multiply(weight: PackedWeight, x: Tensor, bias: Tensor | None, choice: Choice) -> Tensor | None:
    return slices.multiply(_decode_groups, weight, x, bias) if x.is_floating_point() else None


def multiply_together(
    weights: Sequence[PackedWeight], x: Tensor, biases: Sequence[Tensor | None]
) -> list[Tensor] | None:
    return None


def swiglu(gate: PackedWeight, up: PackedWeight, down: PackedWeight, x: Tensor) -> Tensor | None:
    return None


def may_wait_for(tensor: Tensor) -> bool:
    """Whether the host may read it. That would break the capture of a CUDA graph."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def experts(
    gate_up: PackedWeight, down: PackedWeight, x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor | None:
    if not x.is_floating_point() or not may_wait_for(chosen):
        return None
    return slices.experts(_decode_groups, gate_up, down, x, chosen, weights)
