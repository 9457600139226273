"""Compiles the Triton kernels ahead of time, so that our own launcher can run them.

Their PTX is always Ampere's, which every later GPU runs too. So the PTX that the tests execute is
the PTX that every card gets.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from unweight.cuda.build import toolkit
from unweight.cuda.build.binaries import Binary, missing_extra
from unweight.cuda.variants import (
    MAX_MATRICES,
    TRITON_BUFFERS,
    TRITON_DECODE_STEPS,
    TRITON_GATHER,
    Helper,
    TritonVariant,
)
from unweight.errors import UnweightError

_MAX_REGISTERS = 255
# A type that ends in this is a multiple of 16, as in Triton's own ahead-of-time compiler.
_ALIGNED = ":16"
_MATRIX = ("*u32:16", "*u32:16", "*u32:16", "*u32", "*u32:16", "i32", "i32")
# The parameters that are not i32.
_TYPES: dict[str, Any] = {
    "x": "*bf16:16",
    "out": "*bf16",
    "outs": ("*bf16",) * MAX_MATRICES,
    "biases": ("*bf16",) * MAX_MATRICES,
    "first_row_tiles": ("i32",) * MAX_MATRICES,
    "matrix": _MATRIX,
    "indices": "*i64",
    "groups": "*i32",
    "order": "*i32",
    "chosen_experts": "*i64",
    "scales": "*fp32",
}


def version() -> str:
    try:
        import triton
    except ImportError:
        raise missing_extra("Triton") from None
    return f"Triton {triton.__version__} for CUDA {toolkit.major_version()}"


def build(variant: TritonVariant | Helper, arch: str) -> Binary:
    try:
        from unweight.cuda import triton_kernels
    except ImportError:
        raise missing_extra("Triton") from None
    types = dict(_TYPES)
    if isinstance(variant, TritonVariant):
        kernel = triton_kernels.grouped if variant.is_grouped else triton_kernels.matmul
        types["matrices"] = (_MATRIX,) * (variant.matrices if variant.is_grouped else MAX_MATRICES)
        constants = {"TOKENS": variant.tokens, "SLABS": variant.slabs, "STEPS": variant.steps}
        # The side entries' address is itself loaded, so each buffer takes two of Triton's stages.
        options = {"num_warps": variant.warps, "num_stages": 1 + 2 * TRITON_BUFFERS}
        # Given no limit, ptxas picks a lower one of its own and may spill to meet it.
        options["maxnreg"] = _MAX_REGISTERS
    else:
        kernel = triton_kernels.decode
        constants = {"GATHER": variant == TRITON_GATHER, "STEPS": TRITON_DECODE_STEPS}
        options = {"num_warps": TRITON_DECODE_STEPS}
    compiled = compile_kernel(kernel, types, constants, 80, **options)
    ptx, threads = compiled.asm["ptx"], 32 * options["num_warps"]
    cubin, log = _assemble(variant.name, ptx, arch)
    return Binary(variant.name, ptx, cubin, threads, compiled.metadata.shared, log)


def compile_kernel(
    kernel: Any, types: dict[str, Any], constants: dict[str, int], capability: int, **options: int
) -> Any:
    """`types` has Triton's name for the type of each parameter but an i32, or a tuple of them."""
    import triton
    from triton.backends.compiler import GPUTarget

    hints = {}

    def without_hints(kind: Any, *path: int) -> Any:
        if isinstance(kind, tuple):
            return tuple(without_hints(part, *path, i) for i, part in enumerate(kind))
        if kind.endswith(_ALIGNED):
            hints[path] = [["tt.divisibility", 16]]
        return kind.removesuffix(_ALIGNED)

    signature = {
        name: "constexpr" if name in constants else without_hints(types.get(name, "i32"), i)
        for i, name in enumerate(kernel.arg_names)
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    return triton.compile(
        source, GPUTarget("cuda", capability, 32), {"enable_fp_fusion": False, **options}
    )


def ptxas_for(arch: str) -> Any:
    """Triton's own choice, or else its CUDA 12 assembler if the driver may be too old for that."""
    from triton.backends.nvidia.compiler import get_ptxas

    usual = get_ptxas(int(arch.removeprefix("sm_").rstrip("a")))
    is_too_new = int(usual.version.partition(".")[0]) > toolkit.major_version()
    return get_ptxas(80) if is_too_new else usual


def _assemble(name: str, ptx: str, arch: str) -> tuple[bytes, str]:
    ptxas = ptxas_for(arch).path
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, "utf-8")
        command = [ptxas, "-v", f"--gpu-name={arch}", str(source), "-o", str(cubin)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            cause = result.stderr.strip().partition("\n")[0]
            raise UnweightError(f"{name}: does not compile for {arch}: {cause}")
        return cubin.read_bytes(), result.stderr
