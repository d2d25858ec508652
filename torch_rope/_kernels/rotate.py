"""The rotation kernel, for every spec and table, and both directions.

Tokens are counted along two dimensions, outer and inner, in the order in which they lie in memory.
A member's strides are (outer, inner, head) in bytes, then the channel's in elements.
"""

import triton
import triton.language as tl

from torch_rope._kernels import factors, maths


@triton.jit
def _heads(member: tl.tuple, outer: tl.tensor, inner: tl.tensor, head: tl.tensor) -> tl.tuple:
    """Pointers to the first channel of each head, and the step to the next channel."""
    base, strides = member
    # In bytes, Triton's test for multiples of 16 is exactly the test for 16-byte accesses.
    size: tl.constexpr = base.dtype.element_ty.primitive_bitwidth // 8
    token = outer * (strides[0] // size) + inner * (strides[1] // size)
    return base + (token[:, None, None] + head.to(tl.int64) * (strides[2] // size)), strides[3]


@triton.jit
def _load(heads: tl.tuple, live: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, BLOCK)[None, None, :]
    return tl.load(heads[0] + (first + channel).to(tl.int64) * heads[1], live & (channel < count))


@triton.jit
def _store(heads: tl.tuple, live: tl.tensor, first: tl.tensor, count: tl.tensor, value: tl.tensor) -> None:
    channel = tl.arange(0, value.shape[2])[None, None, :]
    tl.store(heads[0] + (first + channel).to(tl.int64) * heads[1], value, live & (channel < count))


@triton.jit
def _rotate_block(
    x: tl.tuple,
    out: tl.tuple,
    block: tl.tensor,
    tokens: tl.tuple,
    angles: tl.tuple,
    MEMBER: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    TILE: tl.constexpr = FORM.tiles[MEMBER]
    outer, inner, live_tokens = tokens
    head = (block - TILE.first_block) * TILE.block_heads + tl.arange(0, TILE.block_heads)[None, :, None]
    source, target = _heads(x, outer, inner, head), _heads(out, outer, inner, head)
    live = live_tokens[:, None, None] & (head < TILE.heads)

    # Every load is issued before the first use, so their latencies overlap.
    if FORM.reads_adjacent:
        both = _load(source, live, TILE.start, 2 * FORM.pairs, 2 * FORM.block_pairs)
        u, v = tl.split(tl.reshape(both, FORM.block_tokens, TILE.block_heads, FORM.block_pairs, 2))
    else:
        u = _load(source, live, TILE.start, FORM.pairs, FORM.block_pairs)
        v = _load(source, live, TILE.start + FORM.pairs, FORM.pairs, FORM.block_pairs)
    if TILE.kept > 0:
        kept = _load(source, live, TILE.kept_start, TILE.kept, TILE.block_kept)

    sources, shared, cos_scale, sin_scale = angles
    found = factors.find(sources, (outer[:, None], inner[:, None], live_tokens[:, None]), shared, FORM)
    # Adding the head dimension last makes Triton move the angles into the data's layout, and not the reverse.
    cos_u, sin_u = (found[0] * cos_scale)[:, None, :], (found[1] * sin_scale)[:, None, :]
    cos_v, sin_v = (found[2] * cos_scale)[:, None, :], (found[3] * sin_scale)[:, None, :]
    u, v = maths.rotate_pairs(u, v, (cos_u, sin_u, cos_v, sin_v))

    if FORM.inplace:
        tl.debug_barrier()  # A channel may be written by another thread than the one that reads it.
    if FORM.writes_adjacent:
        both = tl.reshape(tl.join(u, v), FORM.block_tokens, TILE.block_heads, 2 * FORM.block_pairs)
        _store(target, live, TILE.start, 2 * FORM.pairs, both)
    else:
        _store(target, live, TILE.start, FORM.pairs, u)
        _store(target, live, TILE.start + FORM.pairs, FORM.pairs, v)
    if TILE.kept > 0:
        _store(target, live, TILE.kept_start, TILE.kept, kept)
        for done in range(TILE.block_kept, TILE.kept, TILE.block_kept):
            more = _load(source, live, TILE.kept_start + done, TILE.kept - done, TILE.block_kept)
            _store(target, live, TILE.kept_start + done, TILE.kept - done, more)


@triton.jit(do_not_specialize=["row_count", "axis_stride", "outer_stride", "inner_stride", "tokens", "inner_size"])
def rope_rotate(
    xs: tl.tuple,
    outs: tl.tuple,
    sources: tl.tuple,
    constants: tl.tensor,
    x_strides: tl.tuple,
    out_strides: tl.tuple,
    table_strides: tl.tuple,
    row_count: tl.int64,
    axis_stride: tl.int64,
    outer_stride: tl.int64,
    inner_stride: tl.int64,
    tokens: tl.int64,
    inner_size: tl.int64,
    cos_scale: tl.float32,
    sin_scale: tl.float32,
    FORM: tl.constexpr,
) -> None:
    """Each run of tokens has `FORM.blocks` programs, and each program takes some heads of one member."""
    run, block = tl.program_id(0) // FORM.blocks, tl.program_id(0) % FORM.blocks
    token = run.to(tl.int64) * FORM.block_tokens + tl.arange(0, FORM.block_tokens)
    outer = token // inner_size
    inner = token - outer * inner_size
    at = (outer * outer_stride + inner * inner_stride)[:, None]  # into the positions or rows
    angles = (sources, (constants, table_strides, row_count, at, axis_stride), cos_scale, sin_scale)
    for member in tl.static_range(len(xs)):
        if block >= FORM.tiles[member].first_block and block < FORM.tiles[member].end_block:
            x, out = (xs[member], x_strides[member]), (outs[member], out_strides[member])
            _rotate_block(x, out, block, (outer, inner, token < tokens), angles, member, FORM)
