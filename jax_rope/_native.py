"""The portable backend, in plain XLA."""

import jax
import jax.numpy as jnp

from jax_rope import _maths
from jax_rope._maths import Frequencies, Positions
from shared_specs._rotation import Rotation


def rotate(x: jax.Array, positions: Positions, table: Frequencies, rotation: Rotation) -> jax.Array:
    by_axis = [positions.map(lambda part, axis=axis: part[axis, ..., None]) for axis in range(positions.axes)]
    table = jax.tree.map(lambda row: jnp.expand_dims(row, range(x.ndim - 1)), table)
    # Without the barrier XLA fuses the trigonometry into the rotation, and repeats it for every head.
    cos, sin = jax.lax.optimization_barrier(_maths.cos_sin(by_axis, table, rotation))

    start = rotation.start(x.shape[-1])
    stop = start + 2 * rotation.pairs
    inner = x[..., start:stop]
    u, v = _maths.deinterleave(inner) if rotation.reads_adjacent else jnp.split(inner, 2, axis=-1)
    u, v = _maths.rotate_pairs(u, v, cos, sin)
    rotated = [_maths.interleave(u, v)] if rotation.writes_adjacent else [u, v]
    # Joined as integers, because XLA's CPU backend would widen bfloat16 and so rewrite the NaNs that pass through.
    bits = jnp.dtype(f"uint{8 * x.dtype.itemsize}")
    whole = x.view(bits)
    pieces = [whole[..., :start], *(piece.view(bits) for piece in rotated), whole[..., stop:]]
    return jnp.concatenate(pieces, axis=-1).view(x.dtype)
