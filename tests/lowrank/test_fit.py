"""Finding a matrix's low-rank term again, from it and its base alone."""

from functools import partial

import numpy as np
import pytest

from unweight.codec import ans
from unweight.codec.layout import Layout
from unweight.codec.low_rank import Matrix
from unweight.codec.workers import ordered_map
from unweight.lowrank import fit
from unweight.lowrank.pair import StoredPair
from unweight.lowrank.screen import Guess, guess_rank

from adapters import adapter, merged, rounded
from samples import DISTRIBUTIONS, as_bytes, fine_tuned, gaussian, stepped, widened

BASE = gaussian(517, 643)


def pair_of(source, base, dtype="BF16"):
    def reader(data):
        return lambda offset, size: data[offset : offset + size]

    return StoredPair(Matrix(dtype, *base.shape), reader(as_bytes(source)), reader(as_bytes(base)))


def fitted(source, base=BASE, dtype="BF16"):
    """The term, and the delta's size with it, as a share of the size without."""
    pair = pair_of(source, base, dtype)
    term = fit.find_term(pair, guess_rank(pair))
    plain, rest = (
        ans.encode_delta(as_bytes(source), Layout.of(dtype, ()), against).size
        for against in (as_bytes(base), term.predict(dtype, 0, as_bytes(base)))
    )
    return term, (rest + term.to_bytes().size) / plain


@pytest.mark.parametrize(
    ("rank", "size", "share"),
    [(1, 2e-3, 0.03), (8, 2e-3, 0.1), (8, 0.05, 0.1), (8, 2e-5, 0.35), (48, 2e-3, 0.4)],
)
def test_it_finds_the_rank(isa, rank, size, share):
    term, found = fitted(merged(BASE, rank, size))
    assert term.rank == rank and found < share


def test_it_finds_components_that_are_far_weaker_than_the_first():
    update = sum(adapter(BASE.shape, 4, 0.01 / 4**i, seed=i) for i in range(5))
    assert fitted(rounded(widened(BASE) + update, "BF16"))[0].rank == 20


def test_it_finds_the_greatest_rank():
    base = gaussian(1536, 1536)
    term, share = fitted(merged(base, 256), base)
    assert term.rank == 256 and share < 0.6


def test_an_update_that_was_rounded_before_it_was_added():
    update = widened(rounded(adapter(BASE.shape, 8, 0.01), "BF16"))
    term, share = fitted(rounded(widened(BASE) + update, "BF16"))
    assert (term.rank, term.product_type) == (8, "BF16") and share < 0.13


@pytest.mark.parametrize(
    ("sum_type", "dtype", "share"),
    [("F16", "F16", 0.1), ("F32", "F32", 0.2), ("BF16", "F16", 0.1), ("BF16", "F32", 0.1)],
)
def test_it_rounds_as_the_merge_did(sum_type, dtype, share):
    values = widened(BASE) + adapter(BASE.shape, 8)
    if sum_type == "BF16":
        values = widened(rounded(values, "BF16"))
    term, found = fitted(rounded(values, dtype), rounded(widened(BASE), dtype), dtype)
    assert (term.rank, term.sum_type) == (8, sum_type) and found < share


@pytest.mark.parametrize(
    "part", [np.s_[:170], np.s_[170:340], np.s_[340:], np.s_[:, :200], np.s_[:, 400:]]
)
def test_an_adapter_on_one_part_of_a_fused_matrix(part):
    source = BASE.copy()
    source[part] = merged(BASE[part], 4)
    term, share = fitted(source)
    assert term.rank == 4 and share < 0.2


def test_odd_values_do_not_spoil_the_fit():
    source, base = merged(BASE, 8), BASE.copy()
    odd = [0x7FC0, 0xFFFF, 0x7F80, 0xFF80, 0x7F7F, 0x5000, 0x4400, 0x8000, 0, 1]
    base[np.arange(10) * 7, np.arange(10) * 3] = odd
    source[np.arange(10) * 5 + 1, np.arange(10) * 11] = odd
    base[200] = source[:, 300] = 0x7FC0
    term, share = fitted(source, base)
    # Each of the six that are near zero is worth a component.
    assert term.rank <= 8 + 6 and share < 0.15


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_a_fit_to_anything_ends_without_a_fault(kind):
    source, base = (DISTRIBUTIONS[kind](np.random.default_rng(s), (60, 90)) for s in (0, 1))
    for pair in (pair_of(source, base), pair_of(source, 0 * base), pair_of(source, source)):
        guess_rank(pair)
        if term := fit.find_term(pair, Guess(3, 1.0, 0)):
            assert term.to_bytes().size in pair.matrix.term_sizes(term.rank)


def test_a_term_that_saves_nothing_is_not_kept():
    source = fine_tuned(merged(BASE, 2, 8e-4))
    pair, guess = pair_of(source, BASE), Guess(2, 1.0, 0)
    assert fit.forecast_bytes(pair, guess) < np.inf and fit.find_term(pair, guess) is None


@pytest.mark.parametrize(
    "source",
    [BASE, stepped(BASE, 0.01), stepped(BASE, 0.3), fine_tuned(BASE), fine_tuned(merged(BASE, 8))],
)
def test_training_is_turned_away_from_a_few_rows(source):
    pair, sizes = pair_of(source, BASE), []
    counted = pair._replace(read_base=lambda at, n: sizes.append(n) or pair.read_base(at, n))
    assert guess_rank(counted) is None and sum(sizes) < BASE.nbytes / 4


def test_a_matrix_that_is_too_large_to_hold(monkeypatch):
    base = gaussian(2003, 400)
    source = merged(base, 8)
    whole = fitted(source, base)[1]
    monkeypatch.setattr(fit, "MAX_HELD_BYTES", base.nbytes // 3)
    term, share = fitted(source, base)
    assert term.rank == 8 and whole != share < 1.2 * whole


def test_the_term_does_not_depend_on_the_threads():
    pair = pair_of(merged(BASE, 8), BASE)
    maps = (partial(ordered_map, threads=threads) for threads in (1, 3))
    assert len({bytes(fit.find_term(pair, guess_rank(pair), m).to_bytes()) for m in maps}) == 1


def test_a_forecast_is_near():
    base = gaussian(1200, 1100)
    pair = pair_of(source := merged(base, 8), base)
    plain = ans.encode_delta(as_bytes(source), Layout.of("BF16", ()), as_bytes(base)).size
    size = plain * fitted(source, base)[1]
    assert 0.8 * size < fit.forecast_bytes(pair, guess_rank(pair)) < 2 * size
