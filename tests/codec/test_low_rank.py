"""A low-rank term's bytes and arithmetic, on each instruction set, against the slow twin."""

import itertools

import numpy as np
import pytest

from unweight import _native
from unweight.codec import reference_low_rank
from unweight.codec.casts import WIDTHS
from unweight.codec.low_rank import MAX_EXPONENT, MAX_INTEGER, MIN_EXPONENT, Matrix, Term

from adapters import random_term, rounded
from samples import EVERY_BF16, as_bytes

TYPES = list(WIDTHS)


def every_pattern(dtype):
    """256 x 256 elements. As F32, they have each exponent and sign."""
    wide = EVERY_BF16.astype(np.uint32) << 16 | EVERY_BF16 * 40503 * (EVERY_BF16 % 3 > 0)
    return as_bytes(wide if dtype == "F32" else EVERY_BF16)


def slowly(term, matrix, base, base_type=""):
    arguments = term.rank, matrix[1:], matrix.dtype, base.tobytes(), base_type
    return reference_low_rank.predict(term.to_bytes().tobytes(), *arguments)


def on_every_isa(work):
    try:
        return {_native.use_isa(isa) or work().tobytes() for isa in _native.available_isas()}
    finally:
        _native.use_isa(_native.available_isas()[0])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("exponent", "largest"), [(MIN_EXPONENT, 1), (-24, 2), (-20, 100), (2, 100), (64, MAX_INTEGER)]
)
def test_every_bit_pattern_is_predicted_as_specified(dtype, exponent, largest):
    matrix, base = Matrix(dtype, 256, 256), every_pattern(dtype)
    for types in [("F32", "F32"), ("BF16", "F16"), ("F16", "BF16")]:
        term = random_term(matrix, 2, exponent, largest, types)
        assert on_every_isa(lambda t=term: t.predict(dtype, 0, base)) == {
            slowly(term, matrix, base)
        }


@pytest.mark.parametrize(("dtype", "base_type"), list(itertools.permutations(TYPES, 2)))
def test_a_base_that_is_not_cast(dtype, base_type):
    matrix, base = Matrix(dtype, 256, 256), every_pattern(base_type)
    term = random_term(matrix, 3, -20)
    assert term.predict(dtype, 0, base, base_type).tobytes() == slowly(
        term, matrix, base, base_type
    )


def test_components_are_summed_in_order():
    left, right = np.array([[2.0**60], [1], [-(2.0**60)], [3]], "f"), np.ones((4, 1), "f")
    term = Term(np.array([60, 0, 60, 0], np.int8), left, right, "F32", "F32")
    zero, three = np.zeros(4, np.uint8), np.float32(3).tobytes()
    assert on_every_isa(lambda: term.predict("F32", 0, zero)) == {three}
    assert slowly(term, Matrix("F32", 1, 1), zero) == three


@pytest.mark.parametrize("dtype", TYPES)
def test_it_does_not_matter_whether_subnormals_are_flushed(dtype):
    torch = pytest.importorskip("torch")
    matrix, base = Matrix(dtype, 256, 256), every_pattern(dtype)
    terms = [random_term(matrix, 2, exponent, 1) for exponent in (MIN_EXPONENT, -20)]
    expected = [{slowly(term, matrix, base)} for term in terms]
    torch.set_flush_denormal(True)
    try:
        assert [on_every_isa(lambda t=t: t.predict(dtype, 0, base)) for t in terms] == expected
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1001), (301, 7), (261, 197)])
def test_any_range_gives_its_part_of_the_whole(isa, shape):
    rng, matrix = np.random.default_rng(0), Matrix("BF16", *shape)
    term, base = random_term(matrix, min(*shape, 5), -18), rounded(rng.normal(size=shape), "BF16")
    whole = np.frombuffer(slowly(term, matrix, base), np.uint16)
    for first, last in [(0, base.size - 1), *np.sort(rng.integers(0, base.size, (20, 2)))]:
        part = term.predict("BF16", first, as_bytes(base.ravel()[first : last + 1]))
        assert np.array_equal(part.view(np.uint16), whole[first : last + 1])
    with pytest.raises(ValueError, match="is not in the matrix"):
        term.predict("BF16", 1, as_bytes(base))


@pytest.mark.parametrize("largest", [0, 1, 1000, MAX_INTEGER])
def test_a_term_comes_back_from_its_bytes(largest):
    matrix = Matrix("F16", 700, 33)
    term = random_term(matrix, 4, -30, largest, ("BF16", "F16"))
    term.right[0, 5] = term.left[1, -1] = 0
    term.right[1, 0] = -MAX_INTEGER - 1  # Among small ones, its run of zeros is long.
    data = term.to_bytes()
    assert data.size in matrix.term_sizes(4)
    assert all(map(np.array_equal, Term.from_bytes(data, matrix, 4), term))


@pytest.mark.parametrize(
    ("offset", "values", "cause"),
    [
        (1, [3], "rounds to an unknown type"),
        (2, [MAX_EXPONENT + 1], "has an exponent out of range"),
        (3, [256 + MIN_EXPONENT - 1], "has an exponent out of range"),
        (4, [25], "too many low bits"),
        (4, [24, 4], "has a factor that is too large"),
        (5, [0] * 1000, "ends inside a factor"),
        (4, [0, *[255] * 13] * 4, "has bytes left over"),
    ],
)
def test_a_crafted_term_is_refused(offset, values, cause):
    matrix = Matrix("BF16", 104, 104)
    data = random_term(matrix, 2, -20).to_bytes()
    data[offset : offset + len(values)] = values[: data.size - offset]
    with pytest.raises(_native.FormatError, match=cause):
        Term.from_bytes(data, matrix, 2)
