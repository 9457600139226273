"""The slow twin of the ANS coder. Like reference.py, it follows docs/format.md line by line."""

import itertools
import struct

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

LANES = 64
GROUP_LANES = 16
SLOTS = 4096
ESCAPE = 255


class _Numbers:
    """Reads the Exp-Golomb code, and Golomb codes."""

    def __init__(self, data: bytes) -> None:
        self._bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").tolist()
        self.cursor_bits = 0

    def _take(self, count: int) -> int:
        start, self.cursor_bits = self.cursor_bits, self.cursor_bits + count
        return sum(int(self._bits[start + i]) << i for i in range(count))

    def _zeros(self) -> int:
        zeros = 0
        while not self._take(1):
            zeros += 1
        return zeros

    def read(self) -> int:
        zeros = self._zeros()
        return (1 << zeros) - 1 + self._take(zeros)

    def gap(self, divisor: int) -> int:
        bits = divisor.bit_length() - 1
        quotient, rest, first_long = self._zeros(), self._take(bits), (2 << bits) - divisor
        if rest >= first_long:
            rest = 2 * rest + self._take(1) - first_long
        return quotient * divisor + rest

    def step(self) -> int:
        number = self.read()
        return (number + 1) // 2 if number % 2 else -(number // 2)

    def frequencies(self) -> Numbers:
        table, symbol, frequency = np.zeros(256, np.int64), -1, 0
        for _ in range(self.read()):
            symbol += 1 + self.read()
            frequency += self.step()
            table[symbol] = frequency
        table[ESCAPE] = SLOTS - table.sum()
        return table


class _States:
    """The states and their stack of words. The methods step the group whose turn it is."""

    def __init__(self, states: Numbers, stack: Numbers, frequencies: Numbers) -> None:
        self._groups = itertools.cycle(states.reshape(-1, GROUP_LANES))
        self._stack, self._frequencies = stack, frequencies
        self._first_slots = frequencies.cumsum(axis=1) - frequencies
        self._symbol_at = np.stack([np.repeat(np.arange(256), table) for table in frequencies])

    def next_group(self) -> None:
        self._states: Numbers = next(self._groups)

    def pop_symbols(self, contexts: Numbers) -> Numbers:
        slots = self._states % SLOTS
        symbols: Numbers = self._symbol_at[contexts, slots]
        ranks = slots - self._first_slots[contexts, symbols]
        self._states[:] = self._frequencies[contexts, symbols] * (self._states // SLOTS) + ranks
        self._refill()
        return symbols

    def pop_bits(self, counts: Numbers) -> Numbers:
        bits = self._states % (1 << counts)
        self._states >>= counts
        self._refill()
        return bits

    def _refill(self) -> None:
        is_low = self._states < 1 << 16
        left = self._stack.size - np.count_nonzero(is_low)
        self._states[is_low] = self._states[is_low] << 16 | self._stack[left:]
        self._stack = self._stack[:left]


def decode_ans(stored: bytes, base: bytes | None = None) -> bytes:
    """An `ans` chunk, or with the bytes of its base, a `delta` chunk."""
    count, columns, first_column, words = struct.unpack_from("<4I", stored)
    width, mantissa_bits, zero_bits, first_exponent = stored[16:20]
    sign_bit, padding = 8 * width - 1, (0, -count % LANES)
    numbers = _Numbers(stored[20 + 2 * words + 4 * LANES :])
    states = _States(
        np.frombuffer(stored, "<u4", LANES, 20 + 2 * words).astype(np.int64),
        np.frombuffer(stored, "<u2", words, 20).astype(np.int64),
        np.stack([numbers.frequencies() for _ in range(4 if base is None else 16)]),
    )
    if base is None:
        rows = (first_column + np.arange(count)) // columns
        guides = np.pad(np.cumsum([numbers.step() for _ in range(rows[-1] + 1)])[rows], padding)
        contexts = guides % 4
        extra_bits = np.where(np.arange(256) < 2, 0, mantissa_bits - 1 - zero_bits)
    else:
        guides = np.pad(np.frombuffer(base, f"<u{width}").astype(np.int64), padding)
        exponents = guides % (1 << sign_bit) >> mantissa_bits
        contexts = np.clip(exponents - first_exponent, 0, 15)
        fine_bits = 1 if width == 4 else 2
        extra_bits = np.maximum((np.arange(256) % 64 >> fine_bits) - 1, 0)
    extra_bits[ESCAPE] = 8 * width - zero_bits

    symbols, extras = np.empty_like(guides), np.empty_like(guides)
    for start in range(0, guides.size, GROUP_LANES):
        group = slice(start, start + GROUP_LANES)
        states.next_group()
        symbols[group] = states.pop_symbols(contexts[group])
        counts = extra_bits[symbols[group]]
        extras[group] = states.pop_bits(np.minimum(counts, 16))
        extras[group] += states.pop_bits(np.maximum(counts - 16, 0)) << 16

    counts = extra_bits[symbols]
    if base is None:
        keys = np.where(
            symbols < 2, symbols, (symbols - 192 + guides - guides % 4) << counts | extras
        )
    else:
        distances = (symbols % 64 - (counts << fine_bits)) << counts | extras
        steps = np.where(symbols & 64, -1 - distances, distances)
        magnitudes = (guides % (1 << sign_bit) >> zero_bits) + steps
        keys = magnitudes << 1 | (symbols >> 7 ^ guides >> sign_bit)
    keys = np.where(symbols == ESCAPE, extras, keys)
    elements = keys >> 1 << zero_bits | (keys & 1) << sign_bit
    return bytes(elements[:count].astype(f"<u{width}").tobytes())


def decode_sparse(stored: bytes, base: bytes) -> bytes:
    numbers, lists = _Numbers(stored), []
    threshold = numbers.read()
    for _ in range(numbers.read() + 1):
        count = numbers.read()
        divisor = numbers.read() + 1 if count else 0
        lists.append(np.cumsum([numbers.gap(divisor) + 1 for _ in range(count)], dtype=int) - 1)
    delta = stored[(numbers.cursor_bits + 7) // 8 :]
    width, mantissa_bits = delta[16:18]

    elements = np.frombuffer(base, f"<u{width}").copy()
    exponents = elements.astype(np.int64) % (1 << 8 * width - 1) >> mantissa_bits
    is_selected = exponents < threshold
    list_numbers = np.minimum(exponents - threshold, len(lists) - 1)
    for number, ranks in enumerate(lists):
        is_selected[np.flatnonzero(list_numbers == number)[ranks]] = True
    values = decode_ans(delta, elements[is_selected].tobytes())
    elements[is_selected] = np.frombuffer(values, elements.dtype)
    return elements.tobytes()
