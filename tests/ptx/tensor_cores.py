"""wgmma, mma.sync and the matrix loads. Each warp computes its own 16 rows."""

import functools

import numpy as np

from ptx import Fault
from ptx.arithmetic import bf16_to_float
from ptx.movement import swizzled
from ptx.warp import ALL_LANES, LANES, expect


@functools.cache
def _fragment(count):
    """The row and column of each of a lane's `count` elements, in A or in the accumulator."""
    lane, v = LANES[:, None], np.arange(count)
    return lane // 4 + 8 * (v >> 1 & 1), lane % 4 * 2 + (v & 1) + 8 * (v >> 2)


def _pairs(warp, names):
    return bf16_to_float(
        np.stack([warp.get(name, "u32") for name in names], axis=1).view(np.uint16)
    )


def _a_from_registers(warp, names):
    a = np.empty((16, 16), np.float32)
    a[_fragment(8)] = _pairs(warp, names)
    return a


def _accumulate(warp, out, a, b, addends):
    product = a.astype(np.float64) @ b.astype(np.float64).T
    sums = product[_fragment(len(out))]
    if addends:
        sums += np.stack([warp.get(name, "f32") for name in addends], axis=1)
    for name, values in zip(out, sums.astype(np.float32).T, strict=True):
        warp.set(name, values)


def _mma(warp, parts, out, a, b, addends):
    if ".".join(parts) != "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32":
        raise Fault("unknown instruction")
    right, v = np.empty((8, 16), np.float32), np.arange(4)
    right[LANES[:, None] // 4, LANES[:, None] % 4 * 2 + v % 2 + v // 2 * 8] = _pairs(warp, b)
    _accumulate(warp, out, _a_from_registers(warp, a), right, addends)


def _from_descriptor(warp, operand, rows):
    """`rows` of a K-major matrix in shared memory, and the index of their bytes."""
    (descriptor,) = set(warp.each(operand, "u64"))
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (0, 128, 64, 32)[descriptor >> 62]
    if descriptor & 0x3FFFC000C000C000:
        raise Fault("a descriptor has reserved bits or a base offset set")
    n, half = rows[:, None], np.arange(2)
    within = n % 8 * width + 16 * half if width else n % 8 * 16 + leading * half
    index = warp.shared.index(swizzled(start + n // 8 * stride + within, width), 16)
    data = warp.shared.read(warp, index, is_async=True)
    return bf16_to_float(data.reshape(len(rows), 32).view(np.uint16)), index


def _wgmma(warp, parts, *operands):
    if warp.lanes != ALL_LANES:
        raise Fault("wgmma needs the whole warp")
    if parts[1] == "fence":
        warp.may_multiply = True
    elif parts[1] == "commit_group":
        warp.multiplies.append([])
    elif parts[1] == "wait_group":
        _retire(warp, operands[0])
    else:
        _start_multiply(warp, parts, *operands)


def _start_multiply(warp, parts, out, a, b, accumulates, *flags):
    tokens = 2 * len(out)
    if ".".join(parts[1:]) != f"mma_async.sync.aligned.m64n{tokens}k16.f32.bf16.bf16":
        raise Fault("unknown instruction")
    if flags != ((1, 1, 0) if type(a) is tuple else (1, 1, 0, 0)):
        raise Fault("unknown instruction: a negated or transposed wgmma")
    if not warp.may_multiply:
        raise Fault("wgmma without a wgmma.fence")
    right, index = _from_descriptor(warp, b, np.arange(tokens))
    indices, registers = [index], set(out)
    if type(a) is tuple:
        left = _a_from_registers(warp, a)
        registers.update(a)
    else:
        left, index = _from_descriptor(warp, a, 16 * (warp.number % 4) + np.arange(16))
        indices.append(index)
    # The result can be computed now, as nothing may touch its inputs or outputs until the wait.
    _accumulate(warp, out, left, right, out if all(warp.each(accumulates, "pred")) else ())
    warp.multiplies[-1].append((indices, registers))
    warp.busy_registers |= registers


def _retire(warp, groups_left):
    while len(warp.multiplies) > 1 + groups_left:
        for indices, _ in warp.multiplies.pop(0):
            for index in indices:
                warp.shared.multiplied_at[warp.number, index] = warp.now
    warp.busy_registers = {r for group in warp.multiplies for _, used in group for r in used}
    warp.may_multiply = False


def _matrix_index(warp, parts, address, count):
    """Lanes 8i to 8i + 7 give the rows of matrix i."""
    expect(parts, "sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "shared", "shared::cta")
    return warp.shared.index(warp.addresses(address, "shared", 16)[: 8 * count], 16)


def _load_matrices(warp, parts, out, address):
    out = out if type(out) is tuple else (out,)
    data = warp.shared.read(warp, _matrix_index(warp, parts, address, len(out)))
    for name, matrix in zip(out, data.view(np.uint16).reshape(-1, 8, 8), strict=True):
        warp.set(name, (matrix.T if "trans" in parts else matrix).ravel().view(np.uint32))


def _store_matrices(warp, parts, address, names):
    matrices = np.stack([warp.get(name, "u32").view(np.uint16).reshape(8, 8) for name in names])
    rows = (matrices.swapaxes(1, 2) if "trans" in parts else matrices).ravel().view(np.uint8)
    warp.shared.write(warp, _matrix_index(warp, parts, address, len(names)), rows.reshape(-1, 16))


HANDLERS = {"wgmma": _wgmma, "mma": _mma, "ldmatrix": _load_matrices, "stmatrix": _store_matrices}
