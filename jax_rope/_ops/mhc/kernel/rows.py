"""Blocks of tokens, for arrays that have no heads."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device import tiling
from jax_rope._device.intrinsics import Tile, tile_type

RUN = 32  # Widths are padded to a multiple of this.


def tile(tokens: int, channels: int, per_vector: int, lanes: int, interpret: bool, side: int = 1) -> Tile:
    return tile_type(interpret)(tiling.Tiling((0, 0), (True, False), (tokens, side)), channels, per_vector, lanes, 0)


def flat(x: Any, rank: int, least: int) -> Any:
    """With one dimension of at `least` so many tokens, before its last `rank` dimensions."""
    if x is None:
        return None
    x = x.reshape(-1, *x.shape[x.ndim - rank :])
    return jnp.pad(x, [(0, max(least - len(x), 0))] + [(0, 0)] * rank)


def in_runs(x: Any) -> Any:
    return None if x is None else jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % RUN)])


def restored(x: jax.Array, shape: tuple[int, ...], rank: int) -> jax.Array:
    """Undoes `flat` and `in_runs`."""
    return x[(slice(math.prod(shape[:-rank])), *map(slice, shape[-rank:]))].reshape(shape)
