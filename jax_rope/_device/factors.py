"""Each token's cos and sin, from its position or from the caller's tables."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_rope._device import angles as _maths
from jax_rope._device.angles import Frequencies, Sides
from jax_rope._device.intrinsics import Tile
from jax_rope._runtime.sources import Sources
from shared_specs._rotation import Rotation


def find(
    sources: Sources, table: Frequencies, tokens: list[Any], first: int, tile: Tile, rotation: Rotation, dtype: Any
) -> tuple[Sides, Sides]:
    """For the pairs of `tile`, from pair `first` on. `tokens` indexes the block's tokens, and ends with a slice."""
    positions, token_dim = sources.positions, tile.tiling.token_dim

    def columns(ref: Any, axis: int, start: int, tile: Tile) -> jax.Array:
        window = pl.ds(start, tile.channels)
        if positions is None:
            return tile.load_along(ref.at[(axis, *tokens, window)], token_dim, 2)
        return _picked(
            ref.at[axis], positions.whole.at[(axis % positions.axes, *tokens[:-1])], tokens[-1], window, tile
        )

    def sides(ref: Any, axis: int) -> Sides:
        if ref.shape[-1] > rotation.pairs and rotation.table_adjacent:
            return list(tile.deinterleave(columns(ref, axis, 2 * first, tile.doubled)))
        return [columns(ref, axis, start, tile) for start in range(first, ref.shape[-1], rotation.pairs)]

    def on_axis(axis: int) -> Any:
        if positions is not None and not sources.tables:
            return positions.map(lambda ref: tile.load_along(ref.at[(axis, *tokens[:-1])].at[tokens[-1]], token_dim))
        return [sides(ref, axis) for ref in sources.tables]

    table = jax.tree.map(lambda ref: tile.load_along(ref.at[pl.ds(first, tile.channels)], 2), table)
    return _maths.factors([on_axis(axis) for axis in range(sources.leaves[0].shape[0])], table, rotation, dtype)


def _picked(table: Any, rows: Any, tokens: Any, window: Any, tile: Tile) -> jax.Array:
    """The block loads each of its tokens' rows in turn. One outside the table matches none."""
    wanted = tile.load_along(rows.at[tokens], tile.tiling.token_dim)
    picked: Any = jnp.float32(jnp.nan)
    for token in range(tokens.size):
        row = jax.lax.clamp(jnp.int32(0), rows[tokens.start + token], jnp.int32(table.shape[0] - 1))
        picked = jnp.where(wanted == row, tile.load_along(table.at[row, window], 2).astype(jnp.float32), picked)
    return picked
