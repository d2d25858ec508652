"""Angles and the rotation of a pair. The Pallas kernel and the XLA backend both run this code."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope._runtime.sources import Positions, Sources, split_positions
from shared_specs._rotation import INVALID_POSITION, Rotation, turns, wrap

# Values for the first and the second channel of each pair; one array if they share it.
Sides = Sequence[jax.Array]


class Frequencies(NamedTuple):
    """One entry per pair. JAX has no 64-bit integers by default, so a turn's 64 bits come in two parts.

    Tables need only `axis`.
    """

    high: Any  # int32, in 2**-32 turns per position
    low: Any  # the rest, in the same unit and within +-0.5
    radians: Any  # per position, for the fractional part; None for integer positions
    axis: Any  # int32; None if there is one axis


def _working(dtype: Any) -> Any:
    return np.float64 if dtype == np.float64 else np.float32


def _parts(words: Sequence[int], working: Any) -> tuple[Any, Any]:
    low = [wrap(word, 32) for word in words]
    high = [wrap((word - rest) >> 32, 32) for word, rest in zip(words, low, strict=True)]
    return np.array(high, np.int32), (np.array(low) / 2**32).astype(working)


def frequencies(rotation: Rotation, sources: Sources, dtype: Any) -> Frequencies:
    axis = None if sources.leaves[0].shape[0] == 1 else np.array(rotation.axes, np.int32)
    if sources.tables or sources.positions is None:
        return Frequencies(None, None, None, axis)
    radians = None if sources.positions.fraction is None else np.array(rotation.frequencies, _working(dtype))
    return Frequencies(*_parts(rotation.turns, _working(dtype)), radians, axis)


def factors(by_axis: Sequence[Any], table: Frequencies, rotation: Rotation, dtype: Any) -> tuple[Sides, Sides]:
    """Scaled cos and sin for x of `dtype`. All arrays broadcast against each other.

    `by_axis` holds for each axis its `Positions`, or the `Sides` of each of the caller's tables.
    """
    chosen, working = by_axis[0], _working(dtype)
    for axis, other in enumerate(by_axis[1:], start=1):
        chosen = jax.tree.map(lambda new, old, axis=axis: jnp.where(table.axis == axis, new, old), other, chosen)
    if rotation.tables == 2:
        cos, sin = ([side.astype(working) for side in sides] for sides in chosen)
    else:
        if rotation.tables:
            (high,), (low,) = _parts([turns(1.0)], working)
            table = Frequencies(high, low, working(1), None)
        sides = [split_positions(side, jnp) for side in chosen[0]] if rotation.tables else [chosen]
        angles = [_angle(side, table) for side in sides]
        cos, sin = [jnp.cos(angle) for angle in angles], [jnp.sin(angle) for angle in angles]
    sin = sin[::-1] if rotation.adjoint else sin
    return [side * working(rotation.amplitude) for side in cos], [side * working(rotation.sin_scale) for side in sin]


def _angle(positions: Positions, table: Frequencies) -> Any:
    """Within a turn of zero, and NaN where a position is out of range."""
    whole, fraction = positions
    dtype = table.low.dtype
    carry = whole.astype(dtype) * table.low
    whole_carry = carry.astype(jnp.int32)
    # The int32 product wraps by whole turns, which leaves an angle in [-pi, pi).
    phase = (whole * table.high + whole_carry).astype(dtype)
    if dtype == np.float64:
        phase += carry - whole_carry.astype(dtype)
    angle = phase * dtype.type(math.tau / 2**32)
    if fraction is not None:
        angle += fraction.astype(dtype) * table.radians
    return jnp.where(whole == np.int32(INVALID_POSITION), dtype.type(np.nan), angle)


def rotate_pairs(u: jax.Array, v: jax.Array, cos: Sides, sin: Sides) -> tuple[jax.Array, jax.Array]:
    dtype = u.dtype
    u, v = u.astype(cos[0].dtype), v.astype(cos[0].dtype)
    return (u * cos[0] - v * sin[0]).astype(dtype), (v * cos[-1] + u * sin[-1]).astype(dtype)


def deinterleave(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    pairs = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
    return pairs[..., 0], pairs[..., 1]


def interleave(u: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.stack([u, v], axis=-1).reshape(*u.shape[:-1], 2 * u.shape[-1])


def bfloat16_parts(x: jax.Array, both: bool = True) -> list[jax.Array]:
    """Tensor cores multiply bfloat16, so a wider number goes in as two parts, which together hold 16 bits of it."""
    if x.dtype == jnp.bfloat16 or not both:
        return [x.astype(jnp.bfloat16)]
    # Cut by a mask, because XLA may drop a cast that is followed by its inverse.
    bits = jax.lax.bitcast_convert_type(wide := x.astype(jnp.float32), jnp.int32)
    high = jax.lax.bitcast_convert_type((bits + 0x8000) & -0x10000, jnp.float32)
    return [high.astype(jnp.bfloat16), (wide - high).astype(jnp.bfloat16)]
