"""Is the executor to be believed? It must pass code that is right, and catch code that is not."""

import dataclasses
import importlib.metadata
import struct

import numpy as np
import pytest

from unweight.cuda import hopper
from unweight.cuda.build import compiler, nvrtc
from unweight.cuda.build.binaries import Binary
from unweight.cuda.build.triton import compile_kernel
from unweight.cuda.hopper import Hopper
from unweight.cuda.kernel import Kernel, Launch, tensor_map
from unweight.cuda.memory import Allocation
from unweight.cuda.schedule import Schedule
from unweight.cuda.selfcheck.trial import Trial, WrongAnswer, to_floats
from unweight.cuda.variants import HOPPER_MATMULS

from ptx import Fault
from samples import gaussian, with_outliers

ROWS, DEPTH = 64, 320


def run_foreign(executor, kernel, types, tokens, negate, capability, operand):
    """Checks out = a @ b.T, and returns the PTX. `operand` gives a matrix's parameters."""
    constants = {"M": ROWS, "N": tokens, "K": 64, "NEGATE": negate}
    types = {name: kind + ":16" * ("tensordesc" not in kind) for name, kind in types.items()}
    compiled = compile_kernel(kernel, types, constants, capability, num_warps=4, num_stages=3)
    ptx, device = compiled.asm["ptx"], executor.device
    binary = Binary("foreign", ptx, compiled.asm["cubin"], 128, compiled.metadata.shared, "")
    loaded = Kernel(device, binary, kernel.__name__)

    a, b = gaussian(ROWS, DEPTH, seed=1), gaussian(tokens, DEPTH, seed=2)
    inputs = [Allocation.upload(device, bits) for bits in (a, b)]
    out = Allocation(device, 4 * ROWS * tokens)
    parameters = [*operand(inputs[0].address, ROWS), *operand(inputs[1].address, tokens)]
    parameters += [struct.pack("Q", out.address), struct.pack("i", DEPTH)]
    Launch(loaded, 1, "", b"".join(parameters))(0, False)
    expected = (-1 if negate else 1) * to_floats(a) @ to_floats(b).T
    np.testing.assert_allclose(
        out.download().view(np.float32).reshape(ROWS, -1), expected, atol=1e-7
    )
    return ptx


@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
@pytest.mark.parametrize("negate", [False, True])
def test_calibration_on_triton_matmuls(executor, capability, instruction, negate):
    from foreign_kernels import plain_matmul

    types = {"a": "*bf16", "b": "*bf16", "out": "*fp32", "depth": "i32"}
    operand = lambda address, rows: [struct.pack("Q", address)]  # noqa: E731
    assert instruction in run_foreign(
        executor, plain_matmul, types, 32, negate, capability, operand
    )


@pytest.mark.parametrize(
    ("tokens", "negate"), [(16, False), *((n, True) for n in (8, 16, 32, 64, 128, 256))]
)
def test_calibration_on_the_forms_that_we_use(executor, tokens, negate):
    """A in registers, and B swizzled by a tensor map that our own launcher encodes."""
    from foreign_kernels import tensor_map_matmul

    def operand(address, rows):
        sizes = [struct.pack(c, n) for c, n in zip("iiqq", (rows, DEPTH, DEPTH, 1), strict=True)]
        return [tensor_map(executor.device, address, rows, DEPTH, rows), *sizes]

    types = {"a": f"tensordesc<bf16[{ROWS},64]>", "b": f"tensordesc<bf16[{tokens},64]>"}
    types |= {"out": "*fp32", "depth": "i32"}
    ptx = run_foreign(executor, tensor_map_matmul, types, tokens, negate, 90, operand)
    if tokens == 8 and importlib.metadata.version("triton").startswith("3.6."):
        pytest.skip("Triton 3.6 emits no wgmma for 8 tokens")
    multiply = next(line for line in ptx.splitlines() if f"aligned.m64n{tokens}k16" in line)
    assert multiply.count("{") == 1 + negate
    assert "cp.async.bulk.tensor" in ptx and "mbarrier.try_wait.parity" in ptx


