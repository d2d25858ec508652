"""Small matrix products on tensor cores, straight from the registers that 16-byte loads fill.

A tile here is `[rows, 1, 32]`, with 8 channels on each of 4 lanes. The order of a sum's terms is free, so the channels
need not be where `mma` expects them, as long as both operands agree. `arranged` undoes its order of columns.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from jax_rope._device.intrinsics import Tile

SIDE = 32


def bfloat16_parts(x: jax.Array, both: bool = True) -> list[jax.Array]:
    """Tensor cores multiply bfloat16, so a wider number goes in as two parts, which together hold 16 bits of it."""
    if x.dtype == jnp.bfloat16 or not both:
        return [x.astype(jnp.bfloat16)]
    # Cut by a mask, because XLA may drop a cast that is followed by its inverse.
    bits = jax.lax.bitcast_convert_type(wide := x.astype(jnp.float32), jnp.int32)
    high = jax.lax.bitcast_convert_type((bits + 0x8000) & -0x10000, jnp.float32)
    return [high.astype(jnp.bfloat16), (wide - high).astype(jnp.bfloat16)]


def arranged(matrix: jax.Array) -> jax.Array:
    """`[columns, terms]` as `[columns / 32, terms / 32]` blocks for `load`, padded with zeros."""
    matrix = jnp.pad(matrix, [(0, -size % SIDE) for size in matrix.shape])
    blocks = matrix.reshape(len(matrix) // SIDE, 4, 4, 2, -1, SIDE).transpose(0, 4, 2, 1, 3, 5)
    return blocks.reshape(*blocks.shape[:2], SIDE, 1, SIDE)


def _right(tile: "Tile") -> "Tile":
    """Every warp holds all of it."""
    return dataclasses.replace(tile, tiling=dataclasses.replace(tile.tiling, block=(SIDE, 1)), warps_along=1)


def scratch(*counts: int) -> Any:
    """Shared memory for `staged`."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.SMEM((*counts, SIDE, 1, SIDE), jnp.bfloat16)


def staged(tile: "Tile", blocks: dict[Any, Any], shared: Any) -> None:
    """Copies each of the blocks to its index in shared memory. All are in flight at once, with few registers."""
    spread = dataclasses.replace(tile, tiling=dataclasses.replace(tile.tiling, block=(SIDE, 1)))
    values = {index: spread.load(block) for index, block in blocks.items()}
    tile.barrier()  # The last ones have been read.
    for index, value in values.items():
        spread.store(shared.at[index], value)
    tile.barrier()


def load(tile: "Tile", block: Any) -> jax.Array:
    return _right(tile).load(block)


def dot(tile: "Tile", left: Sequence[jax.Array], right: Sequence[jax.Array], total: jax.Array) -> jax.Array:
    """`total + left @ right.T`, of their `bfloat16_parts`."""
    for a, b in [*((a, right[0]) for a in left[1:]), *((left[0], b) for b in right[::-1])]:
        total = tile.multiply_add(a, b, _right(tile), total)
    return total
