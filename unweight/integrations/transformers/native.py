"""The name by which a model that was pickled by Unweight 0.2 knows its decoder's class."""

from unweight.integrations.transformers.decoder.native import NativeDecoder

__all__ = ["NativeDecoder"]
