"""The offset layout: 12 bits a weight, which a few shifts and masks decode on any device.

A weight is its sign and an offset of 11 bits: the bits of its magnitude, less its row's base. Four
rows make a group, which is three rows of 16-bit words:

    bit 15        bits 11 to 14                bits 0 to 10
    row 0's sign  bits 0 to 3 of row 3's 12    row 0's offset
    row 1's sign  bits 4 to 7                  row 1's offset
    row 2's sign  bits 8 to 11, the sign last  row 2's offset

A weight that no offset reaches is an exception. Its 12 bits are zero, and a list has its value.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unweight.codec.layout import padded
from unweight.torch.backends import cpu
from unweight.torch.packed import Format, PackedWeight

LAYOUT = "offset"
GROUP_ROWS = 4
COLUMN_ALIGNMENT = 8  # A lane of a Metal kernel loads 16 bytes.
MAX_OFFSET = 0x7FF
EXPECTED_BITS = 12.1
_SIGN = -0x8000
_PACKED_AT_ONCE = 1 << 20  # Weights, so that each pass over them finds them in the cache.


class Offsets(NamedTuple):
    """The payloads of a matrix, or of a stack's matrices one below another. Each is padded."""

    pairs: Tensor  # int32 [groups, 3, columns / 2]: the words, two neighbours together.
    bases: Tensor  # int32 [groups, 4, 1]: each row's base, in both halves.
    starts: Tensor  # int32 [groups + 1]: where each group's exceptions begin in the list.
    positions: Tensor  # int64, ascending: row * columns + column. The last weight is always listed.
    values: Tensor  # int16: the exceptions' bits.


def padded_shape(weight: PackedWeight) -> tuple[int, int]:
    """The rows and columns of a matrix, or of each expert's, as they are stored."""
    return padded(weight.rows, GROUP_ROWS), padded(weight.columns, COLUMN_ALIGNMENT)


def is_raw(weight: PackedWeight) -> bool:
    """Whether its one payload is the dense weights, as for a pruned matrix, with its zeros."""
    return len(weight.payloads) == 1


def raw_values(weight: PackedWeight) -> Tensor:
    """The dense weights of a raw matrix or stack, which the caller must not change."""
    (payload,) = weight.payloads
    return payload[: 2 * math.prod(weight.shape)].view(torch.bfloat16).view(weight.shape)


def offsets_of(weight: PackedWeight) -> Offsets:
    """Views of the payloads of a weight that is not raw."""
    known: Offsets | None = weight.cache.get(Offsets)
    if known is None:
        pairs, bases, starts, positions, values = weight.payloads
        known = weight.cache[Offsets] = Offsets(
            pairs.view(torch.int32).view(-1, 3, padded_shape(weight)[1] // 2),
            bases.view(torch.int32).view(-1, GROUP_ROWS, 1),
            starts.view(torch.int32),
            positions.view(torch.int64),
            values.view(torch.int16),
        )
    return known


def repack(weight: PackedWeight, resident: str) -> PackedWeight:
    """A weight in the CPU's palette format, in this layout. It serves both resident forms."""
    parts = _encode(weight) if math.prod(weight.shape) else None
    if parts is None:
        bits = cpu.decode(weight).view(torch.int16).view(-1)
        parts = [bits if len(bits) else bits.new_zeros(1)]
    payloads = tuple(part.view(-1).view(torch.uint8) for part in parts)
    return PackedWeight(Format(LAYOUT, resident), weight.shape, payloads, weight.parts)


def _encode(weight: PackedWeight) -> list[Tensor] | None:
    """The fields of `Offsets`, or None if the exceptions take all that the words save."""
    rows, columns = padded_shape(weight)
    rows *= math.prod(weight.shape[:-2])
    words = torch.empty((rows // GROUP_ROWS, 3, columns), dtype=torch.int16, device="cpu")
    bases = words.new_empty((rows, 1))
    positions, values = [], []
    first, max_exceptions = 0, 1 + rows * columns // 20  # Each takes what 20 weights save.
    for bits in _slices(weight):
        stop = first + len(bits)
        bases[first:stop], is_exception = _fit_rows(bits)
        if columns > weight.columns:
            bits = F.pad(bits, (0, columns - weight.columns))
            bits[:, weight.columns :] = bases[first:stop]
            is_exception = F.pad(is_exception, (0, columns - weight.columns))
        is_exception[-1, -1] |= stop == rows
        groups = words[first // GROUP_ROWS : stop // GROUP_ROWS]
        _fill_words(groups, bits, bases[first:stop], is_exception)
        found = torch.from_numpy(np.flatnonzero(is_exception.numpy()))
        if (max_exceptions := max_exceptions - len(found)) < 0:
            return None
        positions.append(found + first * columns)
        values.append(bits.view(-1)[found])
        first = stop
    listed = torch.cat(positions)
    group_firsts = torch.arange(0, rows + 1, GROUP_ROWS, device="cpu") * columns
    starts = torch.searchsorted(listed, group_firsts, out_int32=True)
    return [words, bases.repeat(1, 2), starts, listed, torch.cat(values)]


def _slices(weight: PackedWeight) -> Iterator[Tensor]:
    """The bits of the rows, from the top down, some whole groups at a time."""
    step = padded(max(1, _PACKED_AT_ONCE // weight.columns), GROUP_ROWS)

    def empty(rows: int) -> Tensor:
        return torch.empty((rows, weight.columns), dtype=torch.bfloat16, device="cpu")

    if len(weight.shape) == 2:
        firsts = range(0, weight.rows, step)
        pieces = (cpu.decode_rows(weight, f, empty(min(step, weight.rows - f))) for f in firsts)
    else:
        matrices = (
            cpu.decode_expert(weight, n, empty(weight.rows)) for n in range(weight.shape[0])
        )
        pieces = (piece for matrix in matrices for piece in matrix.split(step))
    for piece in pieces:
        yield F.pad(piece.view(torch.int16), (0, 0, 0, -len(piece) % GROUP_ROWS))


def _fit_rows(bits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's base, and which weights are exceptions.

    The offsets reach up to a row's largest weight, unless that is an outlier which leaves many
    below the base. Then they are centred on the median.
    """
    magnitudes = bits & ~_SIGN
    bases = (magnitudes.amax(1, keepdim=True) - MAX_OFFSET).clamp(0)
    is_exception = magnitudes < bases
    is_crowded = torch.from_numpy(np.count_nonzero(is_exception.numpy(), 1) > bits.shape[1] // 16)
    if is_crowded.any():
        crowded = magnitudes[is_crowded]
        centred = (crowded.median(1, keepdim=True).values - MAX_OFFSET // 2).clamp(0)
        bases[is_crowded] = lowered = torch.minimum(bases[is_crowded], centred)
        is_exception[is_crowded] = (crowded < lowered) | (crowded - lowered > MAX_OFFSET)
    return bases, is_exception


def _fill_words(words: Tensor, bits: Tensor, bases: Tensor, is_exception: Tensor) -> None:
    # No base exceeds the magnitude of a weight that is kept, so subtracting leaves the sign alone.
    fields = (bits - bases).masked_fill_(is_exception, 0).view(len(words), GROUP_ROWS, -1)
    fourth = fields[:, 3] & MAX_OFFSET | fields[:, 3] >> 4 & 0x800
    for row, shift in enumerate((11, 7, 3)):
        torch.bitwise_or(fields[:, row], fourth << shift & 0x7800, out=words[:, row])
