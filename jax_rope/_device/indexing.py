"""How a block finds its tokens, its heads and their pairs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_rope._device.intrinsics import Tile
from jax_rope._device.tiling import Tiling, runs
from jax_rope._runtime.slices import Heads, Sliced
from jax_rope._runtime.sources import Sources
from shared_specs._rotation import Rotation

Load = Callable[[Tile, int], jax.Array]  # of a tile, and its first channel


class Piece(NamedTuple):
    """Some channels of a block's heads."""

    tile: Tile
    first: int
    value: jax.Array


def divide(index: Any, size: int) -> tuple[Any, Any]:
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def indices(number: Any, grid: Sequence[int]) -> list[Any]:
    found: list[Any] = []
    for size in reversed(grid):
        number, index = divide(number, size)
        found.insert(0, index)
    return found


def span(index: Any, block: int, size: int) -> Any:
    """There are no masked accesses, so a short last block moves back and repeats some of its neighbour's work."""
    return pl.ds(lax.min(index * block, jnp.int32(size - block)), block)


class Block:
    """One block of a `Tiling`. `at` indexes each dimension but the channels, and `tokens` those of the positions."""

    def __init__(self, number: Any, tiling: Tiling) -> None:
        self.tiling, self.index = tiling, indices(number, tiling.grid)
        self.at = [*self.index[:-2], *map(span, self.index[-2:], tiling.block, tiling.shape[-2:])]
        self.tokens = [index for index, varies in zip(self.at, tiling.varies, strict=True) if varies]

    def loader(self, ref: Any) -> Load:
        at = self.at
        if isinstance(ref, Sliced):
            run, head = divide(at[-1].start, ref.window.size)
            ref, at = ref.array, [*at[:-1], pl.ds(run * ref.window.total + ref.window.first + head, at[-1].size)]
        return lambda tile, first: tile.load(ref.at[(*at, pl.ds(first, tile.channels))])

    def store(self, ref: Any, pieces: Sequence[Piece]) -> None:
        """Store last, which puts every load in flight at once: the compiler cannot move a load above a store."""
        for tile, first, value in pieces:
            tile.store(ref.at[(*self.at, pl.ds(first, tile.channels))], value)

    def store_staged(self, ref: Any, pieces: Sequence[Piece]) -> None:
        """Through shared memory, from where whole runs of heads go out at once. `ref` has one long head."""
        (rows, run), like = self.tiling.block, pieces[0].tile
        width = sum(piece.tile.channels for piece in pieces)
        flat = dataclasses.replace(self.tiling, block=(rows, 1))

        def through(shared: Any) -> None:
            for tile, first, value in pieces:
                tile.store(shared.at[:, :, pl.ds(first, tile.channels)], value)
            like.barrier()
            for first, size in runs(run * width):
                tile = like.spread(flat, size, 16 // ref.dtype.itemsize)
                value = tile.load_joined(shared, first)
                tile.store(ref.at[(*self.at[:-1], slice(None), pl.ds(self.at[-1].start * width + first, size))], value)

        pl.run_scoped(through, plgpu.SMEM((rows, run, width), ref.dtype))


class Pairs(NamedTuple):
    """Where a head's pairs lie."""

    start: int
    pairs: int
    adjacent: bool

    def load(self, load: Load, tile: Tile, first: int) -> tuple[jax.Array, jax.Array]:
        """The two channels of the pairs of `tile`, from pair `first` on."""
        if self.adjacent:
            return tile.deinterleave(load(tile.doubled, self.start + 2 * first))
        return load(tile, self.start + first), load(tile, self.start + first + self.pairs)

    def place(self, tile: Tile, first: int, u: jax.Array, v: jax.Array) -> list[Piece]:
        if self.adjacent:
            return [Piece(tile.doubled, self.start + 2 * first, tile.interleave(u, v))]
        return [Piece(tile, self.start + first, u), Piece(tile, self.start + first + self.pairs, v)]


def pairs(rotation: Rotation, width: int) -> tuple[Pairs, Pairs]:
    """As the rotation reads them, and as it writes them."""
    start = rotation.start(width)
    return Pairs(start, rotation.pairs, rotation.reads_adjacent), Pairs(start, rotation.pairs, rotation.writes_adjacent)


def merged(x: Heads, tiling: Tiling) -> Heads:
    return jax.tree.map(lambda array: array.reshape(*tiling.shape[:-1], -1, x.shape[-1]), x)


def merged_sources(sources: Sources, tiling: Tiling) -> Sources:
    rank = 1 + len(sources.token_shape)
    return sources.map(lambda part: part.reshape(-1, *tiling.position_shape, *part.shape[rank:]))
