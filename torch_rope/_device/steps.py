"""The arithmetic of a head's steps, and of their gradient. The caller makes every index, load and store.

A head is a list of parts in float32, with the channels last. Those are the first and the second channel of its pairs,
if it rotates, and then any others.
"""

import triton
import triton.language as tl

from torch_rope._device import intrinsics, rotate


@triton.jit
def forward(x: tl.tuple, weight: tl.tuple, cos_sin: tl.tuple, factor: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """`weight` has the parts of `x`, or none. What only a missing step would need may be anything."""
    if TILE.member.norm is not None:
        x = _gained(_scaled(x, _inverse_root(x, TILE)), weight, TILE)
    if TILE.member.rotates:
        x = _rotated(x, cos_sin)
    return _by_factors(x, factor, TILE)


@triton.jit
def backward(
    grad: tl.tuple, x: tl.tuple, weight: tl.tuple, cos_sin: tl.tuple, factor: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The gradient of `x`, and the terms whose sum is that of `weight`. The rotation is the transposed one."""
    terms: tl.tuple = []
    grad = _by_factors(grad, factor, TILE)
    if TILE.member.rotates:
        grad = _rotated(grad, cos_sin)
    if TILE.member.norm is not None:
        scale = _inverse_root(x, TILE)
        unit = _scaled(x, scale)
        gained = _gained(grad, weight, TILE)
        terms = _times(grad, unit)
        grad = _scaled(plus(gained, _scaled(unit, -_mean(gained, unit, TILE))), scale)
    return grad, terms


@triton.jit
def _by_factors(x: tl.tuple, factor: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    if TILE.member.has_factor:
        x = _scaled(x, factor)
    if TILE.member.scale != 1:
        x = _scaled(x, TILE.member.scale)
    return x


@triton.jit
def _rotated(x: tl.tuple, cos_sin: tl.tuple) -> tl.tuple:
    u, v = rotate.rotate_pairs(x[0], x[1], cos_sin)
    return [u, v] + x[2:]  # noqa: RUF005  Triton cannot unpack into a list.


@triton.jit
def _gained(x: tl.tuple, weight: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    if len(weight) > 0:
        x = _times(x, [part + 1 for part in weight] if TILE.member.norm.zero_centered else weight)
    return x


@triton.jit
def _inverse_root(x: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(_mean(x, x, TILE) + TILE.member.norm.eps)


@triton.jit
def _mean(a: tl.tuple, b: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    """Of `a * b` over each head, or over each token."""
    CHANNELS: tl.constexpr = len(a[0].shape) - 1
    if TILE.kept_parts > 1:
        terms = a[0] * b[0]
        for at in tl.static_range(1, len(a)):
            terms += a[at] * b[at]
        total = tl.sum(terms, CHANNELS, keep_dims=True)
    else:
        total = tl.sum(a[0] * b[0] + a[1] * b[1], CHANNELS, keep_dims=True) if TILE.member.rotates else 0.0
        if TILE.kept > 0:
            total += tl.sum(intrinsics.term(a[len(a) - 1], b[len(b) - 1]), CHANNELS, keep_dims=True)
    if TILE.member.across_heads:
        total = tl.sum(total, CHANNELS - 1, keep_dims=True)
    return total * (1.0 / (TILE.width * (max(TILE.heads, 1) if TILE.member.across_heads else 1)))


@triton.jit
def _scaled(x: tl.tuple, by: tl.tensor) -> tl.tuple:
    return [part * by for part in x]


@triton.jit
def _times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    products: tl.tuple = []
    for at in tl.static_range(len(a)):
        products += [a[at] * b[at]]
    return products


@triton.jit
def plus(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    sums: tl.tuple = []
    for at in tl.static_range(len(a)):
        sums += [a[at] + b[at]]
    return sums
