"""Each member's steps and its write to a cache, in one launch."""

from typing import Any

import triton
import triton.language as tl

from shared_specs._ops.cache import Pool
from shared_specs._rotation import decode
from torch_rope._device import angles, indexing, intrinsics, paging, parts, steps, tiling
from torch_rope._device.angles import Angles
from torch_rope._device.indexing import Heads, Strided, Tokens
from torch_rope._device.paging import Scale, Slots
from torch_rope._ops.cache import config
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Tensors, flatten, mapped


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_cache_write(
    xs: tl.tuple,
    weights: tl.tuple,
    outs: tl.tuple,
    scales: tl.tuple,
    caches: tl.tuple,
    slots: Slots,
    by: Angles,
    tokens: tl.int64,
    inner_size: tl.tensor,
    INPLACE: tl.constexpr,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    """The first four have an entry for each member."""
    run, block = indexing.run_and_block(BLOCKS.count)
    for member in tl.static_range(len(BLOCKS.tiles)):
        if indexing.is_of(block, member, BLOCKS):
            at = indexing.locate(run * BLOCKS.tokens, tokens, inner_size, BLOCKS.tokens)
            source, weight, target, scale = xs[member], weights[member], outs[member], scales[member]
            _write_block(source, weight, target, scale, caches, slots, by, block, at, member, INPLACE, BLOCKS, TURN)


@triton.jit
def _write_block(
    source: Strided,
    weight: tl.tensor,
    target: Strided,
    scale: Scale,
    caches: tl.tuple,
    slots: Slots,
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
    # Every load comes before the first sum or store, so that their latencies overlap.
    x = parts.load(indexing.heads(source, at, head), live, TURN.reads_adjacent, TILE, TURN)
    place, is_past = paging.locate(slots, at)
    divisor = paging.divisor(scale, head, TILE.heads)
    gain = parts.load_weight(weight, TURN.reads_adjacent, TILE, TURN, BLOCKS.tokens)
    cos_sin = angles.per_head(by, at, TURN)
    factor = tl.where(is_past, float("nan"), angles.factor(by, at, TILE))[:, None, None]
    x = steps.forward(x, gain, cos_sin, factor, TILE)
    if TILE.member.is_returned:
        if INPLACE:
            tl.debug_barrier()  # A channel may be written by another thread than the one that reads it.
        parts.store(indexing.heads(target, at, head), live, x, TURN.writes_adjacent, TILE, TURN)
    if TILE.member.row is not None:
        rows = indexing.heads(caches[TILE.member.row.cache], place, head)
        if rows.first.dtype.element_ty.is_fp8():
            x = [intrinsics.divide(part, divisor) for part in x]
        rows = Heads(rows.first + tl.full([], TILE.member.row.first_channel, tl.int64) * rows.step, rows.step)
        parts.store(rows, live & place.live[:, None, None], x, TURN.writes_adjacent, TILE, TURN)


def launch(plan: Plan, op: Any, given: Any, outs: Tensors) -> None:
    """`op` is a `Write`. `outs` are those of the members that are returned, and in place their sources."""
    rotation = decode(op.key)
    walk = indexing.Walk(given.q, op.layout)
    tuning = config.for_write(op.members, given.x, rotation)
    blocks = tiling.choose(op.members, [*map(tiling.Located, given.x)], op.layout, rotation, tuning)
    returned = iter(walk.over(*outs))
    plan.launch(
        rope_cache_write,
        blocks.runs(walk.tokens) * blocks.count,
        xs=walk.over(*given.x),
        weights=mapped(plan.contiguous, given.weight),
        outs=tuple(next(returned) if member.is_returned else () for member in op.members),
        scales=tuple(map(paging.scale_of, given.scale, op.scales)),
        caches=tuple(paging.strided(cache, op.cache_layout) for cache in flatten([given.k_cache, given.v_cache])),
        slots=paging.slots_of(walk, given.slots, Pool.of(given.k_cache.shape, op.cache_layout), op.padding_slot),
        tokens=walk.tokens,
        inner_size=None if walk.outer is None else walk.inner_size,
        INPLACE=op.inplace,
        **angles.arguments(plan, walk, given.sources, rotation),
        **blocks.arguments,
    )
