"""The rotation of a pair, and where a head's pairs lie."""

import triton
import triton.language as tl

from torch_rope._device import indexing, intrinsics
from torch_rope._device.indexing import Heads


@triton.jit
def rotate_pairs(u: tl.tensor, v: tl.tensor, cos_sin: tl.tuple) -> tl.tuple:
    cos_u, sin_u, cos_v, sin_v = cos_sin
    dtype: tl.constexpr = u.dtype
    u, v = u.to(tl.float32), v.to(tl.float32)
    return intrinsics.narrow(u * cos_u - v * sin_u, dtype), intrinsics.narrow(v * cos_v + u * sin_v, dtype)


@triton.jit
def load_pairs(
    heads: Heads, live: tl.tensor, first: tl.tensor, ADJACENT: tl.constexpr, TURN: tl.constexpr, other: tl.tensor = None
) -> tl.tuple:
    if ADJACENT:
        both = indexing.load(heads, live, first, 2 * TURN.pairs, 2 * TURN.block_pairs, other)
        u, v = tl.split(tl.reshape(both, both.shape[0], both.shape[1], TURN.block_pairs, 2))
    else:
        u = indexing.load(heads, live, first, TURN.pairs, TURN.block_pairs, other)
        v = indexing.load(heads, live, first + TURN.pairs, TURN.pairs, TURN.block_pairs, other)
    return u, v


@triton.jit
def store_pairs(
    heads: Heads,
    live: tl.tensor,
    first: tl.tensor,
    pairs: tl.tuple,
    ADJACENT: tl.constexpr,
    MERGES_HALVES: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    u, v = pairs
    if ADJACENT:
        indexing.store(heads, live, first, 2 * TURN.pairs, tl.interleave(u, v))
    elif MERGES_HALVES:
        both = tl.reshape(tl.permute(tl.join(u, v), 0, 1, 3, 2), u.shape[0], u.shape[1], 2 * TURN.block_pairs)
        index = tl.arange(0, 2 * TURN.block_pairs)[None, None, :]
        half, pair = index // TURN.block_pairs, index % TURN.block_pairs
        channel = first + half * TURN.pairs + pair
        tl.store(heads.first + channel.to(tl.int64) * heads.step, both, live & (pair < TURN.pairs))
    else:
        indexing.store(heads, live, first, TURN.pairs, u)
        indexing.store(heads, live, first + TURN.pairs, TURN.pairs, v)
