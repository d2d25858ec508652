"""Blocks of tokens, for arrays that have no heads."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device import tiling
from jax_rope._device.intrinsics import Tile, tile_type
from jax_rope._device.reduce import weighted, widened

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


def streams(x: jax.Array, count: int, width: int) -> jax.Array:
    """As `[tokens, count, width]`, `in_runs`."""
    return in_runs(x.reshape(-1, count, width))


def by_stream(weight: jax.Array, count: int) -> jax.Array:
    """With each stream's columns `in_runs`."""
    return in_runs(weight.reshape(len(weight), count, -1)).reshape(len(weight), -1)


def block(tokens: int, most: int) -> int:
    """There are no masked accesses, so a block is no longer than the array."""
    return min(most, 1 << (tokens.bit_length() - 1))


def load(tile: Tile, ref: Any, at: Any, run: Any) -> list[jax.Array]:
    """One run of each stream, for the tokens `at`."""
    return [tile.load(ref.at[at, jax.ds(j, 1), jax.ds(run * RUN, RUN)]) for j in range(ref.shape[1])]


def store(tile: Tile, ref: Any, at: Any, run: Any, values: Sequence[jax.Array]) -> None:
    for j, value in enumerate(values):
        tile.store(ref.at[at, jax.ds(j, 1), jax.ds(run * RUN, RUN)], value.astype(ref.dtype))


def numbers(tile: Tile, ref: Any, at: Any) -> list[jax.Array]:
    """Each entry of the tokens' mappings, which are flat."""
    return [widened(tile.load_along(ref.at[at, index], 0)) for index in range(ref.shape[1])]


def mixed(
    xs: Sequence[jax.Array], matrix: Sequence[jax.Array], line: jax.Array, spread: Sequence[jax.Array]
) -> list[jax.Array]:
    """The streams after a layer, rounded."""
    values = [widened(each) for each in (*xs, line)]
    return [weighted([*matrix[i :: len(xs)], spread[i]], values).astype(xs[0].dtype) for i in range(len(xs))]


def flipped(grads: Sequence[jax.Array], matrix: Sequence[jax.Array]) -> list[jax.Array]:
    """The gradient of the streams that `matrix` mixed."""
    return [weighted(matrix[j * len(grads) :][: len(grads)], grads) for j in range(len(grads))]
