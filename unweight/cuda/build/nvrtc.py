"""Compiles the CUDA C++ kernels. NVRTC needs neither a driver nor a toolkit."""

import ctypes
import functools
import importlib.metadata
from typing import Any

from unweight.cuda.build import toolkit
from unweight.cuda.build.binaries import Binary, missing_extra, source_folder
from unweight.cuda.variants import HOPPER_ARCH, CudaHelper, HopperVariant
from unweight.errors import UnweightError

# ptxas reports a wgmma that it had to serialise or fence as mere information, under these numbers.
SLOW_WGMMA = "(C75"


@functools.cache
def _api() -> Any:
    """The bindings' module, with the NVRTC of their own major version behind it."""
    major = toolkit.major_version()
    # Beside a CUDA 12 torch, the [cuda] extra adds NVRTC 13. The bindings take the library that is
    # already loaded, and otherwise the newest.
    for package in importlib.metadata.distributions(name=f"nvidia-cuda-nvrtc-cu{major}"):
        for file in package.files or ():
            if file.name == f"libnvrtc.so.{major}" or file.name.startswith("libnvrtc-builtins.so"):
                ctypes.CDLL(str(file.locate()))
    try:
        from cuda.bindings import nvrtc

        _, found, _ = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise missing_extra("NVRTC") from None
    if found > major:
        raise UnweightError(f"NVRTC {major} is not installed; install nvidia-cuda-nvrtc-cu{major}")
    return nvrtc


def version() -> str:
    _, major, minor = _api().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def build(
    variant: HopperVariant | CudaHelper,
    sources: dict[str, str] | None = None,
    arch: str = HOPPER_ARCH,
) -> Binary:
    sources = dict(sources or read_sources())
    if isinstance(variant, CudaHelper):
        ptx, cubin, log = compile_source(f"{variant.name}.cu", sources, arch=arch)
    else:
        ptx, cubin, log = compile_source("matmul.cu", sources | {"variant.h": _header(variant)})
    return Binary(variant.name, ptx, cubin, variant.threads, variant.shared_bytes, log)


def read_sources() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in source_folder().iterdir()}


def _header(variant: HopperVariant) -> str:
    count = variant.tokens // 2
    sums, a = (", ".join(f"%{i}" for i in r) for r in (range(count), range(count, count + 4)))
    definitions = {
        "TOKENS": variant.tokens,
        "STAGES": variant.stages,
        "TILE": f"{variant.tile.title()}Tile",
        "MATRICES": variant.matrices,
        "IS_GROUPED": int(variant.is_grouped),
        "OVERLAPS": int(variant.overlaps),
        "THREADS": variant.threads,
        "BLOCKS_PER_SM": variant.blocks_per_sm,
        "SHARED_BYTES": variant.shared_bytes,
        "WGMMA_SHAPE": f'"m64n{variant.tokens}k16"',
        "WGMMA_OPERANDS": f'"{{{sums}}}, {{{a}}}, %{count + 4}"',
        "WGMMA_SUMS": ", ".join(f'"+f"(sums[{i}])' for i in range(count)),
    }
    return "".join(f"#define {name} {value}\n" for name, value in definitions.items())


def compile_source(
    main: str, sources: dict[str, str], *options: str, arch: str = HOPPER_ARCH
) -> tuple[str, bytes, str]:
    """The PTX, the cubin and the log."""
    nvrtc = _api()
    names, texts = [name.encode() for name in sources], [text.encode() for text in sources.values()]
    _, program = nvrtc.nvrtcCreateProgram(
        sources[main].encode(), b"main.cu", len(names), texts, names
    )

    def fetch(what: str) -> bytes:
        size: Any = getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1]
        data = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return bytes(data)

    try:
        flags = [f"-arch={arch}", "-std=c++17", "--ptxas-options=-v", *options]
        if nvrtc.nvrtcVersion()[1:] >= (12, 9):
            flags.append("--no-cache")  # A hit in the driver's cache would leave the log empty.
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        log = fetch("ProgramLog").rstrip(b"\0").decode()
        if status or SLOW_WGMMA in log:
            faults = [line for line in log.splitlines() if "error" in line or SLOW_WGMMA in line]
            raise UnweightError(f"{main}: does not compile: {(faults or [status.name])[0]}")
        return fetch("PTX").rstrip(b"\0").decode(), fetch("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