WAIT = "      ptx::wgmma_wait<0>();  // wgmma reads the stage until here.\n"
RELEASE = "      ring.release();\n"
FREE = "    wait_or_trap(freed(), parity_ ^ 1, limit_ms);\n"
FENCE = (
    "    ptx::fence_async_proxy();  // Bulk copies will overwrite what the consumers have loaded.\n"
)
EXPECT = "  ptx::barrier_expect(ring.filled(), kActivationBytes + kTileBytes);\n"
ARRIVE = "  ptx::barrier_arrive_expecting(ring.filled(), side_bytes);\n"
FAULTS = {
    "no wait for the data": ({"  ring.wait_filled();\n": ""}, "uninitialised|race"),
    "no wait for a free stage": ({FREE: ""}, "race|too many arrivals"),
    "a wait that gives up": ({'"@!ended bra again;': '"'}, "uninitialised|race"),
    "no wait for wgmma": ({WAIT: ""}, "in flight|wgmma may still read"),
    "no wait for the previous kernel": (
        {"\n  ptx::wait_for_previous_kernel();\n": "\n"},
        "does not wait for the previous kernel",
    ),
    "no barrier after initialising": ({"  __syncthreads();\n": ""}, "initialis"),
    "the consumer's parity": (
        {"(filled(), parity_)": "(filled(), parity_ ^ 1)"},
        "uninitialised|race",
    ),
    "the producer's parity": ({"(freed(), parity_ ^ 1,": "(freed(), parity_,"}, "race|deadlock"),
    "a stage released early": ({WAIT + RELEASE: RELEASE + WAIT}, "wgmma may still read"),
    "no proxy fence": ({FENCE: ""}, "no proxy fence"),
    "the proxy fence before the wait": ({FREE + FENCE: FENCE + FREE}, "no proxy fence"),
    "no wgmma fence": ({"  ptx::wgmma_fence();\n": ""}, "without a wgmma.fence"),
    "a count that does not release": ({"atom.acq_rel": "atom.acquire"}, "not yet visible"),
    "a count that does not acquire": ({"atom.acq_rel": "atom.release"}, "not yet visible"),
    "a count within the block": ({"atom.acq_rel.gpu": "atom.acq_rel.cta"}, "not yet visible"),
    "one lane's sums released": ({"__syncwarp();  // So that the first": "//"}, "not yet visible"),
    "one lane acquires": ({"__syncwarp();  // So that every": "//"}, "not yet visible"),
    "partial sums through L1": ({"ld.global.cg.v4": "ld.global.v4"}, "not yet visible"),
    "the descriptor's swizzle": ({"kSwizzle128 = 1u << 30": "kSwizzle128 = 2u << 30"}, "wrong"),
    "the descriptor's stride": ({"kStride = 1024 >> 4": "kStride = 512 >> 4"}, "wrong"),
    "too many bytes expected": (
        {"filled(), side_bytes);": "filled(), side_bytes + 16);"},
        "deadlock",
    ),
    "too few bytes expected": ({"kActivationBytes + kTileBytes)": "kTileBytes)"}, "race|deadlock"),
    "bytes expected after the arrival": ({EXPECT: "", ARRIVE: ARRIVE + EXPECT}, "race"),
    "an unaligned ring": ({"(start + kAlignment - 1) & -kAlignment": "start"}, "multiple of 1024"),
    "a store past the last token": (
        {"token < work.tokens": "token <= work.tokens"},
        "out of bounds",
    ),
}
OVERLAP_FAULTS = {
    "two multiplies left in flight": ({"wgmma_wait<1>": "wgmma_wait<2>"}, "in flight|still read"),
    "the stage in flight released": (
        {"if (!is_first) previous.release();": "ring.release();", "\n  previous.release();": ""},
        "wgmma may still read",
    ),
    "one set of registers": (
        {
            "pair < stages / 2": "pair < stages",
            "start(kMatrices - 1, false);": "",
            "stages % 2": "0",
        },
        "register is touched",
    ),
    "no wait for the last multiply": ({"\n  ptx::wgmma_wait<0>();": ""}, "in flight|still read"),
}
# Overlapping is the same code at any width, and a narrow one runs faster here.
PLAIN, OVERLAPPED = HOPPER_MATMULS[1], HOPPER_MATMULS[1]._replace(overlaps=True)


