"""The rotation kernel, for every spec and table, and both directions."""

from collections.abc import Sequence

import triton
import triton.language as tl

from shared_specs._members import Members
from shared_specs._rotation import Rotation
from torch_rope._device import angles, indexing, rotate, tiling
from torch_rope._device.angles import Angles
from torch_rope._device.indexing import Strided, Tokens
from torch_rope._device.tiling import Located
from torch_rope._ops.rotate import config, vectors
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Tensors
from torch_rope._runtime.sources import Sources


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_rotate(
    xs: tl.tuple,
    outs: tl.tuple,
    by: Angles,
    tokens: tl.int64,
    inner_size: tl.int64,
    INPLACE: tl.constexpr,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    """With whole heads, each run of tokens has `BLOCKS.count` programs, and each program takes some of its heads."""
    if BLOCKS.vectors > 1:
        vectors.rotate_block(xs, outs, by, tokens, inner_size, BLOCKS, TURN)
    else:
        if BLOCKS.by_head:
            block, at = indexing.locate_by_head(tokens, inner_size, BLOCKS)
        else:
            run, block = indexing.run_and_block(BLOCKS.count)
            at = indexing.locate(run * BLOCKS.tokens, tokens, inner_size, BLOCKS.tokens)
        for member in tl.static_range(len(xs)):
            if indexing.is_of(block, member, BLOCKS):
                _rotate_block(xs[member], outs[member], by, block, at, member, INPLACE, BLOCKS, TURN)


@triton.jit
def _rotate_block(
    x: Strided,
    out: Strided,
    by: Angles,
    block: tl.tensor,
    at: Tokens,
    MEMBER: tl.constexpr,
    INPLACE: tl.constexpr,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    TILE: tl.constexpr = BLOCKS.tiles[MEMBER]
    head, live = indexing.block_heads(block, at, TILE)
    source, target = indexing.read(x, at, head, TILE), indexing.written(out, at, head, TILE)
    # Every load is issued before the first use, so their latencies overlap.
    if TILE.member.rotates:
        u, v = rotate.load_pairs(source, live, TILE.start, TURN.reads_adjacent, TURN)
    if TILE.kept > 0:
        kept = indexing.load(source, live, TILE.kept_start, TILE.kept, TILE.block_kept)
    if TILE.member.rotates:
        rotated = rotate.rotate_pairs(u, v, angles.per_head(by, at, TURN, head, live))
        if INPLACE:
            tl.debug_barrier()  # A channel may be written by another thread than the one that reads it.
        rotate.store_pairs(target, live, TILE.start, rotated, TURN.writes_adjacent, TILE.merges_halves, TURN)
    if TILE.kept > 0:
        indexing.store(target, live, TILE.kept_start, TILE.kept, kept)
        rest = TILE.kept_start + TILE.block_kept
        indexing.copy(source, target, live, rest, TILE.kept - TILE.block_kept, TILE.block_kept)


def launch(plan: Plan, xs: Tensors, outs: Tensors, sources: Sources, rotation: Rotation, layout: str) -> None:
    """In place, `outs` is `xs`."""
    walk = indexing.Walk(xs[0], layout)
    blocks = config.choose(xs, layout, rotation, walk.heads_outside, inplace=outs is xs)
    _launch(plan, walk, blocks, xs, outs, sources, rotation)


def launch_members(
    plan: Plan,
    members: Members,
    xs: Sequence[Located],
    outs: Sequence[Located],
    sources: Sources,
    rotation: Rotation,
    layout: str,
) -> None:
    """From a packed tensor or to one. A member that does not rotate is copied."""
    walk = indexing.Walk((outs if xs[0].window is None else xs)[0].tensor, layout)
    blocks = tiling.between(tiling.choose(members, xs, layout, rotation, config.BY_TOKEN), xs, outs)
    _launch(plan, walk, blocks, [x.tensor for x in xs], [out.tensor for out in outs], sources, rotation)


def _launch(
    plan: Plan,
    walk: indexing.Walk,
    blocks: tiling.Blocks,
    xs: Tensors,
    outs: Tensors,
    sources: Sources,
    rotation: Rotation,
) -> None:
    plan.launch(
        rope_rotate,
        config.programs(blocks, walk.tokens, walk.inner_size),
        xs=walk.over(*xs),
        outs=walk.over(*outs),
        INPLACE=outs is xs,
        **angles.arguments(plan, walk, sources, rotation),
        **walk.counts,
        **blocks.arguments,
    )
