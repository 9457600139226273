"""Gets each variant's verdict: from the cache, or else from a check in a child process."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from unweight.cuda.build import binaries, compiler
from unweight.cuda.driver import Device, DriverError
from unweight.cuda.selfcheck import checks
from unweight.cuda.selfcheck.checks import Verdict
from unweight.cuda.variants import VARIANTS, Variant
from unweight.errors import UnweightError

COMMAND = [sys.executable, "-P", "-m", "unweight.cuda.selfcheck"]
MAX_SECONDS = 300  # For a whole backend, which may have to be compiled first.
_CRASHES = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV")


def of_backend(
    device: Device, backend: str, afresh: bool = False
) -> Iterator[tuple[Variant, Verdict]]:
    """Every variant's verdict. Conclusive ones are cached by card, driver, kernels and compilers.

    With `afresh`, the kernels are compiled and checked again.
    """
    if afresh:
        compiler.discard(VARIANTS[backend], compiler.arch_name(device.capability))
    path = _cache_path(device, backend)
    known = {} if afresh else _read(path)
    found = {v: known[v.name] for v in VARIANTS[backend] if v.name in known}
    yield from list(found.items())
    deadline = time.monotonic() + MAX_SECONDS
    while pending := [variant for variant in VARIANTS[backend] if variant not in found]:
        new = _without_prerequisites(backend, pending, found)
        is_in_process = not new and device.is_held_exclusively
        if is_in_process:
            new = _check_here(device, backend, pending)
        new = new or _check_in_child(device, backend, pending, deadline - time.monotonic())
        found |= new
        kept = {v.name: verdict for v, verdict in found.items() if verdict.is_conclusive}
        with suppress(OSError):  # The cache may be read-only.
            binaries.write_atomically(path, json.dumps(kept).encode())
        if is_in_process:
            _raise_if_context_is_lost(device, *list(new.items())[-1])
        yield from new.items()


def _cache_path(device: Device, backend: str) -> Path:
    compilers = [*dict.fromkeys(map(compiler.version_for, VARIANTS[backend]))]
    key = f"{device.name}/{device.driver_version}/{binaries.kernel_hash()}/{compilers}"
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    return binaries.cache_folder() / f"selfcheck.{backend}.{digest}.json"


def _read(path: Path) -> dict[str, Verdict]:
    try:
        return {name: Verdict(*fields) for name, fields in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _without_prerequisites(
    backend: str, pending: Sequence[Variant], found: dict[Variant, Verdict]
) -> dict[Variant, Verdict]:
    return {
        variant: Verdict(False, f"needs {other.name}", is_conclusive=False)
        for variant in pending
        for other in checks.prerequisites(backend, variant)
        if other in found and not found[other].passed
    }


def _check_in_child(
    device: Device, backend: str, pending: Sequence[Variant], seconds: float
) -> dict[Variant, Verdict]:
    """At least one verdict. The child stops at the first variant that does not pass."""
    by_name = {variant.name: variant for variant in pending}
    try:
        child = subprocess.run(
            [*COMMAND, str(device.ordinal), backend, *by_name],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=max(0, seconds),
            check=False,
        )
        output, ending = child.stdout, _ending(child.returncode, child.stderr)
    except subprocess.TimeoutExpired as expired:
        reason = f"the self-check did not end within {MAX_SECONDS} s"
        output, ending = expired.stdout or b"", Verdict(False, reason, is_conclusive=False)
    found = {}
    for line in output.splitlines(keepends=True):
        if line.startswith(b'{"variant"') and line.endswith(b"\n"):
            fields = json.loads(line)
            variant = by_name[fields.pop("variant")]
            found[variant] = Verdict(**fields) if fields else ending
    return found or dict.fromkeys(pending, ending._replace(is_conclusive=False))


def _ending(status: int, errors: bytes) -> Verdict:
    """The verdict on a variant whose check was under way when the child ended."""
    if status == -signal.SIGALRM:
        return Verdict(False, f"did not end within {checks.MAX_SECONDS} s", is_conclusive=False)
    if crash := next((name for name in _CRASHES if status == -signal.Signals[name]), None):
        return Verdict(False, f"crashed with {crash}")
    cause = errors.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("Error: ")
    reason = f"could not be checked: {cause or f'exit status {status}'}"
    return Verdict(False, reason, is_conclusive=False)


def _check_here(device: Device, backend: str, pending: Sequence[Variant]) -> dict[Variant, Verdict]:
    """Like the child, for a GPU that would not admit one."""
    compiler.warm_cache(pending, compiler.arch_name(device.capability))
    found = {}
    for variant in pending:
        found[variant] = checks.judge(device, backend, variant)
        if not found[variant].passed:
            break
    return found


def _raise_if_context_is_lost(device: Device, variant: Variant, verdict: Verdict) -> None:
    try:
        device.synchronize()
    except DriverError:
        raise UnweightError(
            f"{device.name}: {variant.name} failed its self-check ({verdict.reason}). The GPU is "
            "in exclusive-process mode, so the check ran here and ended this process's CUDA "
            "context. Run `unweight doctor`, and then start again"
        ) from None
