"""RMS normalisation of whole heads, in three parts: the pairs' first channels, their second, and the rest."""

import triton
import triton.language as tl

from torch_rope._device import indexing, intrinsics, rotate


@triton.jit
def load(heads: tl.tuple, live: tl.tensor, ADJACENT: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """In float32. Masked channels are zero, and so is a part that the tile lacks."""
    zero = tl.full([], 0, tl.float32)
    u, v, kept = zero, zero, zero
    if TILE.rotates:
        u, v = rotate.load_pairs(heads, live, TILE.start, ADJACENT, FORM, 0)
        u, v = u.to(tl.float32), v.to(tl.float32)
    if TILE.kept > 0:
        kept = indexing.load(heads, live, TILE.kept_start, TILE.kept, TILE.block_kept, 0).to(tl.float32)
    return u, v, kept


@triton.jit
def store(
    heads: tl.tuple, live: tl.tensor, parts: tl.tuple, ADJACENT: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> None:
    dtype: tl.constexpr = heads[0].dtype.element_ty
    if TILE.rotates:
        pairs = intrinsics.narrow(parts[0], dtype), intrinsics.narrow(parts[1], dtype)
        rotate.store_pairs(heads, live, TILE.start, pairs, ADJACENT, FORM)
    if TILE.kept > 0:
        indexing.store(heads, live, TILE.kept_start, TILE.kept, intrinsics.narrow(parts[2], dtype))


@triton.jit
def like_weight(first: tl.tensor, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """A contiguous vector with a weight's length, as the heads of one token; and which of those exist."""
    head = tl.arange(0, TILE.block_heads if FORM.across_heads else 1)[None, :, None]
    return (first + head * (2 * FORM.pairs + TILE.kept), 1), head < TILE.heads if FORM.across_heads else True


@triton.jit
def _mean(a: tl.tuple, b: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Of `a * b` over each head, or over each token."""
    WIDTH: tl.constexpr = (2 * FORM.pairs if TILE.rotates else 0) + TILE.kept
    total = tl.sum(a[0] * b[0] + a[1] * b[1], 2, keep_dims=True) if TILE.rotates else 0.0
    if TILE.kept > 0:
        total += tl.sum(intrinsics.term(a[2], b[2]), 2, keep_dims=True)
    if FORM.across_heads:
        total = tl.sum(total, 1, keep_dims=True)
    return total * (1.0 / (WIDTH * (max(TILE.heads, 1) if FORM.across_heads else 1)))


@triton.jit
def _times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@triton.jit
def _plus(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@triton.jit
def scaled(a: tl.tuple, by: tl.tensor) -> tl.tuple:
    return _times(a, (by, by, by))


@triton.jit
def _detached(row: tl.tensor) -> tl.tensor:
    """As in `angles.per_head`. Otherwise Triton computes everything twice, once in the layout of the weights."""
    if len(row.shape) > 0:
        row = tl.reshape(row, 1, row.shape[2])[:, None, :]
    return row


@triton.jit
def gain(
    weight: tl.tensor,
    ADJACENT: tl.constexpr,
    CENTRED: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    BY_EVERY_HEAD: tl.constexpr = False,
) -> tl.tuple:
    """`weight` may be None. Loaded `BY_EVERY_HEAD`, it skips shared memory, which would hold up later loads."""
    gain = 1.0, 1.0, 1.0
    if weight is not None:
        if BY_EVERY_HEAD:
            weight += tl.full([FORM.block_tokens, TILE.block_heads, 1], 0, tl.int32)
        heads, live = like_weight(weight, TILE, FORM)
        u, v, kept = load(heads, live, ADJACENT, TILE, FORM)
        if not (FORM.across_heads or BY_EVERY_HEAD):
            u, v, kept = _detached(u), _detached(v), _detached(kept)
        gain = _plus((u, v, kept), gain) if CENTRED else (u, v, kept)
    return gain


@triton.jit
def inverse_root(mean_square: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(mean_square + eps)


@triton.jit
def _inverse_root(x: tl.tuple, eps: tl.tensor, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    return inverse_root(_mean(x, x, TILE, FORM), eps)


@triton.jit
def forward(x: tl.tuple, gains: tl.tuple, eps: tl.tensor, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    return _times(scaled(x, _inverse_root(x, eps, TILE, FORM)), gains)


@triton.jit
def backward(
    grad: tl.tuple, x: tl.tuple, gains: tl.tuple, eps: tl.tensor, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """The gradient of `x`, and `x` normalised, whose product with `grad` is the gain's gradient."""
    scale = _inverse_root(x, eps, TILE, FORM)
    unit, gained = scaled(x, scale), _times(grad, gains)
    return scaled(_plus(gained, scaled(unit, -_mean(gained, unit, TILE, FORM))), scale), unit
