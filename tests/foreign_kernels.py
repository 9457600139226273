"""Kernels whose PTX we did not write, and which are known to be right on hardware."""

import triton
import triton.language as tl


@triton.jit
def _negated(values):
    return (values.to(tl.uint16, bitcast=True) ^ 0x8000).to(tl.bfloat16, bitcast=True)


@triton.jit
def _awaited(sums):
    """Any use makes Triton wait. Without one, 3.6 rewrites the operands of a wgmma in flight."""
    return tl.maximum(sums, -1e30)


@triton.jit
def plain_matmul(
    a, b, out, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, NEGATE: tl.constexpr
):
    """out = a @ b.T. Negating `a` first makes Triton hand it to wgmma in registers."""
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    sums = tl.zeros((M, N), tl.float32)
    for first in range(0, depth, K):
        left = tl.load(a + m * depth + first + k[None, :])
        right = tl.load(b + n * depth + first + k[:, None])
        sums = tl.dot(_negated(left) if NEGATE else left, right, sums)
        sums = _awaited(sums) if NEGATE else sums
    tl.store(out + m * N + n, sums)


@triton.jit
def tensor_map_matmul(
    a, b, out, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, NEGATE: tl.constexpr
):
    """The same, with both operands fetched through tensor maps and mbarriers."""
    sums = tl.zeros((M, N), tl.float32)
    for first in range(0, depth, K):
        left = a.load([0, first])
        sums = tl.dot(_negated(left) if NEGATE else left, b.load([0, first]).T, sums)
        sums = _awaited(sums) if NEGATE else sums
    tl.store(out + tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :], sums)
