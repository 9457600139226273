"""Lossless compression of LLM weights. The names in `__all__` are public; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unweight.errors import UnweightError

if TYPE_CHECKING:
    from unweight.codec.blob import decode, encode
    from unweight.cuda.arrays import DeviceMatrix
    from unweight.torch.convert import compress_model, decompress_model
    from unweight.torch.filling import load_model
    from unweight.torch.modules import Linear
    from unweight.torch.pretrained import from_pretrained
    from unweight.torch.sources import iter_tensors

__all__ = [
    "DeviceMatrix",
    "Linear",
    "UnweightError",
    "compress_model",
    "decode",
    "decompress_model",
    "encode",
    "from_pretrained",
    "iter_tensors",
    "load_model",
]

# Imported on first use, so that the core starts quickly and works without torch.
_HOMES = {
    "DeviceMatrix": "cuda.arrays",
    "Linear": "torch.modules",
    "compress_model": "torch.convert",
    "decode": "codec.blob",
    "decompress_model": "torch.convert",
    "encode": "codec.blob",
    "from_pretrained": "torch.pretrained",
    "iter_tensors": "torch.sources",
    "load_model": "torch.filling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
