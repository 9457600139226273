"""The gates of `verify`, on a bundle's report: a least reduction, and a largest size."""

import math
from typing import Any

from unweight.sizes import size_text

Report = dict[str, Any]


def failed_gate(report: Report) -> str | None:
    """How the bundle falls short of a gate, if it does."""
    least, most = report["min_reduction"], report["max_size"]
    if least is not None and report["reduction_percent"] < least:
        reduction = math.floor(100 * report["reduction_percent"]) / 100
        return f"{reduction:.2f}% smaller is short of {least:g}%"
    if most is not None and report["bundle_bytes"] > most:
        return f"{report['bundle_bytes']:,} bytes is over {most:,}"
    return None


def has_other_files(report: Report) -> bool:
    return bool(report["whole"]["source_bytes"] != report["source_bytes"])


def left_out_of_gates(report: Report) -> str | None:
    if not has_other_files(report):
        return None
    others = size_text(report["whole"]["bundle_bytes"] - report["bundle_bytes"])
    return f"the gate counts only safetensors files, and leaves out {others} of others"
