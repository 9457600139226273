"""What every backend must do. A test class derives from `Conformance` and gives two fixtures:
`backend`, its name, and `device`, where it runs.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from unweight.plans import AUTO, FULL_DECODE
from unweight.torch import backends
from unweight.torch.backends.protocol import Backend
from unweight.torch.weight import ops

from samples import DISTRIBUTIONS, with_every_pattern, with_outliers
from tensors import ROUTINGS, assert_same_bits, dense_experts, expected_of_experts, normal


def bf16(bits):
    return torch.from_numpy(bits).view(torch.bfloat16)


def assert_close(actual, expected, tolerance=0.01):
    """Each output vector is within BF16's rounding of the one in FP64."""
    assert actual.shape == expected.shape
    errors = (actual.cpu().double() - expected).norm(dim=-1)
    assert (errors <= tolerance * expected.norm(dim=-1)).all(), errors


class Conformance:
    @pytest.fixture
    def is_emulated(self):
        """Whether kernels run so slowly that only the smallest cases can."""
        return False

    @pytest.fixture
    def place(self, backend, device):
        """Packs a weight for the device, and returns its backend and the weight."""

        def place(dense, resident="palette", parts=1):
            packed = backends.place(backends.cpu.pack(dense, parts), device, resident)
            found = backends.backend_of(packed)
            assert found.hardware(device).backend == backend and backends.can_run(packed)
            return found, packed

        with torch.no_grad():
            yield place

    def test_it_has_the_whole_protocol(self, place, device):
        found, _ = place(normal(8, 8))
        names = {*Backend.__annotations__, *(n for n in vars(Backend) if not n.startswith("_"))}
        assert names <= set(dir(found)) and found.obstacle(device) is None

    def test_every_bit_pattern_comes_back(self, place, device, resident, is_emulated):
        if is_emulated:
            pytest.skip("test_there_and_back does this in the executor")
        dense = bf16(with_every_pattern(2101, 250))
        found, packed = place(dense, resident)
        assert packed.resident == resident and packed.bits_per_weight < 15
        assert_same_bits(found.decode(packed).cpu(), dense)
        rows = torch.arange(300).flip(0).view(3, 100)
        assert_same_bits(found.gather(packed, rows.to(device)).cpu(), dense[rows])

    def test_weights_of_any_distribution_come_back(self, place, is_emulated):
        if is_emulated:
            pytest.skip("the kernels' own tests do this in the executor")
        for make in DISTRIBUTIONS.values():
            dense = bf16(make(np.random.default_rng(0), (67, 130)))
            found, packed = place(dense)
            assert_same_bits(found.decode(packed).cpu(), dense)

    def test_rows_are_looked_up(self, place, device):
        dense = bf16(with_outliers(37, 70))
        found, packed = place(dense)
        for rows in (torch.tensor([[36, 0, 5], [5, 18, 35]]).T, torch.tensor(7, dtype=torch.int32)):
            assert_same_bits(found.gather(packed, rows.to(device)).cpu(), dense[rows.long()])
        assert found.gather(packed, torch.zeros(0, 2).long().to(device)).shape == (0, 2, 70)

    def test_products(self, place, device, resident, is_emulated):
        shapes, counts = [(1, 1), (37, 70), (130, 520)], [1, 2, 3, 5, 8, 9, 40]
        for rows, columns in [(37, 70)] if is_emulated else shapes:
            dense, bias = bf16(with_outliers(rows, columns)), normal(rows)
            _, packed = place(dense, resident)
            for tokens in [3] if is_emulated else counts:
                x, b = normal(1, tokens, columns), bias if tokens % 2 else None
                actual = ops.multiply(packed, x.to(device), b if b is None else b.to(device), AUTO)
                assert actual.dtype is x.dtype and actual.is_contiguous()
                expected = F.linear(x.double(), dense.double(), b if b is None else b.double())
                assert_close(actual, expected)

    def test_inputs_of_any_type_and_stride(self, place, device):
        dense = bf16(with_outliers(20, 64))
        _, packed = place(dense)
        wide = normal(3, 129).to(device)
        for x in (wide[0, 1:65], wide[:, :128:2], wide[:, :64].float(), wide[:, :64].half()):
            actual = ops.multiply(packed, x, None, AUTO)
            assert actual.dtype is x.dtype
            assert_close(actual, F.linear(x.cpu().double(), dense.double()))
        with pytest.raises(RuntimeError, match="must be floating point"):
            ops.multiply(packed, wide[:, :64].int(), None, AUTO)

    def test_an_outlier_that_meets_a_zero_costs_no_precision(self, place, device):
        dense, x = bf16(with_outliers(40, 256)), normal(1, 256)
        dense[5, 7], x[0, 7] = 1e30, 0
        actual = ops.multiply(place(dense)[1], x.to(device), None, AUTO)
        assert_close(actual, F.linear(x.double(), dense.double()))

    def test_exact_mode_gives_torchs_own_bits(self, place, device):
        dense, x = bf16(with_outliers(37, 70)), normal(3, 70).to(device)
        actual = ops.multiply(place(dense)[1], x, None, FULL_DECODE)
        assert_same_bits(actual.cpu(), F.linear(x, dense.to(device)).cpu())

    def test_joined_products_are_right_or_refused(self, place, device):
        gate, up, down = (bf16(with_outliers(32, 32, seed)) for seed in range(3))
        (found, first), (_, second), (_, third) = map(place, (gate, up, down))
        x = normal(2, 32)
        expected = [F.linear(x.double(), dense.double()) for dense in (gate, up)]
        if both := found.multiply_together([first, second], x.to(device), [None, None]):
            assert_close(torch.stack(both), torch.stack(expected))
        if (whole := found.swiglu(first, second, third, x.to(device))) is not None:
            assert_close(whole, F.linear(F.silu(expected[0]) * expected[1], down.double()), 0.02)

    def test_experts(self, place, device, is_emulated):
        dense = dense_experts(6, 64, 24)
        found, gate_up = place(dense.gate_up_proj, parts=2)
        _, down = place(dense.down_proj)
        for chosen in list(ROUTINGS.values())[1 : 2 if is_emulated else None]:
            x, weights = normal(len(chosen), 64), normal(*chosen.shape).sigmoid()
            actual = found.experts(gate_up, down, *(t.to(device) for t in (x, chosen, weights)))
            assert actual.dtype is x.dtype
            assert_close(actual, expected_of_experts(dense, x, chosen, weights), 0.02)

    def test_stacks_are_decoded(self, place):
        dense = dense_experts(3, 70, 21).gate_up_proj
        found, stack = place(dense, parts=2)
        assert_same_bits(found.decode(stack, [2, 0]).cpu()[::2], dense[::2])

    def test_every_choice_that_it_offers_is_right(self, place, device, resident, is_emulated):
        if is_emulated:
            pytest.skip("the kernels' own tests do this in the executor")
        dense, x = bf16(with_outliers(64, 128)), normal(2, 128)
        found, packed = place(dense, resident)
        for choice in found.choices(device, resident, 2):
            assert found.scratch_bytes(64, 128, resident, 2, choice) >= 0
            actual = ops.multiply(packed, x.to(device), None, choice)
            assert_close(actual, F.linear(x.double(), dense.double()))
