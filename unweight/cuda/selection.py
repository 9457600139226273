"""Chooses each GPU's backend, and the variants of it that pass their self-check on that card."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from unweight.cuda.build import compiler, toolkit
from unweight.cuda.driver import Device, device_count
from unweight.cuda.launchers import LAUNCHERS, Launcher
from unweight.cuda.selfcheck import verdicts
from unweight.cuda.selfcheck.checks import Verdict
from unweight.cuda.variants import REQUIRED, VARIANTS, Variant
from unweight.errors import UnweightError

logger = logging.getLogger(__name__)

_launchers: dict[int, Launcher] = {}
_lock = threading.Lock()


def launcher_for(ordinal: int) -> Launcher:
    """The GPU's one launcher. The first call checks and loads kernels, and cannot be captured."""
    if ordinal not in _launchers:
        with _lock:
            if ordinal not in _launchers:
                _launchers[ordinal] = _select(Device(ordinal))
    return _launchers[ordinal]


def _select(device: Device) -> Launcher:
    rejected: list[str] = []
    for backend in candidates(device):
        found = dict(verdicts.of_backend(device, backend))
        faults = "; ".join(_faults(found))
        if not _can_run(backend, found):
            rejected.append(f"{backend}: {faults}")
            continue
        if rejected:
            logger.warning(f"{device.name}: using the {backend} backend, not {rejected[0]}")
        if faults:
            logger.warning(f"{device.name}: the {backend} backend runs without {faults}")
        passed = [variant for variant in VARIANTS[backend] if found[variant].passed]
        return LAUNCHERS[backend](device, passed, 0)
    raise UnweightError(f"{device.name}: no backend can run; {'; '.join(rejected)}")


def candidates(device: Device) -> tuple[str, ...]:
    """The backends that may run on this card, best first."""
    offered = compiler.backends_for(compiler.arch_name(device.capability))
    toolkit.check_driver(device.driver_version)
    forced = os.environ.get("UNWEIGHT_BACKEND")
    if forced and forced not in offered:
        raise UnweightError(
            f"UNWEIGHT_BACKEND is {forced!r}, but {device.name} can run {' or '.join(offered)}"
        )
    return (forced,) if forced else offered


def _can_run(backend: str, found: dict[Variant, Verdict]) -> bool:
    return all(any(found[variant].passed for variant in kind) for kind in REQUIRED[backend])


def _faults(found: dict[Variant, Verdict]) -> list[str]:
    """Each reason for failing, with the variants that have it."""
    names = defaultdict(list)
    for variant, verdict in found.items():
        if not verdict.passed:
            names[verdict.reason].append(variant.name)
    return [
        f"{'every variant' if len(group) == len(found) else ', '.join(group)} ({reason})"
        for reason, group in names.items()
    ]


def diagnose() -> Iterator[dict[str, Any]]:
    """For each GPU, check every backend afresh and say which one would run."""
    for ordinal in range(device_count()):
        device = Device(ordinal)
        usable, reasons = [], []
        try:
            for backend in candidates(device):
                found = dict(verdicts.of_backend(device, backend, afresh=True))
                count = sum(verdict.passed for verdict in found.values())
                reasons.append(f"{backend}: {count} of {len(found)} variants pass the self-check")
                reasons += [f"{backend}: without {fault}" for fault in _faults(found)]
                if _can_run(backend, found):
                    usable.append(backend)
        except UnweightError as error:
            reasons.append(str(error))
        yield {
            "device": f"cuda:{ordinal}",
            "name": device.name,
            "arch": compiler.arch_name(device.capability),
            "driver": device.driver_version,
            "backend": usable[0] if usable else None,
            "reasons": reasons,
        }
