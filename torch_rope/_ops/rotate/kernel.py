"""The rotation kernel, for every spec and table, and both directions."""

import torch
import triton
import triton.language as tl

from shared_specs._rotation import decode
from torch_rope._device import angles as factors
from torch_rope._device import indexing as walk
from torch_rope._device import rotate as maths
from torch_rope._device import tiling
from torch_rope._ops.rotate import vectors
from torch_rope._runtime import launch
from torch_rope._runtime.launch import Launcher, Tensors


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
    head = (block - TILE.first_block) * TILE.block_heads + tl.arange(0, TILE.block_heads)[None, :, None]
    source, target = walk.heads(x[0], x[1], tokens, head), walk.heads(out[0], out[1], tokens, head)
    live = tokens[2][:, None, None] & (head < TILE.heads)

    # Every load is issued before the first use, so their latencies overlap.
    u, v = walk.load_pairs(source, live, TILE.start, FORM.reads_adjacent, FORM)
    if TILE.kept > 0:
        kept = walk.load(source, live, TILE.kept_start, TILE.kept, TILE.block_kept)
    rotated = maths.rotate_pairs(u, v, factors.per_head(angles, tokens, FORM))
    if FORM.inplace:
        tl.debug_barrier()  # A channel may be written by another thread than the one that reads it.
    walk.store_pairs(target, live, TILE.start, rotated, FORM.writes_adjacent, FORM)
    if TILE.kept > 0:
        walk.store(target, live, TILE.kept_start, TILE.kept, kept)
        rest: tl.constexpr = TILE.kept_start + TILE.block_kept
        walk.copy(source, target, live, (rest, rest), TILE.kept - TILE.block_kept, TILE.block_kept)


@triton.jit(do_not_specialize=walk.LENGTHS)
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
    """With whole heads, each run of tokens has `FORM.blocks` programs, and each program takes some of its heads."""
    angles = sources, constants, table_strides, row_count, axis_stride, outer_stride, inner_stride, cos_scale, sin_scale
    if FORM.vectors > 1:
        vectors.rotate_block((xs, x_strides), (outs, out_strides), tokens, inner_size, angles, FORM)
    else:
        if FORM.by_head:
            block, at = walk.locate_by_head(tokens, inner_size, FORM)
        else:
            run, block = tl.program_id(0) // FORM.blocks, tl.program_id(0) % FORM.blocks
            at = walk.locate(run.to(tl.int64) * FORM.block_tokens, tokens, inner_size, FORM.block_tokens)
        for member in tl.static_range(len(xs)):
            if block >= FORM.tiles[member].first_block and block < FORM.tiles[member].end_block:
                x, out = (xs[member], x_strides[member]), (outs[member], out_strides[member])
                _rotate_block(x, out, block, at, angles, member, FORM)


def plan(xs: Tensors, outs: Tensors, sources: Tensors, key: str, layout: str, inplace: bool) -> Launcher:
    rotation = decode(key)
    order = walk.Walk(xs[0], sources, rotation, layout)
    fits = order.tokens * rotation.pairs <= tiling.MAX_PAIRS_IN_32_BITS
    # Memory is fastest in the order in which it lies, but then each head would read the tables again.
    tuning = tiling.ROTATION_BY_HEAD if fits and order.heads_outside and not rotation.tables else tiling.ROTATION
    form = order.form(xs, tuning, inplace)
    if tiling.wants_vectors(form):
        form = tiling.in_vectors(form, order.tokens, max(x.itemsize for x in xs), tuning)
    programs = form.programs(order.tokens, order.inner_size)
    return Launcher(rope_rotate, programs, (*order.arguments(xs, outs), form), {"num_warps": form.warps}, key)


def prepared(xs: Tensors, outs: Tensors, sources: Tensors, key: str, layout: str) -> Launcher:
    return launch.prepared(plan, xs, outs, sources, key, layout, outs is xs)


def rotate(xs: Tensors, sources: Tensors, key: str, layout: str, inplace: bool = False) -> Tensors:
    """Rotates all of `xs` in one launch."""
    xs, sources = launch.resolved(xs), launch.resolved(sources)
    outs = xs if inplace else tuple([torch.empty_like(x) for x in xs])
    prepared(xs, outs, sources, key, layout)(xs, outs, sources)
    return outs
