"""What a checkpoint or a bundle may ask of us. Each limit is far above any real model's need."""

import json
import re
from typing import Any

import numpy as np

MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit. It holds for indexes too.
MAX_MANIFEST_BYTES = 256 << 20  # Enough for about 5 TB of weights.
MAX_TENSORS = 1_000_000  # In one file.
MAX_DIMENSIONS = 64
MAX_JSON_DEPTH = 128  # The safetensors library's own limit.
MAX_FILES = 100_000
MAX_FOLDER_DEPTH = 64

# It always matches from a quote, so even a string that never ends takes linear time.
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class LimitExceeded(ValueError):
    """JSON that is too large or too deep to be parsed safely."""


def parse_json(data: bytes, max_containers: int) -> Any:
    """Parse JSON, once its lists and objects are counted: each costs twenty times its text."""
    brackets = np.frombuffer(_JSON_STRING.sub(b"", data).translate(None, _NOT_BRACKETS), np.int8)
    steps = (brackets & 2) - 1  # That bit is set in "[" and "{", and not in "]" or "}".
    if steps.size > 2 * max_containers:
        raise LimitExceeded(f"has more than {max_containers:,} lists and objects, the limit")
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise LimitExceeded(f"is nested more than {MAX_JSON_DEPTH} deep, the limit")
    return json.loads(data.decode())
