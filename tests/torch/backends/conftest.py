import functools

import pytest
import torch

from unweight.torch import backends
from unweight.torch.backends import selection


@pytest.fixture
def fresh_choice(monkeypatch):
    """Each device's backend is chosen and checked again, as in a new process."""
    monkeypatch.delenv("UNWEIGHT_BACKEND", raising=False)
    monkeypatch.setattr(selection, "_chosen", {})
    monkeypatch.setattr(selection, "_obstacle", functools.cache(selection._obstacle.__wrapped__))


@pytest.fixture
def stock_cpu(monkeypatch):
    """The CPU, made to stand for a device for which we have no kernels."""
    monkeypatch.delenv("UNWEIGHT_BACKEND", raising=False)
    monkeypatch.delitem(backends.BACKENDS, "cpu")
    return torch.device("cpu")
