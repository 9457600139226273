"""Casts between float types, so that a base of one can serve a tensor of another."""

import numpy as np

from unweight.codec.layout import Bytes

WIDTHS = {"BF16": 2, "F16": 2, "F32": 4}

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000


def cast(data: Bytes, source: str, target: str) -> Bytes:
    """Round to nearest, with ties to even. A NaN becomes +0, as processors differ on its bits."""
    with np.errstate(all="ignore"):
        if source == "BF16":
            bits = data.view(np.uint16).astype(np.uint32) << 16
        else:
            bits = data.view(f"<f{WIDTHS[source]}").astype(np.float32).view(np.uint32)
        bits[bits & _MAGNITUDE > _INFINITY] = 0
        if target == "BF16":
            bits += (bits >> 16 & 1) + 0x7FFF
            return (bits >> 16).astype(np.uint16).view(np.uint8)
        return bits.view(np.float32).astype(f"<f{WIDTHS[target]}", copy=False).view(np.uint8)
