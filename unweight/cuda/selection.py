"""Chooses each GPU's backend: the best one that passes its self-check on that card."""

import functools
import hashlib
import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from unweight.cuda import binaries, compiler
from unweight.cuda.driver import Device, device_count
from unweight.cuda.launchers import LAUNCHERS, Launcher
from unweight.cuda.selfcheck import FAILED
from unweight.errors import UnweightError

logger = logging.getLogger(__name__)

SELFCHECK_COMMAND = [sys.executable, "-P", "-m", "unweight.cuda.selfcheck"]
SELFCHECK_SECONDS = 180  # It may have to compile everything first.


class Verdict(NamedTuple):
    passed: bool
    reason: str


def verdict(device: Device, backend: str, afresh: bool = False) -> Verdict:
    """Cached by card, driver and kernels, unless the check could not be made at all."""
    key = f"{device.name}/{device.driver_version}/{binaries.kernel_hash()}"
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    path = binaries.cache_folder() / f"selfcheck.{backend}.{digest}.json"
    if not afresh:
        with suppress(OSError, ValueError, TypeError):
            return Verdict(**json.loads(path.read_bytes()))
    found, is_conclusive = _run_selfcheck(device, backend)
    if is_conclusive:
        with suppress(OSError):  # The cache may be read-only.
            binaries.write_atomically(path, json.dumps(found._asdict()).encode())
    return found


def _run_selfcheck(device: Device, backend: str) -> tuple[Verdict, bool]:
    command = [*SELFCHECK_COMMAND, str(device.ordinal), backend]
    try:
        child = subprocess.run(
            command,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=SELFCHECK_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Verdict(False, f"its self-check did not end within {SELFCHECK_SECONDS} s"), True
    if child.returncode == 0:
        return Verdict(True, "its self-check passed"), True
    cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
    if child.returncode > 0 and child.returncode != FAILED:
        return Verdict(False, f"its self-check could not run: {cause}"), False
    return Verdict(False, f"its self-check failed: {cause}"), True


def _candidates(device: Device) -> tuple[str, ...]:
    offered = compiler.backends_for(compiler.arch_name(device.capability))
    forced = os.environ.get("UNWEIGHT_BACKEND")
    if forced and forced not in offered:
        raise UnweightError(
            f"UNWEIGHT_BACKEND is {forced!r}, but {device.name} can run {' or '.join(offered)}"
        )
    return (forced,) if forced else offered


@functools.cache
def launcher_for(ordinal: int) -> Launcher:
    device = Device(ordinal)
    faults: list[str] = []
    for backend in _candidates(device):
        passed, reason = verdict(device, backend)
        if passed:
            if faults:
                logger.warning(f"{device.name}: using the {backend} backend, not {faults[0]}")
            return LAUNCHERS[backend](device)
        faults.append(f"{backend}: {reason}")
    raise UnweightError(f"{device.name}: no backend can run; {'; '.join(faults)}")


def diagnose() -> Iterator[dict[str, Any]]:
    """For each GPU, check every backend afresh and say which one would run."""
    for ordinal in range(device_count()):
        device = Device(ordinal)
        report: dict[str, Any] = {
            "device": f"cuda:{ordinal}",
            "name": device.name,
            "arch": compiler.arch_name(device.capability),
            "driver": device.driver_version,
        }
        try:
            verdicts = {name: verdict(device, name, afresh=True) for name in _candidates(device)}
            reasons = [f"{name}: {found.reason}" for name, found in verdicts.items()]
        except UnweightError as error:
            verdicts, reasons = {}, [str(error)]
        backend = next((name for name, found in verdicts.items() if found.passed), None)
        yield report | {"backend": backend, "reasons": reasons}
