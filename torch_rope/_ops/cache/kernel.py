"""The norm, the rotation and the write to a cache in one launch, and the shift of what a cache holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from shared_specs._ops import cache as cache_rules
from shared_specs._ops.cache import LATENT, Pool
from shared_specs._qk_norm import Options
from shared_specs._rotation import Rotation
from torch_rope._device import angles, indexing, intrinsics, paging, rms_norm, rotate, tiling
from torch_rope._ops.cache import config
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Tensors


@dataclass(frozen=True)
class _Steps:
    normalises: tuple[bool, ...]  # q, k and v
    centred: bool
    firsts: tuple[int, int]  # the channels of their rows at which k and v begin
    inplace: bool


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_cache_write(
    xs: tl.tuple,
    weights: tl.tuple,
    outs: tl.tuple,
    caches: tl.tuple,
    scales: tl.tuple,
    slots: tl.tuple,
    by: tl.tuple,
    tokens: tl.int64,
    inner_size: tl.tensor,
    eps: tl.float32,
    STEPS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """`xs` and `weights` are of q, k and v, `outs` of q and perhaps k, and `caches` and `scales` of k and v."""
    run, block = (tl.program_id(0) // FORM.blocks).to(tl.int64), tl.program_id(0) % FORM.blocks
    for member in tl.static_range(3):
        if block >= FORM.tiles[member].first_block and block < FORM.tiles[member].end_block:
            at = indexing.locate(run * FORM.block_tokens, tokens, inner_size, FORM.block_tokens)
            _write_block(
                xs[member], weights[member], outs, caches, scales, slots, by, block, at, eps, member, STEPS, FORM
            )


@triton.jit
def _write_block(
    source: tl.tuple,
    weight: tl.tensor,
    outs: tl.tuple,
    caches: tl.tuple,
    scales: tl.tuple,
    slots: tl.tuple,
    by: tl.tuple,
    block: tl.tensor,
    at: tl.tuple,
    eps: tl.tensor,
    MEMBER: tl.constexpr,
    STEPS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    TILE: tl.constexpr = FORM.tiles[MEMBER]
    head, live = indexing.block_heads(block, at, TILE)
    # Every load comes before the first sum or store, so that their latencies overlap.
    x = rms_norm.load(indexing.heads(source, at, head), live, FORM.reads_adjacent, TILE, FORM)
    place, is_past = paging.locate(slots, at)
    if MEMBER > 0:
        divisor = paging.divisor(scales[MEMBER - 1], head, TILE.heads)
    if STEPS.normalises[MEMBER]:
        gains = rms_norm.gain(weight, FORM.reads_adjacent, STEPS.centred, TILE, FORM, BY_EVERY_HEAD=True)
    if TILE.rotates:
        factors = angles.per_head(by, at, FORM)
    if STEPS.normalises[MEMBER]:
        x = rms_norm.forward(x, gains, eps, TILE, FORM)
    if TILE.rotates:
        u, v = rotate.rotate_pairs(x[0], x[1], factors)
        x = u, v, x[2]
    if MEMBER == 0:
        x = rms_norm.scaled(x, tl.where(is_past, float("nan"), 1.0)[:, None, None])
    if len(outs) > MEMBER:
        if STEPS.inplace:
            tl.debug_barrier()  # A channel may be written by another thread than the one that reads it.
        rms_norm.store(indexing.heads(outs[MEMBER], at, head), live, x, FORM.writes_adjacent, TILE, FORM)
    if MEMBER > 0:
        first, step = indexing.heads(caches[MEMBER - 1], place, head)
        if first.dtype.element_ty.is_fp8():
            x = paging.scaled(x, divisor)
        rows = first + tl.full([], STEPS.firsts[MEMBER - 1], tl.int64) * step, step
        rms_norm.store(rows, live & place[2][:, None, None], x, FORM.writes_adjacent, TILE, FORM)


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_cache_gather(
    cache: tl.tuple,
    source: tl.tuple,
    rows: tl.tuple,
    tokens: tl.int64,
    inner_size: tl.int64,
    WIDTH: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Copies each token's row out of the cache. One past its end is NaN."""
    TILE: tl.constexpr = FORM.tiles[0]
    CHANNELS: tl.constexpr = 2 * FORM.block_pairs
    run, block = (tl.program_id(0) // FORM.blocks).to(tl.int64), tl.program_id(0) % FORM.blocks
    at = indexing.locate(run * FORM.block_tokens, tokens, inner_size, FORM.block_tokens)
    place, is_past = paging.locate(source, at)
    head, live = indexing.block_heads(block, at, TILE)
    target = indexing.heads(rows, at, head)
    indexing.copy(indexing.heads(cache, place, head), target, live & place[2][:, None, None], (0, 0), WIDTH, CHANNELS)
    nan = intrinsics.narrow(tl.full([1, 1, CHANNELS], float("nan"), tl.float32), rows.data.dtype.element_ty)
    for first in range(0, WIDTH, CHANNELS):
        indexing.store(target, live & is_past[:, None, None], first, WIDTH - first, nan)


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_cache_shift(
    rows: tl.tuple,
    source: tl.tuple,
    cache: tl.tuple,
    slots: tl.tuple,
    by: tl.tuple,
    tokens: tl.int64,
    inner_size: tl.int64,
    WIDTH: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Turns the keys in the gathered `rows`, and stores those in `slots`."""
    TILE: tl.constexpr = FORM.tiles[0]
    DTYPE: tl.constexpr = cache.data.dtype.element_ty
    END: tl.constexpr = TILE.start + 2 * FORM.pairs
    run, block = (tl.program_id(0) // FORM.blocks).to(tl.int64), tl.program_id(0) % FORM.blocks
    at = indexing.locate(run * FORM.block_tokens, tokens, inner_size, FORM.block_tokens)
    place, _ = paging.locate(slots, at)
    origin, is_past = paging.locate(source, at)
    head, live = indexing.block_heads(block, place, TILE)
    live &= (origin[2] | is_past)[:, None, None]
    read, written = indexing.heads(rows, at, head), indexing.heads(cache, place, head)
    u, v = rotate.load_pairs(read, live, TILE.start, FORM.reads_adjacent, FORM)
    u, v = rotate.rotate_pairs(intrinsics.widen(u), intrinsics.widen(v), angles.per_head(by, at, FORM))
    pairs = intrinsics.narrow(u, DTYPE), intrinsics.narrow(v, DTYPE)
    rotate.store_pairs(written, live, TILE.start, pairs, FORM.writes_adjacent, FORM)
    indexing.copy(read, written, live, (0, 0), TILE.start, 2 * FORM.block_pairs)
    indexing.copy(read, written, live, (END, END), WIDTH - END, 2 * FORM.block_pairs)


def write(
    plan: Plan,
    given: Any,
    outs: Tensors,
    rotation: Rotation,
    layout: str,
    cache_layout: str,
    norm: Options | None,
    numbers: Sequence[float],
    padding_slot: int,
) -> None:
    xs, walk, is_latent = (given.q, given.k, given.v), indexing.Walk(given.q, layout), cache_layout == LATENT
    caches = given.k_cache, given.k_cache if given.v_cache is None else given.v_cache
    eps, centred, across_heads = norm or (0.0, False, False)
    form = config.for_write(xs, layout, given.sources, rotation, across_heads)
    normalises = [norm is not None and is_value == is_latent for is_value in (False, False, True)]
    firsts = cache_rules.first_channels(given.k.shape[-1], given.v.shape[-1], cache_layout, given.v_cache is None)
    weights = given.q_weight, given.k_weight, given.v_weight
    plan.launch(
        rope_cache_write,
        form.runs(walk.tokens) * form.blocks,
        xs=walk.over(*xs),
        weights=tuple(None if weight is None else plan.contiguous(weight) for weight in weights),
        outs=walk.over(*outs),
        caches=tuple(paging.strided(cache, cache_layout) for cache in caches),
        scales=tuple(map(paging.scale_of, (given.k_scale, given.v_scale), numbers)),
        slots=paging.slots_of(walk, given.slots, Pool.of(given.k_cache.shape, cache_layout), padding_slot),
        by=angles.of(plan, walk, given.sources, rotation),
        tokens=walk.tokens,
        inner_size=None if walk.outer is None else walk.inner_size,
        eps=eps,
        STEPS=_Steps(tuple(normalises), centred, firsts, outs[0] is given.q),
        FORM=form,
        num_warps=form.warps,
    )


def shift(plan: Plan, given: Any, rotation: Rotation, layout: str, cache_layout: str, width: int) -> None:
    """A launch of its own reads all the rows first, since a slot may repeat or be another's source."""
    cache, source = given.k_cache, given.source
    if source is None:  # Only the channels that rotate change.
        source, cache, width = (
            given.slots,
            cache.narrow(-1, rotation.start(width), 2 * rotation.pairs),
            2 * rotation.pairs,
        )
    pool = Pool.of(cache.shape, cache_layout)
    rows = plan.scratch(*source.shape, pool.heads, pool.width, dtype=cache.dtype)
    walk = indexing.Walk(rows, layout)
    form = tiling.choose_form([rows[..., :width]], layout, given.sources, rotation, config.SHIFT, True)
    programs = form.runs(walk.tokens) * form.blocks
    common = {
        "rows": walk.over(rows)[0],
        "cache": paging.strided(cache, cache_layout),
        "source": paging.slots_of(walk, source, pool),
        "WIDTH": pool.width,
        "FORM": form,
        "num_warps": form.warps,
        **walk.counts,
    }
    plan.launch(rope_cache_gather, programs, **common)
    by = angles.of(plan, walk, given.sources, rotation)
    plan.launch(rope_cache_shift, programs, slots=paging.slots_of(walk, given.slots, pool), by=by, **common)
