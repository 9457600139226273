"""The backends that need no GPU. tests/cuda has NVIDIA's, and test_metal.py has Apple's."""

import pytest
import torch

from unweight.torch.backends import slices, stock

from conformance import Conformance


class TestCpu(Conformance):
    @pytest.fixture
    def backend(self):
        return "cpu"

    @pytest.fixture
    def device(self):
        return torch.device("cpu")


class TestStockInSlices(Conformance):
    @pytest.fixture
    def backend(self, monkeypatch):
        monkeypatch.setattr(slices, "SLICE_WEIGHTS", 1500)
        monkeypatch.setattr(stock, "GATHERED_AT_ONCE", 300)
        return "stock"

    @pytest.fixture
    def device(self, stock_cpu):
        return stock_cpu
