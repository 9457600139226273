"""Instructions that touch only registers."""

import operator

import numpy as np

from ptx import Fault, Trap
from ptx.warp import LANES, TYPES, expect


def bf16_to_float(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _float_to_bf16(values):
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), np.uint32(0x7FFF), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _bits(kind):
    return 8 * TYPES[kind].itemsize


def _plain(function, *modifiers):
    def run(warp, parts, out, *operands):
        expect(parts, *modifiers)
        if parts[-1].startswith("bf16"):
            raise Fault("unknown instruction for BF16")
        warp.set(out, function(*(warp.get(operand, parts[-1]) for operand in operands)))

    return run


def _divide(a, b):
    """Integers round towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _multiply(warp, parts, out, a, b, addend=0):
    expect(parts, "lo", "hi", "wide", "rn")
    kind = parts[-1]
    a, b = warp.get(a, kind), warp.get(b, kind)
    if "wide" in parts or "hi" in parts:
        wide = f"{kind[0]}{2 * _bits(kind)}"
        product = a.astype(TYPES[wide]) * b
        if "hi" in parts:
            product = (product >> _bits(kind)).astype(a.dtype)
        warp.set(out, product + warp.get(addend, wide if "wide" in parts else kind))
    else:
        warp.set(out, a * b + warp.get(addend, kind))


def _shift(warp, parts, out, a, count):
    expect(parts)
    value = warp.get(a, parts[-1])
    count = np.minimum(warp.get(count, "u32"), _bits(parts[-1])).astype(value.dtype)
    warp.set(out, value << count if parts[0] == "shl" else value >> count)


def _extract(warp, parts, out, a, start, length):
    expect(parts)
    value = warp.get(a, parts[-1])
    start, length = (warp.get(x, "u8").astype(value.dtype) for x in (start, length))
    spare = _bits(parts[-1]) - length
    warp.set(out, value >> start << spare >> spare)


def _insert(warp, parts, out, field, base, start, length):
    expect(parts)
    field, base, start, length = (warp.get(x, parts[-1]) for x in (field, base, start, length))
    mask = (1 << length) - 1 << start
    warp.set(out, base & ~mask | field << start & mask)


def _permute(low, high, selector):
    source = low.astype(np.uint64) | high.astype(np.uint64) << 32
    nibbles = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
    chosen = (source[:, None] >> 8 * (nibbles & 7)).astype(np.uint8)
    return np.where(nibbles & 8, (chosen >> 7) * 255, chosen).view(np.uint32)[:, 0]


def _logic(a, b, c, table):
    result = np.zeros_like(a)
    for i in range(8):
        if table[0] >> i & 1:
            result |= (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
    return result


def _compare(warp, parts, out, a, b):
    expect(parts, "eq", "ne", "lt", "le", "gt", "ge")
    warp.set(out, getattr(operator, parts[1])(warp.get(a, parts[-1]), warp.get(b, parts[-1])))


def _select(warp, parts, out, a, b, which):
    expect(parts)
    warp.set(out, np.where(warp.get(which, "pred"), warp.get(a, parts[-1]), warp.get(b, parts[-1])))


def _move(warp, parts, out, source):
    expect(parts)
    if type(source) is tuple:
        pieces = [warp.get(piece, f"u{_bits(parts[-1]) // len(source)}") for piece in source]
        warp.set(out, np.stack(pieces, axis=1).view(TYPES[parts[-1]])[:, 0])
    elif type(out) is tuple:
        pieces = warp.get(source, parts[-1])[:, None].view(f"u{_bits(parts[-1]) // len(out) // 8}")
        for name, piece in zip(out, pieces.T, strict=True):
            warp.set(name, piece)
    else:
        warp.set(out, warp.get(source, parts[-1]))


def _convert(warp, parts, out, *sources):
    expect(parts, "rn")
    to, kind = parts[-2:]
    values = [warp.get(source, kind) for source in sources]
    if (to, kind) == ("bf16x2", "f32"):
        warp.set(out, _float_to_bf16(values[0]) << 16 | _float_to_bf16(values[1]))
    elif (to, kind) == ("bf16", "f32"):
        warp.set(out, _float_to_bf16(values[0]))
    elif (to, kind) == ("f32", "bf16"):
        warp.set(out, bf16_to_float(values[0]))
    elif to[0] in "us" and kind[0] in "us":
        warp.set(out, values[0].astype(TYPES[to]))
    else:
        raise Fault("unknown instruction: a conversion")


def _convert_address(warp, parts, out, source):
    """Every load and store names its space, so a generic address can be the plain one."""
    expect(parts, "to", "global", "shared", "param")
    warp.set(out, warp.get(source, parts[-1]))


def _shuffle(warp, parts, out, value, lane, clamp, members):
    expect(parts, "sync", "idx", "bfly")
    if set(warp.each(clamp)) != {31}:
        raise Fault("unknown instruction: a shuffle within part of a warp")
    source = (warp.get(lane, "u32") ^ (LANES if "bfly" in parts else 0)) % 32
    if not warp.mask[source[warp.mask]].all():
        raise Fault("a shuffle reads a lane that has exited")
    out, _, in_range = out.partition("|")
    warp.set(out, warp.get(value, "u32")[source])
    warp.set(in_range or "_", np.ones(32, bool))


def _funnel_shift(warp, parts, out, low, high, count):
    if parts[1:] != ("r", "wrap", "b32"):
        raise Fault("unknown instruction: a funnel shift")
    joined = warp.get(high, "u32").astype(np.uint64) << 32 | warp.get(low, "u32")
    warp.set(out, (joined >> (warp.get(count, "u32") & 31)).astype(np.uint32))


def _ballot(warp, parts, out, predicate, members):
    if parts[1:] != ("sync", "ballot", "b32") or set(warp.each(members)) != {warp.lanes}:
        raise Fault("unknown instruction: a vote, or one by part of a warp")
    warp.set(out, np.full(32, warp.guarded(warp.lanes, predicate)))


def _elect(warp, parts, out, members):
    leader = warp.mask.argmax()
    lane, is_leader = out.split("|")
    warp.set(lane, np.full(32, leader))
    warp.set(is_leader, leader == LANES)


def _trap(warp, parts):
    raise Trap("trap")


HANDLERS = {
    "add": _plain(operator.add, "rn"),
    "sub": _plain(operator.sub, "rn"),
    "and": _plain(operator.and_),
    "or": _plain(operator.or_),
    "xor": _plain(operator.xor),
    "not": _plain(operator.invert),
    "min": _plain(np.minimum),
    "max": _plain(np.maximum),
    "div": _plain(_divide, "full"),
    "rem": _plain(np.fmod),
    "popc": _plain(np.bitwise_count),
    "prmt": _plain(_permute),
    "lop3": _plain(_logic),
    "ex2": _plain(np.exp2, "approx", "ftz"),
    "rcp": _plain(np.reciprocal, "approx", "ftz"),
    "neg": _plain(operator.neg),
    "mul": _multiply,
    "mad": _multiply,
    "shl": _shift,
    "shr": _shift,
    "bfe": _extract,
    "bfi": _insert,
    "setp": _compare,
    "selp": _select,
    "mov": _move,
    "cvt": _convert,
    "cvta": _convert_address,
    "shfl": _shuffle,
    "shf": _funnel_shift,
    "vote": _ballot,
    "elect": _elect,
    "trap": _trap,
}
