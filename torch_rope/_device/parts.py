"""Loading and storing a block's heads, and their weight, as the parts that `steps` takes."""

import triton
import triton.language as tl

from torch_rope._device import indexing, intrinsics, rotate
from torch_rope._device.indexing import Heads


@triton.jit
def load(heads: Heads, live: tl.tensor, ADJACENT: tl.constexpr, TILE: tl.constexpr, TURN: tl.constexpr) -> tl.tuple:
    """Masked channels are zero."""
    parts: tl.tuple = []
    if TILE.member.rotates:
        u, v = rotate.load_pairs(heads, live, TILE.start, ADJACENT, TURN, 0.0)
        parts += [intrinsics.widen(u), intrinsics.widen(v)]
    KEPT_PARTS: tl.constexpr = TILE.kept_parts
    if TILE.kept > 0:
        for at in tl.static_range(KEPT_PARTS):
            first, count = TILE.kept_start + at * TILE.block_kept, TILE.kept - at * TILE.block_kept
            parts += [intrinsics.widen(indexing.load(heads, live, first, count, TILE.block_kept, 0.0))]
    return parts


@triton.jit
def store(
    heads: Heads, live: tl.tensor, parts: tl.tuple, ADJACENT: tl.constexpr, TILE: tl.constexpr, TURN: tl.constexpr
) -> None:
    DTYPE: tl.constexpr = heads.first.dtype.element_ty
    if TILE.member.rotates:
        pairs = intrinsics.narrow(parts[0], DTYPE), intrinsics.narrow(parts[1], DTYPE)
        rotate.store_pairs(heads, live, TILE.start, pairs, ADJACENT, TILE.merges_halves, TURN)
    KEPT_PARTS: tl.constexpr = TILE.kept_parts
    if TILE.kept > 0:
        for at in tl.static_range(KEPT_PARTS):
            first, count = TILE.kept_start + at * TILE.block_kept, TILE.kept - at * TILE.block_kept
            indexing.store(heads, live, first, count, intrinsics.narrow(parts[len(parts) - KEPT_PARTS + at], DTYPE))


@triton.jit
def zeros(TOKENS: tl.constexpr, TILE: tl.constexpr, TURN: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = []
    if TILE.member.rotates:
        pairs = tl.full([TOKENS, TILE.block_heads, TURN.block_pairs], 0, tl.float32)
        parts += [pairs, pairs]
    KEPT_PARTS: tl.constexpr = TILE.kept_parts
    if TILE.kept > 0:
        for _ in tl.static_range(KEPT_PARTS):
            parts += [tl.full([TOKENS, TILE.block_heads, TILE.block_kept], 0, tl.float32)]
    return parts


@triton.jit
def like_weight(first: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A contiguous vector with a weight's length, as the heads of one token; and which of those exist."""
    head = tl.arange(0, TILE.block_heads if TILE.member.across_heads else 1)[None, :, None]
    return Heads(first + head * TILE.width, 1), head < TILE.heads if TILE.member.across_heads else True


@triton.jit
def load_weight(
    weight: tl.tensor, ADJACENT: tl.constexpr, TILE: tl.constexpr, TURN: tl.constexpr, TOKENS: tl.constexpr = 0
) -> tl.tuple:
    """`weight` may be None.

    Loaded for every head of so many `TOKENS`, it skips shared memory, which would hold up the loads after it.
    """
    parts: tl.tuple = []
    if weight is not None:
        if TOKENS > 0:
            weight += tl.full([TOKENS, TILE.block_heads, 1], 0, tl.int32)
        heads, live = like_weight(weight, TILE)
        parts = load(heads, live, ADJACENT, TILE, TURN)
        if TOKENS == 0 and not TILE.member.across_heads:
            # As in `angles.per_head`. Otherwise Triton computes everything twice, once in the layout of the weight.
            parts = [tl.reshape(part, 1, part.shape[2])[:, None, :] for part in parts]
    return parts
