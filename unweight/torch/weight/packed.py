"""The name by which a weight that was pickled by Unweight 0.2 knows its constructor."""

from unweight.torch.packed import from_fields

__all__ = ["from_fields"]