def run_ours(executor, monkeypatch, binary):
    """Two tiles over three blocks, with rings that wrap, twice so that one launch starts early."""
    variant, others = PLAIN, compiler.binary
    monkeypatch.setattr(
        compiler, "binary", lambda v, arch: binary if v == variant else others(v, arch)
    )
    trial = Trial(Hopper(executor.device, (variant,)), with_outliers(256, 704))

    def with_new_input(device, x, *box):
        executor.stand_in.memory.find(np.array([x]), 1)[0].is_fresh = True
        return tensor_map(device, x, *box)

    monkeypatch.setattr(hopper, "tensor_map", with_new_input)
    trial.check_product(gaussian(13, 704), None, (variant, Schedule(11, 1, 0, 22, 3)), runs=2)


@pytest.mark.parametrize("variant", [PLAIN, OVERLAPPED], ids=["plain", "overlapped"])
def test_no_fault_is_found_when_none_is_planted(executor, monkeypatch, variant):
    run_ours(executor, monkeypatch, nvrtc.build(variant))


@pytest.mark.parametrize("fault", FAULTS | OVERLAP_FAULTS)
@pytest.mark.slow
def test_planted_faults_are_caught(executor, monkeypatch, fault):
    edits, message = (FAULTS | OVERLAP_FAULTS)[fault]
    sources = nvrtc.read_sources()
    for old, new in edits.items():
        (name,) = (
            n for n, text in sources.items() if old in text and n not in ("huffman.cu", "route.cu")
        )
        sources[name] = sources[name].replace(old, new)
    monkeypatch.setattr(nvrtc, "SLOW_WGMMA", "never printed")  # ptxas notices some of these too.
    binary = nvrtc.build(PLAIN if fault in FAULTS else OVERLAPPED, sources)
    with pytest.raises((Fault, WrongAnswer), match=message):
        run_ours(executor, monkeypatch, binary)


@pytest.mark.parametrize(("old", "new"), [("popc.b32", "clz.b32"), ("add.s32", "add.sat.s32")])
def test_an_unknown_instruction_is_an_error(executor, monkeypatch, old, new):
    binary = compiler.binary(HOPPER_MATMULS[1], "sm_90a")
    with pytest.raises(Fault, match="unknown instruction"):
        run_ours(
            executor, monkeypatch, dataclasses.replace(binary, ptx=binary.ptx.replace(old, new))
        )


LIBCUDACXX_COPY = """
#include <cuda/barrier>
extern "C" __global__ void copy(const unsigned* from, unsigned* to) {
  extern __shared__ __align__(16) unsigned char shared[];
  auto* barrier = reinterpret_cast<cuda::barrier<cuda::thread_scope_block>*>(shared);
  auto* words = reinterpret_cast<unsigned*>(shared + 16);
  if (threadIdx.x == 0) {
    init(barrier, 1);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    cuda::device::memcpy_async_tx(words, from, cuda::aligned_size_t<16>(256), *barrier);
    (void)cuda::device::barrier_arrive_tx(*barrier, 1, 256);
  }
  while (!cuda::ptx::mbarrier_try_wait_parity(cuda::device::barrier_native_handle(*barrier), 0)) {}
  to[threadIdx.x] = words[63 - threadIdx.x];
}
"""


def test_calibration_on_libcudacxx_bulk_copies(executor):
    """Triton emits no 1-d bulk copy, so NVIDIA's own C++ library supplies one."""
    files = importlib.metadata.files("nvidia-cuda-cccl")
    include = next(f for f in files if f.match("cuda/barrier")).locate().parents[1]
    ptx, cubin, log = nvrtc.compile_source("copy.cu", {"copy.cu": LIBCUDACXX_COPY}, f"-I{include}")
    assert "cp.async.bulk.shared::" in ptx
    kernel = Kernel(executor.device, Binary("copy", ptx, cubin, 64, 272, log), "copy")
    words = np.arange(64, dtype=np.uint32) ** 3
    source, out = (
        Allocation.upload(executor.device, words),
        Allocation(executor.device, 256),
    )
    Launch(kernel, 1, "2Q", b"")(0, False, source.address, out.address)
    assert np.array_equal(out.download().view(np.uint32), words[::-1])
