"""How many requests and bytes are in flight or held, with a file whose replies the test sends."""

from concurrent.futures import Future

import numpy as np
import pytest

from unweight.files import read_ahead
from unweight.files.read_ahead import ReadAhead

DATA = np.random.default_rng(0).integers(256, size=100_000, dtype=np.uint8)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for name, value in {"REQUEST": 1000, "IN_FLIGHT": 4000, "WINDOW": 10_000}.items():
        monkeypatch.setattr(read_ahead, f"{name}_BYTES", value)


class File:
    size = DATA.size

    def __init__(self, is_prompt=True):
        self.is_prompt, self.asked, self.unanswered = is_prompt, [], []

    def fetch(self, start, end):
        self.asked.append((start, end))
        self.unanswered.append((reply := Future(), DATA[start:end].tobytes()))
        if self.is_prompt:
            self.answer()
        return reply

    def answer(self):
        reply, data = self.unanswered.pop(0)
        reply.set_result(data)

    @property
    def asked_bytes(self):
        return sum(end - start for start, end in self.asked)


def read(ahead, file, start, size):
    ahead.read(file, start, out := np.empty(size, np.uint8))
    assert np.array_equal(out, DATA[start : start + size])


def test_the_link_stays_full_until_the_window_is():
    ahead, file = ReadAhead(), File(is_prompt=False)
    ahead.expect((file, start, 250) for start in range(0, DATA.size, 250))
    assert file.asked == [(0, 1000), (1000, 2000), (2000, 3000), (3000, 4000)]
    file.answer()
    assert len(file.unanswered) == 4
    while file.unanswered:
        file.answer()
    assert file.asked_bytes == 10_000
    read(ahead, file, 0, 2500)
    assert file.asked_bytes == 12_000


def test_a_new_order_keeps_what_has_come_and_counts_the_rest():
    ahead, file, counts = ReadAhead(), File(), []
    ahead.expect([(file, 0, DATA.size)])
    backwards = range(DATA.size - 500, -1, -500)
    ahead.expect(((file, start, 500) for start in backwards), lambda label, total: counts.append)
    for start in backwards:
        read(ahead, file, start, 500)
    assert file.asked_bytes == DATA.size and sum(counts) == DATA.size - 10_000


def test_a_reader_that_skips_holds_no_more_than_two_windows():
    ahead, file = ReadAhead(), File()
    ahead.expect([(file, 0, DATA.size)])
    for start in range(0, DATA.size, 1000):
        read(ahead, file, start, 10)
        assert ahead._held_bytes() <= 20_000


def test_a_run_is_followed_and_scattered_reads_are_not():
    ahead, file = ReadAhead(), File()
    for start in range(0, DATA.size, 20_000):
        read(ahead, file, start, 250)
    assert file.asked_bytes == 5 * 250
    file = File()
    for start in range(0, 50_000, 250):
        read(ahead, file, start, 250)
    assert len(file.asked) < 70 and file.asked[-1][1] == 58_000


def test_fetching_ends_with_the_reader():
    file = File(is_prompt=False)
    ReadAhead().expect([(file, 0, DATA.size)])
    while file.unanswered:
        file.answer()
    assert len(file.asked) == 4
