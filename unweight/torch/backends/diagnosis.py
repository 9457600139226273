"""What `unweight doctor` says of the GPUs that torch finds."""

from typing import Any

import torch

from unweight.errors import UnweightError
from unweight.torch.backends import selection, stock


def diagnose(nvidia: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The entries of NVIDIA's driver, with one more for each other GPU, and any fall-back noted."""
    entries = {entry["device"]: entry for entry in nvidia}
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator else "cpu"
    for number in range(getattr(torch, kind).device_count() if accelerator else 0):
        device = torch.device(kind, number)
        known = entries.get(str(device), {"device": str(device), "arch": None, "driver": None})
        if not known.get("backend"):
            entries[str(device)] = known | {"name": stock.device_name(device)} | _outcome(device)
    return list(entries.values())


def _outcome(device: torch.device) -> dict[str, Any]:
    try:
        backend = selection.backend_for(device)
    except UnweightError as error:
        return {"backend": None, "reasons": [str(error)]}
    name = backend.hardware(device).backend
    reasons = [selection.why_stock(device)] if backend is stock else []
    return {"backend": name, "reasons": [*reasons, f"{name}: passes the self-check"]}
