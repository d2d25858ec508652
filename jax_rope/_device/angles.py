"""Exact angles, and their cos and sin. The kernels and the XLA backend both run this code."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope._runtime.sources import Positions, Rates, Sources, split_positions
from shared_specs._rotation import INVALID_POSITION, Rotation, turns

if TYPE_CHECKING:
    from jax_rope._device.intrinsics import Tile

# Values for the first and the second channel of each pair; one array if they share it.
Sides = Sequence[jax.Array]


class Frequencies(NamedTuple):
    """`Rates`, and the axis of each pair. Tables need only `axis`, and integer positions no `radians`."""

    high: Any
    low: Any
    radians: Any
    axis: Any  # int32; None if there is one axis


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Angles:
    """All that it takes to find the angle of any token and pair: arrays, or inside a kernel their references."""

    rotation: Rotation = dataclasses.field(metadata={"static": True})
    sources: Sources
    frequencies: Frequencies

    @classmethod
    def of(cls, rotation: Rotation, sources: Sources, working: Any = np.float32) -> Self:
        axis = None if sources.axes == 1 else np.array(rotation.axes, np.int32)
        if sources.tables or sources.positions is None or not rotation.pairs:
            return cls(rotation, sources, Frequencies(None, None, None, axis))
        high, low, radians = sources.rates or Rates.of(rotation.turns, rotation.frequencies, working)
        radians = None if sources.positions.fraction is None else radians.astype(working)
        return cls(rotation, sources._replace(rates=None), Frequencies(high, low.astype(working), radians, axis))

    def with_sources(self, sources: Sources) -> Self:
        return dataclasses.replace(self, sources=sources)

    def load(self, tokens: Sequence[Any], tile: "Tile", first: int) -> tuple[Sides, Sides]:
        """`cos_sin` for the pairs of `tile`, from pair `first` on. `tokens` is a `Block`'s."""
        (tables, positions, *_), rotation, token_dim = self.sources, self.rotation, tile.tiling.token_dim
        *outer, run = tokens

        def columns(ref: Any, axis: int, start: int, tile: "Tile") -> jax.Array:
            window = jax.ds(start, tile.channels)
            if tile.tiling.heads_vary:
                return tile.load(ref.at[(axis, *tokens, window)])
            if positions is None:
                return tile.load_along(ref.at[(axis, *tokens, window)], token_dim, 2)
            rows = positions.whole.at[(axis % positions.whole.shape[0], *outer)]
            return _picked(ref.at[axis], rows, run, window, tile)

        def sides(ref: Any, axis: int) -> Sides:
            if ref.shape[-1] > rotation.pairs and rotation.table_adjacent:
                return list(tile.deinterleave(columns(ref, axis, 2 * first, tile.doubled)))
            return [columns(ref, axis, side + first, tile) for side in range(0, ref.shape[-1], rotation.pairs)]

        def on_axis(axis: int) -> Any:
            if positions is not None and not tables:
                return positions.map(lambda ref: _by_token(ref, axis, tokens, tile))
            return [sides(ref, axis) for ref in tables]

        return self.cos_sin(on_axis, lambda ref: tile.load_along(ref.at[jax.ds(first, tile.channels)], 2))

    def factor(self, tokens: Sequence[Any], tile: "Tile") -> jax.Array:
        """That of each token, along `tile`."""
        return _by_token(self.sources.factor, 0, tokens, tile).astype(jnp.float32)

    def cos_sin(
        self, on_axis: Callable[[int], Any], per_pair: Callable[[Any], Any], working: Any = np.float32
    ) -> tuple[Sides, Sides]:
        """Scaled by the amplitude. Both functions give arrays that broadcast against each other.

        `on_axis` gives an axis's `Positions`, or the `Sides` of each table. `per_pair` reads a row of the frequencies.
        """
        rotation, table = self.rotation, jax.tree.map(per_pair, self.frequencies)
        chosen, *others = map(on_axis, range(self.sources.axes))
        for axis, other in enumerate(others, start=1):
            chosen = jax.tree.map(lambda new, old, axis=axis: jnp.where(table.axis == axis, new, old), other, chosen)
        if rotation.tables == 2:
            cos, sin = ([side.astype(working) for side in sides] for sides in chosen)
        else:
            if rotation.tables:
                (high,), (low,), (radians,) = Rates.of([turns(1.0)], [1.0], working)
                table = Frequencies(high, low, radians, None)
            sides = [split_positions(side, jnp) for side in chosen[0]] if rotation.tables else [chosen]
            angles = [_angle(side, table) for side in sides]
            cos, sin = [jnp.cos(angle) for angle in angles], [jnp.sin(angle) for angle in angles]
        return rotation.factors(cos, sin, jax.lax.rsqrt, working)


def _by_token(ref: Any, axis: int, tokens: Sequence[Any], tile: "Tile") -> jax.Array:
    if tile.tiling.heads_vary:
        return tile.load_along(ref.at[(axis, *tokens)], 0, 1)
    *outer, run = tokens
    return tile.load_along(ref.at[(axis, *outer)].at[run], tile.tiling.token_dim)


def _angle(positions: Positions, table: Frequencies) -> Any:
    """Within a turn of zero, and NaN where a position is out of range."""
    whole, fraction = positions
    dtype = table.low.dtype
    carry = whole.astype(dtype) * table.low
    whole_carry = carry.astype(jnp.int32)
    # The int32 product wraps by whole turns, which leaves an angle in [-pi, pi).
    phase = (whole * table.high + whole_carry).astype(dtype)
    if dtype == np.float64:
        phase += carry - whole_carry.astype(dtype)
    angle = phase * dtype.type(math.tau / 2**32)
    if fraction is not None:
        angle += fraction.astype(dtype) * table.radians
    return jnp.where(whole == np.int32(INVALID_POSITION), dtype.type(np.nan), angle)


def _picked(table: Any, rows: Any, tokens: Any, window: Any, tile: "Tile") -> jax.Array:
    """The block loads each of its tokens' rows in turn. One outside the table matches none."""
    wanted = tile.load_along(rows.at[tokens], tile.tiling.token_dim)
    picked: Any = jnp.float32(jnp.nan)
    for token in range(tokens.size):
        row = jax.lax.clamp(jnp.int32(0), rows[tokens.start + token], jnp.int32(table.shape[0] - 1))
        picked = jnp.where(wanted == row, tile.load_along(table.at[row, window], 2).astype(jnp.float32), picked)
    return picked
