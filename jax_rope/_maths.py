"""Angles and the rotation of a pair. The Pallas kernel and the XLA backend both run this code."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shared_specs._rotation import INVALID_POSITION, POSITION_LIMIT, Rotation, wrap


class Positions(NamedTuple):
    """Positions as `[axes or 1, ...]`: the int32 whole part, and the remainder if they are floats."""

    whole: Any
    fraction: Any = None

    @property
    def axes(self) -> int:
        return int(self.whole.shape[0])

    @property
    def parts(self) -> list[Any]:
        return [part for part in self if part is not None]

    def map(self, function: Callable[..., Any]) -> "Positions":
        return Positions(*map(function, self.parts))


class Frequencies(NamedTuple):
    """One entry per pair. JAX has no 64-bit integers by default, so a turn's 64 bits come in two parts."""

    high: Any  # int32, in 2**-32 turns per position
    low: Any  # the rest, in the same unit and within +-0.5
    radians: Any  # per position, for the fractional part; None for integer positions
    axis: Any  # int32; None if there is one axis


def split_positions(positions: Any, xp: Any) -> Positions:
    """Splits positions of any dtype, with NumPy or `jax.numpy`. One out of range becomes `INVALID_POSITION`."""
    dtype = positions.dtype
    if np.can_cast(dtype, np.int32):
        return Positions(positions.astype(np.int32))
    valid = positions < dtype.type(POSITION_LIMIT)
    if dtype.kind != "u":
        valid &= positions > dtype.type(-POSITION_LIMIT)
    safe = xp.where(valid, positions, dtype.type(0))
    whole = safe.astype(np.int32)
    fraction = safe - whole.astype(dtype) if dtype.kind == "f" else None
    return Positions(xp.where(valid, whole, np.int32(INVALID_POSITION)), fraction)


def frequencies(rotation: Rotation, positions: Positions, dtype: Any) -> Frequencies:
    working = np.float64 if dtype == np.float64 else np.float32
    low = [wrap(word, 32) for word in rotation.turns]
    high = [wrap((word - rest) >> 32, 32) for word, rest in zip(rotation.turns, low, strict=True)]
    return Frequencies(
        np.array(high, np.int32),
        (np.array(low) / 2**32).astype(working),
        None if positions.fraction is None else np.array(rotation.frequencies, working),
        None if positions.axes == 1 else np.array(rotation.axes, np.int32),
    )


def cos_sin(by_axis: list[Positions], table: Frequencies, rotation: Rotation) -> tuple[jax.Array, jax.Array]:
    """Scaled cos and sin, from each axis's positions. All arrays broadcast against each other."""
    whole, fraction = by_axis[0]
    for axis, other in enumerate(by_axis[1:], start=1):
        whole = jnp.where(table.axis == axis, other.whole, whole)
        if fraction is not None:
            fraction = jnp.where(table.axis == axis, other.fraction, fraction)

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
    angle = jnp.where(whole == np.int32(INVALID_POSITION), dtype.type(np.nan), angle)
    return jnp.cos(angle) * dtype.type(rotation.amplitude), jnp.sin(angle) * dtype.type(rotation.sin_scale)


def rotate_pairs(u: jax.Array, v: jax.Array, cos: jax.Array, sin: jax.Array) -> tuple[jax.Array, jax.Array]:
    dtype = u.dtype
    u, v = u.astype(cos.dtype), v.astype(cos.dtype)
    return (u * cos - v * sin).astype(dtype), (v * cos + u * sin).astype(dtype)


def deinterleave(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    pairs = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
    return pairs[..., 0], pairs[..., 1]


def interleave(u: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.stack([u, v], axis=-1).reshape(*u.shape[:-1], 2 * u.shape[-1])
