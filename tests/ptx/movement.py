"""Loads, stores and asynchronous copies."""

import random
import struct
from typing import NamedTuple

import numpy as np

from ptx import Fault
from ptx.warp import TYPES, expect

_BULK = (
    "async",
    "bulk",
    "global",
    "shared::cta",
    "shared::cluster",
    "mbarrier::complete_tx::bytes",
)


class TensorMap(NamedTuple):
    """What the stand-in keeps in the driver's 128 opaque bytes. Elements are 2 bytes."""

    address: int
    columns: int
    rows: int
    stride_bytes: int
    box_columns: int
    box_rows: int
    swizzle_bytes: int

    def pack(self):
        return struct.pack("<7Q72x", *self)


def swizzled(addresses, width):
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4 if width else addresses


def _space(parts):
    for space in ("global", "shared", "shared::cta", "param"):
        if space in parts:
            return space.partition(":")[0]
    raise Fault("unknown instruction: a generic or local access")


def _load(warp, parts, out, address):
    expect(parts, "global", "shared", "shared::cta", "param", "v2", "v4", "cg")
    names, space = out if type(out) is tuple else (out,), _space(parts)
    size = len(names) * TYPES[parts[-1]].itemsize
    addresses = warp.addresses(address, space, size)
    data = np.zeros((32, size), np.uint8)
    if space == "global":
        data[warp.mask] = warp.memory.read(warp, addresses, size, skips_l1="cg" in parts)
    elif space == "shared":
        data[warp.mask] = warp.shared.read(warp, warp.shared.index(addresses, size))
    else:
        data[warp.mask] = warp.block.grid.parameters[addresses[:, None] + np.arange(size)]
    for name, values in zip(names, data.view(TYPES[parts[-1]]).T, strict=True):
        warp.set(name, values)


def _store(warp, parts, address, source):
    expect(parts, "global", "shared", "shared::cta", "v2", "v4")
    values = [
        warp.get(name, parts[-1]) for name in (source if type(source) is tuple else (source,))
    ]
    data, space = np.stack(values, axis=1).view(np.uint8)[warp.mask], _space(parts)
    addresses = warp.addresses(address, space, data.shape[1])
    if space == "global":
        warp.memory.write(warp, addresses, data)
    else:
        warp.shared.write(warp, warp.shared.index(addresses, data.shape[1]), data)


def _add_in_shared(warp, parts, out, address, addend):
    """Lanes take their turns in a random order, as nothing promises any."""
    expect(parts, "shared", "add")
    index, old = warp.shared.index(warp.addresses(address, "shared", 4), 4), np.zeros(32, np.uint32)
    turns = list(zip(np.flatnonzero(warp.mask), index, warp.each(addend), strict=True))
    for lane, word, amount in random.Random(warp.serial).sample(turns, len(turns)):
        old[lane] = warp.shared.add(warp, word, amount)
    warp.set(out, old)


def _atomic(warp, parts, out, address, limit):
    if "shared" in parts:
        return _add_in_shared(warp, parts, out, address, limit)
    expect(parts, "global", "inc", "relaxed", "release", "acquire", "acq_rel", "cta", "gpu")
    orders = set() if "cta" in parts else set(parts)  # The default scope is the GPU.
    releases, acquires = (bool(orders & {order, "acq_rel"}) for order in ("release", "acquire"))
    (limit,) = warp.each(limit)
    where = warp.addresses(address, "global", 4)
    old = warp.memory.update(
        warp, where, lambda old: 0 if old >= limit else old + 1, releases, acquires
    )
    warp.set(out, np.full(32, old))


def _copy(warp, parts, *operands):
    if "tensor" in parts:
        _copy_box(warp, parts, *operands)
    elif "bulk" in parts:
        _copy_bulk(warp, parts, *operands)
    elif "commit_group" in parts:
        warp.small_copies.append([])
    elif "wait_group" in parts:
        while len(warp.small_copies) > 1 + operands[0]:
            for index, data in warp.small_copies.pop(0):
                warp.shared.land(index, data, warp.number, warp.now)
    else:
        _copy_small(warp, parts, *operands)


def _copy_small(warp, parts, to, source, size, read_size=None):
    """Lanes whose `read_size` is zero read nothing and write zeros."""
    expect(parts, "async", "ca", "cg", "shared", "global")
    read_sizes = np.array(warp.each(size if read_size is None else read_size))
    if not np.isin(read_sizes, (0, size)).all():
        raise Fault("unknown instruction: a partly filled copy")
    index = warp.shared.index(warp.addresses(to, "shared", size), size)
    data, reads = np.zeros(index.shape, np.uint8), read_sizes > 0
    if reads.any():
        addresses = warp.addresses(source, "global", 1)[reads]
        if (addresses % size).any():
            raise Fault(f"an address is not a multiple of {size}")
        data[reads] = warp.memory.read(warp, addresses, size)
    warp.shared.start_copy(warp, index, is_bulk=False)
    warp.small_copies[-1].append((index, data))


def _copy_bulk(warp, parts, to, source, size, barrier):
    expect(parts, *_BULK)
    (size,), addresses = warp.each(size), warp.addresses(source, "global", 16)
    if size % 16 or not size:
        raise Fault("a bulk copy's size is not a positive multiple of 16")
    data = warp.memory.read(warp, addresses, size)[0]
    warp.memory.find(addresses, 1)[0].bytes_copied += size
    _start_bulk(warp, int(warp.addresses(to, "shared", 16)[0]), data, barrier)


def _copy_box(warp, parts, to, source, barrier):
    expect(parts, *_BULK, "tensor", "2d")
    (at,), (column,), (row,) = (
        warp.each(source.base),
        *(warp.each(c, "s32") for c in source.coordinates),
    )
    tensor = TensorMap(*struct.unpack_from("<7Q", warp.block.grid.parameters, at))
    box = np.zeros((tensor.box_rows, 2 * tensor.box_columns), np.uint8)
    rows = np.arange(row, min(row + tensor.box_rows, tensor.rows))
    width = 2 * min(tensor.box_columns, tensor.columns - column)
    if rows.size and width > 0:
        addresses = tensor.address + rows * tensor.stride_bytes + 2 * column
        box[: rows.size, :width] = warp.memory.read(warp, addresses, width)
    start = int(warp.addresses(to, "shared", max(128, 8 * tensor.swizzle_bytes))[0])
    # The swizzle is its own inverse.
    _start_bulk(
        warp, start, box.ravel()[swizzled(np.arange(box.size), tensor.swizzle_bytes)], barrier
    )


def _start_bulk(warp, start, data, barrier_address):
    (address,) = warp.addresses(barrier_address, "shared", 8).tolist()
    barrier, span = warp.shared.barrier(warp, address), warp.shared.span(start, data.size)
    warp.shared.start_copy(warp, span, is_bulk=True)

    def complete():
        warp.shared.land(span, data, barrier.agent, barrier.phase + 1)
        barrier.count_bytes(-data.size)

    warp.block.copies.append(complete)


HANDLERS = {
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "cp": _copy,
    "prefetch": lambda warp, parts, address: expect(parts, "tensormap", "global", "L1"),
}
