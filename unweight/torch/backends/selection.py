"""Chooses each device's backend: our kernels if they pass their check, or else stock operators."""

import functools
import logging
import os
import threading

import torch

from unweight.errors import UnweightError
from unweight.torch.backends import cpu, cuda, metal, offsets, selfcheck, stock
from unweight.torch.backends.protocol import Backend
from unweight.torch.packed import PackedWeight

logger = logging.getLogger(__name__)

# Our kernels, by the type of the device. Each says which devices of that type it supports.
BACKENDS: dict[str, Backend] = {"cpu": cpu, "cuda": cuda, "mps": metal}
# By the value of UNWEIGHT_BACKEND.
_FORCED = {"hopper": cuda, "triton": cuda, "metal": metal, "stock": stock}
_BY_LAYOUT: dict[str, Backend] = {backend.LAYOUT: backend for backend in (cpu, cuda, stock)}

_chosen: dict[tuple[Backend | None, torch.device], Backend] = {}  # By the kernels and the device.
_reasons: dict[torch.device, str] = {}  # For the devices that have the stock backend.
_lock = threading.Lock()


def backend_for(device: torch.device) -> Backend:
    """The backend that runs weights on `device`. The first call checks it there."""
    kernels = BACKENDS.get(device.type)
    if kernels is cpu:
        return cpu
    if (kernels, device) not in _chosen:
        device = _numbered(device)
        with _lock:
            if (kernels, device) not in _chosen:
                _chosen[kernels, device] = _choose(device)
    return _chosen[kernels, device]


def _backend_where(weight: PackedWeight) -> Backend:
    """`backend_for` the device where it lies. Every product asks, and a device's type is slow."""
    kernels = BACKENDS.get(weight.device_type)
    if kernels is cpu:
        return cpu
    return _chosen.get((kernels, weight.device)) or backend_for(weight.device)


def can_run(weight: PackedWeight) -> bool:
    """Whether its layout is that of the device where it lies."""
    return weight.format.layout == _backend_where(weight).LAYOUT


def backend_of(weight: PackedWeight) -> Backend:
    """The backend of its device if that reads its layout, and else one that does."""
    backend, layout = _backend_where(weight), weight.format.layout
    return backend if layout == backend.LAYOUT else _BY_LAYOUT[layout]


def backend_reading(layout: str) -> Backend:
    return _BY_LAYOUT[layout]


def require(device: torch.device) -> None:
    """Raise unless this build of torch has such a device on this machine."""
    module = getattr(torch, device.type, None)
    if device.type not in ("cpu", "meta") and not (module and module.is_available()):
        raise UnweightError(f"{device}: torch finds no GPU; `unweight doctor` says more")


def gpus_with_kernels() -> list[torch.device]:
    """The GPUs that `auto` takes. On stock operators, one may well be slower than the CPU."""
    modules = {kind: getattr(torch, kind) for kind in BACKENDS if kind != "cpu"}
    counts = {kind: m.device_count() for kind, m in modules.items() if m.is_available()}
    gpus = (torch.device(kind, number) for kind, count in counts.items() for number in range(count))
    return [gpu for gpu in gpus if not _obstacle(BACKENDS[gpu.type], gpu)]


def why_stock(device: torch.device) -> str:
    """Why `device`, for which `backend_for` gave the stock backend, runs none of our kernels."""
    return _reasons[_numbered(device)]


def _numbered(device: torch.device) -> torch.device:
    require(device)
    return torch.empty(0, device=device).device if device.index is None else device


def _choose(device: torch.device) -> Backend:
    kernels, forced = BACKENDS.get(device.type), os.environ.get("UNWEIGHT_BACKEND")
    if forced and forced not in _FORCED:
        raise UnweightError(f"UNWEIGHT_BACKEND is {forced!r}; expected {', '.join(_FORCED)}")
    if forced == "stock":
        reason = "UNWEIGHT_BACKEND is stock"
    elif kernels is None or (forced and _FORCED[forced] is not kernels):
        reason = f"Unweight has no {f'{forced} ' if forced else ''}kernels for {device.type}"
    elif not (reason := _obstacle(kernels, device) or _start(kernels, device)):
        return kernels
    if forced and forced != "stock":
        raise UnweightError(f"{device}: UNWEIGHT_BACKEND is {forced!r}, but {reason}")
    if fault := _obstacle(stock, device):
        raise UnweightError(f"{device}: cannot run compressed weights, as {reason}, and {fault}")
    _reasons[device] = reason
    if not forced:
        logger.warning(f"{device}: runs on torch's stock operators, which is slower, as {reason}")
    return stock


@functools.cache
def _obstacle(backend: Backend, device: torch.device) -> str | None:
    """Why `backend` does not support `device`, or is wrong there. NVIDIA's check comes later."""
    if reason := backend.obstacle(device):
        return reason
    if backend.LAYOUT == offsets.LAYOUT and (fault := selfcheck.fault_of(backend, device)):
        return f"the {backend.hardware(device).backend} backend fails its self-check ({fault})"
    return None


def _start(kernels: Backend, device: torch.device) -> str:
    """Set the kernels up, and return why that failed, or else nothing."""
    try:
        kernels.hardware(device)
    except Exception as error:  # Whatever a driver or a compiler raises costs only speed.
        cause = error if isinstance(error, UnweightError) else f"{type(error).__name__}: {error}"
        return f"our kernels cannot run ({cause})"
    return ""
