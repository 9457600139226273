"""Gets a variant's binary from the cache, or else from its compiler."""

import functools
import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from unweight import system
from unweight.cuda.build import binaries, nvrtc, triton
from unweight.cuda.build.binaries import Binary
from unweight.cuda.variants import (
    HOPPER_ARCH,
    VARIANTS,
    CudaHelper,
    HopperVariant,
    Variant,
)
from unweight.errors import UnweightError

T = TypeVar("T")

MIN_CAPABILITY = 80  # BF16 tensor cores came with Ampere.
_triton_lock = threading.Lock()  # Its compiler does not promise to be thread-safe. NVRTC does.


def arch_name(capability: int) -> str:
    return HOPPER_ARCH if capability == 90 else f"sm_{capability}"


def backends_for(arch: str) -> tuple[str, ...]:
    """Best first."""
    system.require_gpu_support()
    found = re.fullmatch(r"sm_(\d+)", "sm_90" if arch == HOPPER_ARCH else arch)
    if not found or int(found[1]) < MIN_CAPABILITY:
        raise UnweightError(f"{arch}: has no kernels; they need sm_80 (Ampere) or later")
    return ("hopper", "triton") if arch == HOPPER_ARCH else ("triton",)


def build(variant: Variant, arch: str) -> Binary:
    if isinstance(variant, HopperVariant | CudaHelper):
        return nvrtc.build(variant, arch=arch)
    with _triton_lock:
        return triton.build(variant, arch)


def version_for(variant: Variant) -> str | None:
    """The name and version of the variant's compiler, or None if that is not installed."""
    with suppress(UnweightError):
        is_cuda = isinstance(variant, HopperVariant | CudaHelper)
        return nvrtc.version() if is_cuda else triton.version()
    return None


@functools.cache
def binary(variant: Variant, arch: str) -> Binary:
    folder, version = binaries.cache_folder(), version_for(variant)
    found = binaries.load(variant.name, arch, version, folder)
    if found is None:
        found = build(variant, arch)
        with suppress(OSError):  # The cache may be read-only.
            binaries.save(found, arch, version, folder)
    return found


def discard(variants: Iterable[Variant], arch: str) -> None:
    """Drop the cached kernels that this machine can compile again."""
    binary.cache_clear()
    for variant in filter(version_for, variants):
        with suppress(OSError):
            binaries.discard(variant.name, arch, binaries.cache_folder())


def warm_cache(variants: Iterable[Variant], arch: str) -> None:
    """Compile side by side. One that fails is left to raise when it is asked for."""

    def attempt(variant: Variant) -> None:
        with suppress(UnweightError):
            binary(variant, arch)

    _in_threads(attempt, variants)


def _in_threads(work: Callable[[Variant], T], variants: Iterable[Variant]) -> list[T]:
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return list(pool.map(work, variants))


def compile_all(arch: str, folder: Path) -> list[Binary]:
    """Write every kernel that such a card may use. The folder can serve as UNWEIGHT_CACHE."""
    arch = HOPPER_ARCH if arch == "sm_90" else arch
    variants = dict.fromkeys(variant for name in backends_for(arch) for variant in VARIANTS[name])
    built = _in_threads(lambda variant: build(variant, arch), variants)
    for variant, one in zip(variants, built, strict=True):
        binaries.save(one, arch, version_for(variant), folder)
    return built
