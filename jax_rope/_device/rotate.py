"""The rotation of a pair, and where a head's pairs lie."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.angles import Angles, Sides
from jax_rope._device.indexing import Load, Piece
from jax_rope._device.tiling import Tuning
from shared_specs._rotation import Rotation

if TYPE_CHECKING:
    from jax_rope._device.intrinsics import Tile


def rotate_pairs(u: jax.Array, v: jax.Array, cos: Sides, sin: Sides) -> tuple[jax.Array, jax.Array]:
    dtype = u.dtype
    u, v = u.astype(cos[0].dtype), v.astype(cos[0].dtype)
    return (u * cos[0] - v * sin[0]).astype(dtype), (v * cos[-1] + u * sin[-1]).astype(dtype)


def deinterleave(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    pairs = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
    return pairs[..., 0], pairs[..., 1]


def interleave(u: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.stack([u, v], axis=-1).reshape(*u.shape[:-1], 2 * u.shape[-1])


class Pairs(NamedTuple):
    """Where a head's pairs lie."""

    start: int
    pairs: int
    adjacent: bool

    @classmethod
    def read(cls, rotation: Rotation, width: int) -> "Pairs":
        return cls(rotation.start(width), rotation.pairs, rotation.reads_adjacent)

    @classmethod
    def written(cls, rotation: Rotation, width: int) -> "Pairs":
        return cls(rotation.start(width), rotation.pairs, rotation.writes_adjacent)

    def load(self, load: Load, tile: "Tile", first: int) -> tuple[jax.Array, jax.Array]:
        """The two channels of the pairs of `tile`, from pair `first` on."""
        if self.adjacent:
            return tile.deinterleave(load(tile.doubled, self.start + 2 * first))
        return load(tile, self.start + first), load(tile, self.start + first + self.pairs)

    def place(self, tile: "Tile", first: int, u: jax.Array, v: jax.Array) -> list[Piece]:
        if self.adjacent:
            return [Piece(tile.doubled, self.start + 2 * first, tile.interleave(u, v))]
        return [Piece(tile, self.start + first, u), Piece(tile, self.start + first + self.pairs, v)]


def rotate_run(load: Load, width: int, angles: Angles, tokens: Sequence[Any], tile: "Tile", first: int) -> list[Piece]:
    """Loads and rotates the pairs of `tile`, from pair `first` on."""
    u, v = Pairs.read(angles.rotation, width).load(load, tile, first)
    u, v = rotate_pairs(u, v, *angles.load(tokens, tile, first))
    return Pairs.written(angles.rotation, width).place(tile, first, u, v)


def pairs_per_vector(rotation: Rotation, width: int, itemsize: int, tuning: Tuning) -> int:
    """The most pairs that a thread can move with aligned vector accesses."""
    aligned = math.gcd(tuning.vector_bytes // itemsize, width, rotation.start(width))
    limits = [
        aligned // 2 if adjacent else math.gcd(aligned, rotation.pairs)
        for adjacent in (rotation.reads_adjacent, rotation.writes_adjacent)
    ]
    return min(*limits, math.gcd(aligned, rotation.pairs) if rotation.tables else aligned)
