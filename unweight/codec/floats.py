"""Finds the floats in bytes that come with no description: their type, and where they start.

The byte that holds a weight's exponent changes little from one weight to the next, and the byte
below it is noise. So the places of such pairs give the width and the alignment. A wrong guess only
costs space. All the arithmetic is on integers, so every machine guesses alike.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unweight.codec import ans
from unweight.codec.layout import Bytes, Layout

BLOCK_BYTES = 2048
_SAMPLE_BYTES = 256  # Of each block.
_PERIOD = 8  # The widest element.
# The mean step between the low 7 bits of random bytes is 43, and between F16's high bytes about 6.
_MAX_CALM_STEP = 18
_MIN_RUN_BLOCKS = 4  # A shorter run would not repay a chunk of its own.
_TRIAL_BYTES = 16 << 10
# With no shape to go by, a scale for so many weights follows the real rows well enough.
_ROW_WEIGHTS = 128

# A block's label is its elements' width times _PERIOD, plus the offset of the first.
_FLAT, _NOISE, _NARROW = -1, 0, _PERIOD
_TYPES = {1: ("F8_E4M3",), 2: ("BF16", "F16"), 4: ("F32",), 8: ("F64",)}


class Run(NamedTuple):
    """A range of whole elements of one type."""

    span: slice
    dtype: str

    @property
    def layout(self) -> Layout:
        return replace(Layout.of(self.dtype, ()), row_weights=_ROW_WEIGHTS)


def _label_table() -> NDArray[np.int64]:
    """The label for each mask of the places, among 8, that hold a high byte."""
    table = np.full(1 << _PERIOD, _NOISE)
    for width in (2, 4, 8):
        for high in range(width):
            mask = sum(1 << place for place in range(high, _PERIOD, width))
            # 64-bit elements are only cut into byte planes, in which alignment does not matter.
            table[mask] = width * _PERIOD + (high + 1) % width * (width < 8)
    return table


_LABELS = _label_table()


def _label_blocks(data: Bytes) -> NDArray[np.int64]:
    blocks = data[: data.size // BLOCK_BYTES * BLOCK_BYTES].reshape(-1, BLOCK_BYTES)
    sample = blocks[:, :_SAMPLE_BYTES].view(np.uint64).T.copy()  # So that the sums run over rows.
    values = sample.view(np.int8) & 0x7F
    counted = (values[1:] != 0) & (values[:-1] != 0)  # Pruned weights say nothing.
    steps = (np.abs(values[1:] - values[:-1]) * counted).sum(0, np.int16).reshape(-1, _PERIOD)
    is_calm = steps <= _MAX_CALM_STEP * counted.sum(0, np.int16).reshape(-1, _PERIOD)
    is_high = is_calm & ~np.roll(is_calm, 1, axis=1)
    labels: NDArray[np.int64] = _LABELS[np.packbits(is_high, axis=1, bitorder="little")[:, 0]]
    labels[is_calm.all(axis=1)] = _NARROW
    labels[~steps.any(axis=1)] = _FLAT
    return labels


def count_float_blocks(data: Bytes) -> int:
    """How many of its blocks of `BLOCK_BYTES` look like floats of 16 bits or more."""
    return int(np.count_nonzero(_label_blocks(data) > _NARROW))


def _stretches(labels: NDArray[np.int64]) -> list[tuple[int, int]]:
    """The first byte and the label of each stretch. Short and flat ones join their neighbours."""
    edges = [0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), labels.size]
    kept: list[tuple[int, int]] = []
    for first, end in itertools.pairwise(edges):
        if end - first < _MIN_RUN_BLOCKS or (label := int(labels[first])) == _FLAT:
            continue
        if not kept or kept[-1][1] != label:
            kept.append((first * BLOCK_BYTES if kept else 0, label))
    return kept or [(0, int(np.bincount(labels[labels != _FLAT], minlength=1).argmax()))]


def find_runs(data: Bytes) -> list[Run]:
    """Runs that tile `data`. What does not look like floats is U8."""
    stretches = [*_stretches(_label_blocks(data)), (data.size, _NOISE)]
    runs, done = [], 0
    for (start, label), (end, _) in itertools.pairwise(stretches):
        width, offset = divmod(label, _PERIOD)
        if width:
            start += offset
            if start > done:
                runs.append(Run(slice(done, start), "U8"))
            done = end - (end - start) % width
            runs.append(Run(slice(start, done), _best_type(data[start:done], width)))
    return runs + [Run(slice(done, data.size), "U8")] * (done < data.size)


def _best_type(data: Bytes, width: int) -> str:
    if len(_TYPES[width]) == 1:
        return _TYPES[width][0]
    sample = data[max(data.size - _TRIAL_BYTES, 0) // (2 * width) * width :][:_TRIAL_BYTES]
    return min(_TYPES[width], key=lambda dtype: ans.encode_rows(sample, Layout.of(dtype, ())).size)
