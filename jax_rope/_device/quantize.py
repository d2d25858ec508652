"""MXFP8's arithmetic, on float32. The Pallas kernel and the XLA backend both run this code."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shared_specs._ops import blocked_scales
from shared_specs._ops import mxfp8 as mxfp8_rules

CODE = jnp.float8_e4m3fn


def _power_of_two(biased: Any) -> jax.Array:
    return lax.bitcast_convert_type(biased << 23, jnp.float32)


def magnitude(x: jax.Array) -> jax.Array:
    """As bits, which keep their order, with NaN on top."""
    return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF


def scale(largest: jax.Array) -> jax.Array:
    """int32, from a block's largest `magnitude`."""
    finite = jnp.where(
        largest <= mxfp8_rules.LAST_AT_ZERO, 0, ((largest + mxfp8_rules.CARRY) >> 23) - mxfp8_rules.SHIFT
    )
    special = jnp.where(
        largest == mxfp8_rules.INFINITY, jnp.int32(mxfp8_rules.INFINITE_SCALE), jnp.int32(mxfp8_rules.NAN_SCALE)
    )
    return jnp.where(largest < mxfp8_rules.INFINITY, finite, special)


def codes(x: jax.Array, scales: jax.Array, spread: Callable[[jax.Array], jax.Array], flushes: bool) -> jax.Array:
    """`spread` repeats a value over its block. XLA `flushes` subnormal numbers on a CPU or TPU."""
    least = jnp.float32(2.0**-126 if flushes else 2.0**-127)
    inverse = jnp.where(scales == mxfp8_rules.INFINITE_SCALE, least, _power_of_two(254 - scales))
    scaled = x * spread(jnp.where(scales == mxfp8_rules.NAN_SCALE, jnp.float32(jnp.nan), inverse))
    if flushes:
        bits = magnitude(x)
        tiny = bits.astype(jnp.float32) * spread(_power_of_two(jnp.maximum(105 - scales, 0)))  # 2**(127 - scale - 149)
        scaled = jnp.where((bits < 1 << 23) & (scaled == scaled), jnp.copysign(tiny, x), scaled)
        scaled = jnp.where(spread(scales == mxfp8_rules.INFINITE_SCALE), scaled * 0.5, scaled)
        # Mosaic's cast does the next two lines by itself.
        scaled = jnp.clip(scaled, -mxfp8_rules.LARGEST_CODE, mxfp8_rules.LARGEST_CODE)
        return jnp.where(scaled == scaled, scaled.astype(CODE).view(jnp.uint8), mxfp8_rules.NAN_CODE).view(CODE)
    return scaled.astype(CODE)


def blocks(tile: Any, x: jax.Array, dim: int, flushes: bool) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales of a kernel's tile, which has one block along `dim`."""
    x = x.astype(jnp.float32)
    scales = scale(magnitude(x).max(dim))
    spread = functools.partial(tile.repeat, dims=[each for each in range(3) if each != dim])
    return codes(x, scales, spread, flushes), scales.astype(jnp.uint8)


def zero_padding(scales: jax.Array, rows: int, columns: int) -> jax.Array:
    """Blocked `scales` with zeros past `rows` and `columns`, whatever a kernel left there. Whole tiles cost nothing."""
    all_rows, all_columns = (jnp.arange(size) for size in blocked_scales.padded(rows, columns))
    for row, column in ((all_rows[rows:], all_columns), (all_rows, all_columns[columns:])):
        scales = scales.at[blocked_scales.offset(row[:, None], column[None], columns)].set(0, unique_indices=True)
    return scales


def dequantize(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """In two steps, since the least scale is subnormal."""
    scales = scales.astype(jnp.int32)
    half = scales >> 1
    return codes.astype(jnp.float32) * _power_of_two(half + 64) * _power_of_two(scales - half + 63)
