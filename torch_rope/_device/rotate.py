"""The rotation of a pair, and where a head's pairs lie."""

import triton
import triton.language as tl

from torch_rope._device import indexing, intrinsics


@triton.jit
def rotate_pairs(u: tl.tensor, v: tl.tensor, factors: tl.tuple) -> tl.tuple:
    cos_u, sin_u, cos_v, sin_v = factors
    dtype: tl.constexpr = u.dtype
    u, v = u.to(tl.float32), v.to(tl.float32)
    return intrinsics.narrow(u * cos_u - v * sin_u, dtype), intrinsics.narrow(v * cos_v + u * sin_v, dtype)


@triton.jit
def load_pairs(
    heads: tl.tuple,
    live: tl.tensor,
    first: tl.tensor,
    ADJACENT: tl.constexpr,
    FORM: tl.constexpr,
    other: tl.tensor = None,
) -> tl.tuple:
    if ADJACENT:
        both = indexing.load(heads, live, first, 2 * FORM.pairs, 2 * FORM.block_pairs, other)
        u, v = tl.split(tl.reshape(both, both.shape[0], both.shape[1], FORM.block_pairs, 2))
    else:
        u = indexing.load(heads, live, first, FORM.pairs, FORM.block_pairs, other)
        v = indexing.load(heads, live, first + FORM.pairs, FORM.pairs, FORM.block_pairs, other)
    return u, v


@triton.jit
def store_pairs(
    heads: tl.tuple, live: tl.tensor, first: tl.tensor, pairs: tl.tuple, ADJACENT: tl.constexpr, FORM: tl.constexpr
) -> None:
    u, v = pairs
    if ADJACENT:
        indexing.store(heads, live, first, 2 * FORM.pairs, tl.interleave(u, v))
    elif FORM.joined:
        both = tl.reshape(tl.permute(tl.join(u, v), 0, 1, 3, 2), u.shape[0], u.shape[1], 2 * FORM.block_pairs)
        index = tl.arange(0, 2 * FORM.block_pairs)[None, None, :]
        half, pair = index // FORM.block_pairs, index % FORM.block_pairs
        channel = first + half * FORM.pairs + pair
        tl.store(heads[0] + channel.to(tl.int64) * heads[1], both, live & (pair < FORM.pairs))
    else:
        indexing.store(heads, live, first, FORM.pairs, u)
        indexing.store(heads, live, first + FORM.pairs, FORM.pairs, v)
