"""The Triton kernels. They read the same tiles as the Hopper ones, so either can take over.

This is Triton's language and not Python: it is compiled, never called. A `matrix` is the tuple that
`TiledMatrix.parts` gives.
"""

import triton
import triton.language as tl

# csrc/cuda/tile_layout.h, in 32-bit words.
PLANE_WORDS = tl.constexpr(1024)
CODE_WORDS = tl.constexpr(1024 + 8)
SLAB_WORDS = tl.constexpr(128)
GROUP_WORDS = tl.constexpr(4)  # The Group of csrc/cuda/groups.cuh.


@triton.jit
def _permute(low, high, selector):
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
    )


@triton.jit
def _count_bits(word):
    return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [word], tl.uint32, True, 1)


@triton.jit
def _unless_trapped(is_bad, value):
    return tl.inline_asm_elementwise(
        "{ .reg .pred bad; setp.ne.s32 bad, $1, 0; @bad trap; mov.b32 $0, $2; }",
        "=r,r,r",
        [is_bad, value],
        tl.int32,
        False,
        1,
    )


@triton.jit
def _opaque(weights):
    """The same weights, with their origin hidden from the compiler. It costs no instruction.

    Given an operand that comes from `tl.join`, Triton has each lane take four adjacent columns, and
    shuffles to get them. A tile gives a lane two, which is what the tensor cores want.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], tl.bfloat16, False, 2)


@triton.jit
def _weave(low, high):
    """Four low and four high bytes as two words of BF16, along a new axis: the row."""
    return tl.join(
        _permute(low, high, tl.full((), 0x5140, tl.uint32)),
        _permute(low, high, tl.full((), 0x7362, tl.uint32)),
    )


@triton.jit
def _pairs(BLOCKS: tl.constexpr):
    """A column with the number of its block for each pair of rows in that many blocks of 16 x 64.

    Blocks and pairs share an axis. Given one each, Triton 3.6 deals the blocks out to the lanes of
    a warp, and every weight then goes through shared memory to reach the tensor cores.
    """
    return tl.arange(0, BLOCKS * 8)[:, None] // 8


@triton.jit
def _table_of(matrix, slab):
    """Each slab's eight high bytes, as two words."""
    words = matrix[2] + 2 * slab
    return tl.load(words), tl.load(words + 1)


