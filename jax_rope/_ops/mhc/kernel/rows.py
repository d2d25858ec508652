"""Blocks of tokens, for arrays that have no heads."""

import math

import jax
import jax.numpy as jnp

from jax_rope._device import tiling
from jax_rope._device.intrinsics import Tile, tile_type

RUN = 32  # Widths are padded to a multiple of this.


def tile(tokens: int, channels: int, per_vector: int, lanes: int, interpret: bool, side: int = 1) -> Tile:
    return tile_type(interpret)(tiling.Tiling((0, 0), (True, False), (tokens, side)), channels, per_vector, lanes, 0)


def flat(x: jax.Array, rank: int, least: int) -> jax.Array:
    """With one dimension of at `least` so many tokens, before its last `rank` dimensions."""
    x = x.reshape(-1, *x.shape[x.ndim - rank :])
    return jnp.pad(x, [(0, max(least - len(x), 0))] + [(0, 0)] * rank)


def in_runs(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % RUN)])


def restored(x: jax.Array, shape: tuple[int, ...], rank: int) -> jax.Array:
    """Undoes `flat` and `in_runs`."""
    return x[(slice(math.prod(shape[:-rank])), *map(slice, shape[-rank:]))].reshape(shape)
