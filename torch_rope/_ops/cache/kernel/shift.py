"""The shift of what a cache holds. One launch reads all the rows first, as a slot may repeat or be another's source."""

from typing import Any

import triton
import triton.language as tl

from shared_specs._ops.cache import Pool
from shared_specs._rotation import Rotation
from torch_rope._device import angles, indexing, intrinsics, paging, rotate, tiling
from torch_rope._device.angles import Angles
from torch_rope._device.indexing import Strided
from torch_rope._device.paging import Slots
from torch_rope._ops.cache import config
from torch_rope._runtime.launch import Plan


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_cache_gather(
    cache: Strided,
    source: Slots,
    rows: Strided,
    tokens: tl.int64,
    inner_size: tl.int64,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Copies each token's row out of the cache, so many `CHANNELS` at once. One past its end is NaN."""
    TILE: tl.constexpr = BLOCKS.tiles[0]
    run, block = indexing.run_and_block(BLOCKS.count)
    at = indexing.locate(run * BLOCKS.tokens, tokens, inner_size, BLOCKS.tokens)
    place, is_past = paging.locate(source, at)
    head, live = indexing.block_heads(block, at, TILE)
    target = indexing.heads(rows, at, head)
    indexing.copy(indexing.heads(cache, place, head), target, live & place.live[:, None, None], 0, WIDTH, CHANNELS)
    nan = intrinsics.narrow(tl.full([1, 1, CHANNELS], float("nan"), tl.float32), rows.data.dtype.element_ty)
    for first in range(0, WIDTH, CHANNELS):
        indexing.store(target, live & is_past[:, None, None], first, WIDTH - first, nan)


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_cache_shift(
    rows: Strided,
    source: Slots,
    cache: Strided,
    slots: Slots,
    by: Angles,
    tokens: tl.int64,
    inner_size: tl.int64,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    """Turns the keys in the gathered `rows`, and stores those in `slots`."""
    TILE: tl.constexpr = BLOCKS.tiles[0]
    DTYPE: tl.constexpr = cache.data.dtype.element_ty
    END: tl.constexpr = TILE.start + 2 * TURN.pairs
    run, block = indexing.run_and_block(BLOCKS.count)
    at = indexing.locate(run * BLOCKS.tokens, tokens, inner_size, BLOCKS.tokens)
    place, _ = paging.locate(slots, at)
    origin, is_past = paging.locate(source, at)
    head, live = indexing.block_heads(block, place, TILE)
    live &= (origin.live | is_past)[:, None, None]
    read, written = indexing.heads(rows, at, head), indexing.heads(cache, place, head)
    u, v = rotate.load_pairs(read, live, TILE.start, TURN.reads_adjacent, TURN)
    u, v = rotate.rotate_pairs(intrinsics.widen(u), intrinsics.widen(v), angles.per_head(by, at, TURN))
    pairs = intrinsics.narrow(u, DTYPE), intrinsics.narrow(v, DTYPE)
    rotate.store_pairs(written, live, TILE.start, pairs, TURN.writes_adjacent, False, TURN)
    indexing.copy(read, written, live, 0, TILE.start, CHANNELS)
    indexing.copy(read, written, live, END, WIDTH - END, CHANNELS)


def launch(plan: Plan, given: Any, rotation: Rotation, layout: str, cache_layout: str, width: int) -> None:
    cache, source = given.k_cache, given.source
    if source is None:  # Only the channels that rotate change.
        source = given.slots
        cache = cache.narrow(-1, rotation.start(width), 2 * rotation.pairs)
        width = cache.shape[-1]
    pool = Pool.of(cache.shape, cache_layout)
    rows = plan.scratch(*source.shape, pool.heads, pool.width, dtype=cache.dtype)
    walk = indexing.Walk(rows, layout)
    keys = [tiling.Located(rows[..., :width])]
    blocks = tiling.choose((tiling.ROTATED,), keys, layout, rotation, config.SHIFT, inplace=True)
    programs = blocks.runs(walk.tokens) * blocks.count
    common = {
        "rows": walk.over(rows)[0],
        "cache": paging.strided(cache, cache_layout),
        "source": paging.slots_of(walk, source, pool),
        "WIDTH": pool.width,
        "CHANNELS": triton.next_power_of_2(2 * rotation.pairs),
        **walk.counts,
        **blocks.arguments,
    }
    plan.launch(rope_cache_gather, programs, **common)
    common |= angles.arguments(plan, walk, given.sources, rotation)
    plan.launch(rope_cache_shift, programs, slots=paging.slots_of(walk, given.slots, pool), **common)
