"""Lossless compression of LLM weights. The names in `__all__` are public; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unweight.errors import UnweightError

if TYPE_CHECKING:
    from unweight.archive.functions import compress, decompress, verify
    from unweight.codec.blob import decode, encode
    from unweight.cuda.arrays import DeviceMatrix
    from unweight.integrations.auto_loading import enable_auto_loading
    from unweight.integrations.models import (
        compress_model,
        decompress_model,
        from_pretrained,
        load_model,
    )
    from unweight.sync.receiver import WeightReceiver
    from unweight.sync.sender import WeightSender
    from unweight.torch.explain import explain
    from unweight.torch.layers.linear import Linear
    from unweight.torch.loading.source import iter_tensors

__all__ = [
    "DeviceMatrix",
    "Linear",
    "UnweightError",
    "WeightReceiver",
    "WeightSender",
    "compress",
    "compress_model",
    "decode",
    "decompress",
    "decompress_model",
    "enable_auto_loading",
    "encode",
    "explain",
    "from_pretrained",
    "iter_tensors",
    "load_model",
    "verify",
]

# Imported on first use, so that the core starts quickly and works without torch.
_HOMES = {
    "DeviceMatrix": "cuda.arrays",
    "Linear": "torch.layers.linear",
    "WeightReceiver": "sync.receiver",
    "WeightSender": "sync.sender",
    "compress": "archive.functions",
    "compress_model": "integrations.models",
    "decode": "codec.blob",
    "decompress": "archive.functions",
    "decompress_model": "integrations.models",
    "enable_auto_loading": "integrations.auto_loading",
    "encode": "codec.blob",
    "explain": "torch.explain",
    "from_pretrained": "integrations.models",
    "iter_tensors": "torch.loading.source",
    "load_model": "integrations.models",
    "verify": "archive.functions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
