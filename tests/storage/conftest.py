import pytest

from samples import MLP, fine_tuned, model_files, model_tensors, safetensors_bytes, write_folder


@pytest.fixture
def tuned(tmp_path):
    """A fine-tune of `model`."""
    tensors = model_tensors()
    weights = safetensors_bytes(tensors | {MLP: fine_tuned(tensors[MLP])})
    return write_folder(tmp_path / "tuned", model_files() | {"model.safetensors": weights})


@pytest.fixture
def small_requests(monkeypatch):
    """A megabyte then takes as many requests as a real model."""
    monkeypatch.setattr("unweight.files.read_ahead.REQUEST_BYTES", 100_000)
