"""The portable backend, in plain XLA."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device import angles as _maths
from jax_rope._device.angles import Frequencies, Sides
from jax_rope._runtime.sources import Sources
from shared_specs._rotation import Rotation


def rotate(x: jax.Array, sources: Sources, table: Frequencies, rotation: Rotation) -> jax.Array:
    start = rotation.start(x.shape[-1])
    stop = start + 2 * rotation.pairs
    rotated = _rotated_pieces(x, sources, table, rotation)
    # Joined as integers, because XLA's CPU backend would widen bfloat16 and so rewrite the NaNs that pass through.
    bits = jnp.dtype(f"uint{8 * x.dtype.itemsize}")
    whole = x.view(bits)
    pieces = [whole[..., :start], *(piece.view(bits) for piece in rotated), whole[..., stop:]]
    return jnp.concatenate(pieces, axis=-1).view(x.dtype)


def rotate_differentiably(x: jax.Array, sources: Sources, table: Frequencies, rotation: Rotation) -> jax.Array:
    start = rotation.start(x.shape[-1])
    rotated = _rotated_pieces(x, sources, table, rotation)
    return jnp.concatenate([x[..., :start], *rotated, x[..., start + 2 * rotation.pairs :]], axis=-1)


def parts_from_tables(
    xs: Sequence[jax.Array], sources: Sources, rotation: Rotation, tables: Sequence[jax.Array]
) -> list[jax.Array]:
    """The part of each result that depends on `tables`, in a form that JAX can differentiate."""
    # Widened before rows are picked, so that a row's gradient is not summed in 16 bits.
    wide = tuple(table.astype(jnp.float32) if table.dtype.itemsize < 4 else table for table in tables)
    sources, parts = sources._replace(tables=wide), []
    for x in xs:
        rotated = _rotated_pieces(x, sources, _maths.frequencies(rotation, sources, x.dtype), rotation)
        start = rotation.start(x.shape[-1])
        padding = [(0, 0)] * (x.ndim - 1) + [(start, x.shape[-1] - start - 2 * rotation.pairs)]
        parts.append(jnp.pad(jnp.concatenate(rotated, axis=-1), padding))
    return parts


def _rotated_pieces(x: jax.Array, sources: Sources, table: Frequencies, rotation: Rotation) -> list[jax.Array]:
    by_axis = [_on_axis(sources, axis, rotation) for axis in range(sources.leaves[0].shape[0])]
    table = jax.tree.map(lambda row: jnp.expand_dims(row, range(x.ndim - 1)), table)
    # Without the barrier XLA fuses the trigonometry into the rotation, and repeats it for every head.
    cos, sin = jax.lax.optimization_barrier(_maths.factors(by_axis, table, rotation, x.dtype))
    start = rotation.start(x.shape[-1])
    u, v = _pairs(x[..., start : start + 2 * rotation.pairs], rotation.reads_adjacent)
    u, v = _maths.rotate_pairs(u, v, cos, sin)
    return [_maths.interleave(u, v)] if rotation.writes_adjacent else [u, v]


def _on_axis(sources: Sources, axis: int, rotation: Rotation) -> Any:
    positions = sources.positions
    if positions is not None and not sources.tables:
        return positions.map(lambda part: part[axis, ..., None])
    tables = [table[axis] for table in sources.tables]
    if positions is not None:
        tables = [_pick(table, positions.whole[axis % positions.axes]) for table in tables]
    return [
        [table] if table.shape[-1] == rotation.pairs else _pairs(table, rotation.table_adjacent) for table in tables
    ]


def _pick(table: jax.Array, rows: jax.Array) -> jax.Array:
    if table.shape[0] == 0:  # Then there are no tokens either.
        return jnp.zeros((*rows.shape, table.shape[-1]), table.dtype)
    # An Explicit mesh asks where a gather's result goes: where the rows are.
    sharding = jax.typeof(rows).sharding
    return table.at[rows].get(
        mode="fill", wrap_negative_indices=False, out_sharding=sharding if any(sharding.spec) else None
    )


def _pairs(x: jax.Array, adjacent: bool) -> Sides:
    return list(_maths.deinterleave(x) if adjacent else jnp.split(x, 2, axis=-1))