@triton.jit
def _rebuild(matrix, slab, table, step):
    """Blocks of 16 x 64 weights, given the slab, table and step of `_pairs`. See `_row_in_slab`.

    A step past the end reads nothing, and its weights are finite because their low bytes are zero.
    """
    low, high_parts, _, side_starts, side, rows, steps = matrix
    BLOCKS: tl.constexpr = slab.shape[0] // 8
    pair, word_in_pair = tl.arange(0, BLOCKS * 8)[:, None] % 8, tl.arange(0, 16)[None, :]
    is_inside = step < steps
    number = slab // 8 * steps + step
    high_part = high_parts + number.to(tl.int64) * CODE_WORDS
    word = (slab % 8 * 8 + pair) * 16 + word_in_pair
    codes = tl.load(high_part + word, is_inside, 0)
    # The last row of tiles leaves the slabs that have no rows out of its low planes.
    plane_words = tl.minimum(tl.cdiv(rows, 16) - slab // 8 * 8, 8) * SLAB_WORDS
    first_low = (
        low + (slab // 8 * steps).to(tl.int64) * (2 * PLANE_WORDS) + 2 * step * plane_words + word
    )

    flags = tl.load(high_part + PLANE_WORDS + slab % 8, is_inside, 0)
    pair_bit = (1 << pair).to(tl.uint32)
    verbatim = flags & pair_bit != 0
    first_entry = tl.load(side_starts + number, is_inside, 0)
    entry = first_entry + (flags >> 8) + _count_bits(flags & (pair_bit - 1))
    rest = tl.load(side + entry.to(tl.int64) * 16 + word_in_pair, verbatim, 0)

    indices = codes & 0x77777777
    first = _permute(table[0], table[1], indices) | codes & 0x80808080
    second = _permute(table[0], table[1], indices >> 16) | codes << 4 & 0x80808080
    words = tl.join(
        _weave(tl.load(first_low, is_inside, 0), tl.where(verbatim, codes, first)),
        _weave(tl.load(first_low + plane_words, is_inside, 0), tl.where(verbatim, rest, second)),
    )
    weights = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    # Axes: block, pair, lane of the four, slice, row of the pair, half, column of the two.
    weights = tl.reshape(weights.to(tl.bfloat16, bitcast=True), (BLOCKS, 8, 4, 4, 2, 2, 2))
    return tl.reshape(tl.permute(weights, (0, 4, 1, 3, 5, 2, 6)), (BLOCKS, 16, 64))


@triton.jit
def _row_in_slab(index):
    """Rebuilt rows come even ones first, which is the order of the tensor cores' registers."""
    return index % 8 * 2 + index % 16 // 8


@triton.jit
def _multiply(
    matrix, first_slab, x_rows, is_token, columns, SLABS: tl.constexpr, STEPS: tl.constexpr
):
    """The FP32 sums of SLABS slabs, with a column for each of `x_rows`. See `_rows_of`."""
    tl.static_assert(SLABS == 1 or STEPS == 1)
    steps, block = matrix[6], _pairs(SLABS * STEPS)
    slab = first_slab + block % SLABS
    table = _table_of(matrix, slab)
    if STEPS == 1:
        sums = tl.zeros((SLABS * 16, x_rows.shape[0]), tl.float32)
        for step in range(steps):
            weights = _rebuild(matrix, slab, table, step + 0 * block)
            column = step * 64 + tl.arange(0, 64)[:, None]
            inputs = tl.load(x_rows[None, :] + column, (column < columns) & is_token, 0)
            sums = tl.dot(_opaque(tl.reshape(weights, (SLABS * 16, 64))), inputs, sums)
    else:
        parts = tl.zeros((STEPS, 16, x_rows.shape[0]), tl.float32)
        for first_step in range(0, steps, STEPS):
            weights = _rebuild(matrix, slab, table, first_step + block)
            step = first_step + tl.arange(0, STEPS)
            column = step[:, None, None] * 64 + tl.arange(0, 64)[None, :, None]
            inputs = tl.load(x_rows[None, None, :] + column, (column < columns) & is_token, 0)
            parts = tl.dot(_opaque(weights), inputs, parts)
        sums = tl.sum(parts, 0)
    return sums


@triton.jit
def _rows_of(first_slab, SLABS: tl.constexpr):
    """The matrix's row for each row of sums."""
    index = tl.arange(0, SLABS * 16)[:, None]
    return (first_slab + index // 16) * 16 + _row_in_slab(index)


@triton.jit
def matmul(
    x, outs, matrices, biases, first_row_tiles, tokens, octets,
    TOKENS: tl.constexpr, SLABS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Multiplies up to three matrices by one `x`. Their tiles of rows are numbered end to end."""
    token_tiles = tl.cdiv(tokens, TOKENS)
    row_tile = tl.program_id(0) // token_tiles
    token = tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS)
    out, matrix, bias, first_row_tile = outs[0], matrices[0], biases[0], first_row_tiles[0]
    for i in tl.static_range(1, len(matrices)):
        if row_tile >= first_row_tiles[i]:
            out, matrix, bias, first_row_tile = outs[i], matrices[i], biases[i], first_row_tiles[i]

    first_slab, rows = (row_tile - first_row_tile) * SLABS, matrix[5]
    columns = octets * 8  # This shows the compiler that rows are aligned.
    x_rows = x + token.to(tl.int64) * columns
    sums = _multiply(matrix, first_slab, x_rows, token < tokens, columns, SLABS, STEPS)

    row = _rows_of(first_slab, SLABS)
    sums += tl.load(bias + row, (row < rows) & (bias.to(tl.int64) != 0), 0).to(tl.float32)
    target = out + token.to(tl.int64)[None, :] * (rows + rows % 2) + row
    tl.store(target, sums.to(tl.bfloat16), (row < rows) & (token < tokens))


@triton.jit
def grouped(
    x, out, groups, order, chosen_experts, scales, experts, x_rows_per_route,
    matrices, rows, octets,
    TOKENS: tl.constexpr, SLABS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Multiplies each group of routes by its expert's `rows`: of gate and up, or of down.

    csrc/cuda/groups.cuh explains the six parameters after `out`.
    """
    row_tiles = tl.cdiv(rows, SLABS * 16)
    group, row_tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
    is_sorted = groups.to(tl.int64) != 0
    if is_sorted:
        fields = groups + group * GROUP_WORDS
        expert, first, count = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    else:
        chosen = tl.load(chosen_experts + group)
        is_here = (chosen >= 0) & (chosen < experts)
        expert, first, count = chosen.to(tl.int32), group, is_here.to(tl.int32)
    if count == 0:
        return

    first_slab = expert * tl.cdiv(rows, 128) * 8 + row_tile * SLABS
    position, is_route = first + tl.arange(0, TOKENS), tl.arange(0, TOKENS) < count
    columns = octets * 8
    x_rows = x + (position * x_rows_per_route).to(tl.int64) * columns
    sums = _multiply(matrices[0], first_slab, x_rows, is_route, columns, SLABS, STEPS)
    if len(matrices) == 2:
        sums *= tl.sigmoid(sums)
        sums *= _multiply(matrices[1], first_slab, x_rows, is_route, columns, SLABS, STEPS)
        out_row = position
    else:
        out_row = tl.where(is_sorted, tl.load(order + position, is_route & is_sorted, 0), position)
        sums *= tl.load(scales + out_row, is_route, 0)

    row = _rows_of(row_tile * SLABS, SLABS)
    target = out + out_row.to(tl.int64)[None, :] * (rows + rows % 2) + row
    tl.store(target, sums.to(tl.bfloat16), (row < rows) & is_route)


@triton.jit
def decode(indices, out, matrix, columns, out_stride, GATHER: tl.constexpr, STEPS: tl.constexpr):
    """A program decodes STEPS steps of a slab, and stores all its rows or the one wanted."""
    rows, groups = matrix[5], tl.cdiv(matrix[6], STEPS)
    item = tl.program_id(0) // groups
    first_step = tl.program_id(0) % groups * STEPS
    slab = item
    if GATHER:
        wanted = tl.load(indices + item)
        is_bad = ((wanted < 0) | (wanted >= rows)).to(tl.int32)
        slab = _unless_trapped(is_bad, (wanted // 16).to(tl.int32))
    block = _pairs(STEPS)
    slabs = slab + 0 * block
    weights = _rebuild(matrix, slabs, _table_of(matrix, slabs), first_step + block)
    step = first_step + tl.arange(0, STEPS)
    row = slab * 16 + _row_in_slab(tl.arange(0, 16))[None, :, None]
    column = step[:, None, None] * 64 + tl.arange(0, 64)[None, None, :]
    if GATHER:
        out_row, is_stored = item + 0 * row, row == wanted
    else:
        out_row, is_stored = row, row < rows
    tl.store(
        out + out_row.to(tl.int64) * out_stride + column, weights, is_stored & (column < columns)
    )
