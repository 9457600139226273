"""Gets a variant's binary from the cache, or else from its compiler."""

import functools
import re
from contextlib import suppress
from pathlib import Path

from unweight.cuda import binaries, nvrtc, triton_build
from unweight.cuda.binaries import Binary
from unweight.cuda.variants import (
    HOPPER_ARCH,
    VARIANTS,
    CudaHelper,
    HopperVariant,
    Variant,
)
from unweight.errors import UnweightError

LEAST_CAPABILITY = 80  # BF16 tensor cores came with Ampere.


def arch_name(capability: int) -> str:
    return HOPPER_ARCH if capability == 90 else f"sm_{capability}"


def backends_for(arch: str) -> tuple[str, ...]:
    """Best first."""
    found = re.fullmatch(r"sm_(\d+)", "sm_90" if arch == HOPPER_ARCH else arch)
    if not found or int(found[1]) < LEAST_CAPABILITY:
        raise UnweightError(f"{arch}: has no kernels; they need sm_80 (Ampere) or later")
    return ("hopper", "triton") if arch == HOPPER_ARCH else ("triton",)


def build(variant: Variant, arch: str) -> Binary:
    if isinstance(variant, HopperVariant | CudaHelper):
        return nvrtc.build(variant, arch=arch)
    return triton_build.build(variant, arch)


@functools.cache
def binary(variant: Variant, arch: str) -> Binary:
    folder = binaries.cache_folder()
    found = binaries.load(variant.name, arch, folder)
    if found is None:
        found = build(variant, arch)
        with suppress(OSError):  # The cache may be read-only.
            binaries.save(found, arch, folder)
    return found


def compile_all(arch: str, folder: Path) -> list[Binary]:
    """Write every kernel that such a card may use. The folder can serve as UNWEIGHT_CACHE."""
    arch = HOPPER_ARCH if arch == "sm_90" else arch
    variants = dict.fromkeys(variant for name in backends_for(arch) for variant in VARIANTS[name])
    built = [build(variant, arch) for variant in variants]
    for one in built:
        binaries.save(one, arch, folder)
    return built
