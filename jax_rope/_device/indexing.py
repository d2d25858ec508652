"""How a block finds its tokens and its heads."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_rope._device.tiling import Tiling
from jax_rope._runtime.slices import Heads, Sliced
from jax_rope._runtime.sources import Sources

if TYPE_CHECKING:
    from jax_rope._device.intrinsics import Tile

Load = Callable[["Tile", int], jax.Array]  # of a tile, and its first channel


class Piece(NamedTuple):
    """Some channels of a block's heads."""

    tile: "Tile"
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
    return jax.ds(lax.min(index * block, jnp.int32(size - block)), block)


class Block:
    """One block of a `Tiling`. `at` indexes each dimension but the channels, and `tokens` those of the positions."""

    def __init__(self, number: Any, tiling: Tiling) -> None:
        self.tiling, self.index = tiling, indices(number, tiling.grid)
        self.at = [*self.index[:-2], *map(span, self.index[-2:], tiling.block, tiling.shape[-2:])]
        self.tokens = [index for index, varies in zip(self.at, tiling.in_sources, strict=True) if varies]

    def _within(self, ref: Any) -> tuple[Any, list[Any], Any]:
        """The reference that holds the block's heads, their index in it, and their first channel."""
        if not isinstance(ref, Sliced):
            return ref, self.at, 0
        (*tokens, heads), window, start = self.at, ref.window, ref.channels.start if ref.channels else 0
        if window.size == 1:
            return ref.array, [*tokens, heads, *([] if window.in_channels else [window.first])], start
        run, head = divide(heads.start, window.size)
        if window.in_channels:  # Then a block has one head.
            return ref.array, [*tokens, jax.ds(run, 1)], start + head * window.step
        return ref.array, [*tokens, run, jax.ds(window.first + head, heads.size)], start

    def loader(self, ref: Any) -> Load:
        ref, at, start = self._within(ref)
        return lambda tile, first: tile.load(ref.at[(*at, jax.ds(start + first, tile.channels))])

    def store(self, ref: Any, pieces: Sequence[Piece]) -> None:
        """Store last, which puts every load in flight at once: the compiler cannot move a load above a store."""
        ref, at, start = self._within(ref)
        for tile, first, value in pieces:
            tile.store(ref.at[(*at, jax.ds(start + first, tile.channels))], value)


def merged(x: Heads, tiling: Tiling) -> Heads:
    """The array of a `Sliced` gets one dimension for its runs of heads, and one for the heads in a run."""
    run = [x.window.total] if isinstance(x, Sliced) and not x.window.in_channels else []
    return jax.tree.map(lambda array: array.reshape(*tiling.shape[:-1], -1, *run, array.shape[-1]), x)


def merged_sources(sources: Sources, tiling: Tiling) -> Sources:
    rank = 1 + len(sources.token_shape)
    return sources.map(lambda part: part.reshape(-1, *tiling.position_shape, *part.shape[rank:]))
