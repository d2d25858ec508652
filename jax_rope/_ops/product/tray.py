"""How the finishing warpgroup goes through a tile.

It sees tokens as `[groups, a group's tokens]`, in the place of a memory-bound kernel's tokens and heads.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_rope._device.angles import Angles
from jax_rope._device.gemm import Finished
from jax_rope._device.indexing import Load, divide
from jax_rope._device.tiling import Tiling
from jax_rope._runtime.sources import picked
from shared_specs._ops.gemm import ROWS, Share


class Spot(NamedTuple):
    """Some tokens of one piece."""

    load: Load
    tokens: Sequence[Any]  # the groups, and all the tokens of each
    column: Any  # the piece's first, in the product
    channel: Any  # and among all the channels of its member


def chunks(groups: int, tokens: int) -> Tiling:
    """So many groups of so many tokens are taken at once."""
    return Tiling((groups, tokens), (False, True), (groups, tokens), heads_vary=True)


def in_groups(x: jax.Array, angles: Angles, group: int) -> tuple[jax.Array, Angles]:
    """`x` as `[tokens, depth]`, padded to whole groups and at least a tile. Each token gets sources of its own."""
    shape, tokens = x.shape[:-1], x.size // x.shape[-1]
    missing = max(ROWS - tokens, -tokens % group)

    def flat(array: jax.Array, lead: int, trailing: Sequence[int]) -> jax.Array:
        array = array.reshape(*array.shape[:lead], tokens, *trailing)
        return jnp.pad(array, [(0, missing * (dim == lead)) for dim in range(array.ndim)])

    def per_token(part: jax.Array) -> jax.Array:
        trailing = part.shape[len(shape) + 2 :]
        every = flat(jnp.broadcast_to(part, (len(part), *shape, 1, *trailing)), 1, trailing)
        return every.reshape(len(part), -1, group, *trailing)

    return flat(x, 0, x.shape[-1:]), angles.with_sources(picked(angles.sources).map(per_token))


def _owner(share: Share, column: Any) -> tuple[Any, Any]:
    """Whether a column of the product is in `share`, and if so which of its member's channels it is."""
    group, within = divide(column, share.total)
    head, channel = divide(within - share.first, share.step)
    is_own = (within >= share.first) & (head < share.size) & (channel >= share.low) & (channel < share.high)
    return is_own, (group * share.size + head) * share.width + channel


def if_it_has(tray: Finished, share: Share, piece: int) -> Callable[[Callable[[], None]], Any]:
    """Decorates what is to run if any of the tile is in `share`."""
    starts = range(0, tray.width, share.together * piece)
    return pl.when(functools.reduce(operator.or_, [_owner(share, tray.column + start)[0] for start in starts]))


def visit(
    tray: Finished, share: Share, piece: int, tiling: Tiling, by_token: Callable[[Any], Any], work: Callable[..., None]
) -> None:
    """Calls `work(spot, by_token(spot.tokens))` for each chunk of each piece of `share`."""
    groups, group = tiling.block
    run = share.together * piece

    @pl.loop(0, ROWS // (groups * group))
    def _(chunk: Any) -> None:
        tokens = jax.ds(divide(tray.row, group)[0] + chunk * groups, groups), jax.ds(0, group)
        shared = by_token(tokens)

        def load(start: Any, tile: Any, first: int) -> jax.Array:
            channels = jax.ds(pl.multiple_of(start + first, 8), tile.channels)
            return tile.load(tray.ref.at[jax.ds(chunk * groups, groups), :, channels])

        @pl.loop(0, tray.width // run)
        def _(at: Any) -> None:
            @pl.when(_owner(share, tray.column + at * run)[0])
            def _() -> None:
                for start in [at * run + each * piece for each in range(share.together)]:
                    column = tray.column + start
                    work(Spot(functools.partial(load, start), tokens, column, _owner(share, column)[1]), shared)


def store(out: Any, spot: Spot, first: Any, tile: Any, value: jax.Array) -> None:
    tile.store(out.at[(*spot.tokens, jax.ds(pl.multiple_of(first, 8), tile.channels))], value)
