"""Loading and storing a block's heads, and their weight, as the parts that `steps` takes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.angles import Angles, Sides
from jax_rope._device.indexing import Load, Piece, merged, merged_sources
from jax_rope._device.intrinsics import tile_type
from jax_rope._device.reduce import total
from jax_rope._device.rotate import Pairs, pairs_per_vector, rotate_pairs
from jax_rope._device.steps import Parts, times
from jax_rope._device.tiling import THREADS, WARP, Tiling, Tuning, choose_tiling, runs, whole_tokens
from jax_rope._runtime.slices import Heads, copied, window_of
from shared_specs._members import Member, Window
from shared_specs._rotation import Rotation


class _Operands(NamedTuple):
    """As a kernel takes them."""

    x: Heads
    weight: Any
    angles: Angles | None


class HeadParts:
    """A block's heads, each within one warp, so that a head's sums need no shared memory.

    Their parts are the two channels of each run of pairs, and then the runs of the other channels.
    """

    def __init__(
        self, member: Member, width: int, angles: Angles, tiling: Tiling, itemsize: int, tuning: Tuning, interpret: bool
    ) -> None:
        rotation = angles.rotation
        if not member.rotates:
            rotation = dataclasses.replace(rotation, pairing="half", placement="leading", frequencies=())
        self.width, self.tiling = width, tiling
        self.read, self.written = Pairs.read(rotation, width), Pairs.written(rotation, width)
        self._across = member.across_heads
        self._has_factors = member.has_factor and angles.sources.factor is not None
        self._place(rotation, itemsize, tuning, interpret)

    def _place(self, rotation: Rotation, itemsize: int, tuning: Tuning, interpret: bool) -> None:
        """Chooses the registers of each part."""
        kept = rotation.kept_start()
        rows = math.prod(self.tiling.block)
        widest = pairs_per_vector(rotation, self.width, itemsize, tuning)
        # A thread takes more heads before it takes more pairs, since its heads share their cos, sin and gain.
        lanes = min(WARP, max(THREADS // math.gcd(rows, THREADS), runs(rotation.pairs or self.width)[0][1] // widest))
        make_tile = functools.partial(tile_type(interpret).on_lanes, self.tiling, lanes)
        self._pairs = [(make_tile(size, widest), first) for first, size in runs(rotation.pairs)]
        widest = math.gcd(tuning.vector_bytes // itemsize, self.width, kept)
        self._kept = [(make_tile(size, widest), kept + first) for first, size in runs(self.width - 2 * rotation.pairs)]
        self.tiles = [tile for tile, _ in self._pairs for _ in "uv"] + [tile for tile, _ in self._kept]

    def load(self, load: Load, pairs: Pairs) -> Parts:
        parts = [part for tile, first in self._pairs for part in pairs.load(load, tile, first)]
        return [part.astype(jnp.float32) for part in (*parts, *(load(*run) for run in self._kept))]

    def load_weight(self, weight: Any, pairs: Pairs) -> Parts | None:
        if weight is None:
            return None
        dims = (1 - self.tiling.token_dim, 2) if self._across else (2,)
        return self.load(
            lambda tile, first: tile.load_along(weight.at[..., jax.ds(first, tile.channels)], *dims), pairs
        )

    def pieces(self, parts: Parts, pairs: Pairs, dtype: Any) -> list[Piece]:
        values = (part.astype(dtype) for part in parts)
        placed = [piece for run in self._pairs for piece in pairs.place(*run, next(values), next(values))]
        return placed + [Piece(*run, next(values)) for run in self._kept]

    def cos_sin(self, angles: Angles, tokens: Sequence[Any]) -> list[tuple[Sides, Sides]]:
        """Load these before the steps begin: no load can move above the barrier of a norm across heads."""
        return [angles.load(tokens, tile, first) for tile, first in self._pairs]

    def factors(self, angles: Angles, tokens: Sequence[Any]) -> list[Any]:
        """For each part. They are 1 for a member or a call that has none."""
        return [angles.factor(tokens, tile) if self._has_factors else jnp.float32(1) for tile in self.tiles]

    def rotated(self, parts: Parts, cos_sin: list[tuple[Sides, Sides]]) -> Parts:
        values, rotated = iter(parts), list[jax.Array]()
        for cos, sin in cos_sin:
            rotated += rotate_pairs(next(values), next(values), cos, sin)
        return [*rotated, *values]

    def mean(self, a: Parts, b: Parts) -> jax.Array:
        by_tile: dict[Any, Parts] = {}
        for tile, product in zip(self.tiles, times(a, b), strict=True):
            by_tile.setdefault(tile, []).append(product)
        sums = total([tile.row_sums(total(each)) for tile, each in by_tile.items()])
        if self._across:
            return self.tiles[0].block_sum(sums) * (1 / (self.width * math.prod(self.tiling.block)))
        return sums * (1 / self.width)

    def scaled(self, parts: Parts, by: jax.Array) -> Parts:
        return times(parts, [by if self._across else tile.per_row(by) for tile in self.tiles])


class WholeHeads(HeadParts):
    """Those of an array in memory, cut into blocks. For a norm across heads, a block is one token."""

    def __init__(
        self,
        member: Member,
        x: Heads,
        weight: Any,
        angles: Angles,
        head_axis: int,
        tuning: Tuning,
        interpret: bool,
        written: Window | None = None,
    ) -> None:
        """`written` is the result's window, if that is part of a packed array."""
        sources, itemsize = angles.sources, x.dtype.itemsize
        window = written or window_of(x)
        if window and window.in_channels:
            aligned = math.gcd(window.first, window.total, window.step) * itemsize
            tuning = dataclasses.replace(tuning, vector_bytes=math.gcd(tuning.vector_bytes, aligned))
        if member.across_heads:
            tiling = whole_tokens(x.shape, sources.token_shape, head_axis)
            x = copied(x) if window and window.size < x.shape[-2] else x  # A block's heads must be neighbours.
            weight = None if weight is None else weight.reshape(-1, x.shape[-1])
        else:
            tiling = choose_tiling(x.shape, sources.token_shape, itemsize, sources.picks_rows, tuning, window)
        super().__init__(member, x.shape[-1], angles, tiling, itemsize, tuning, interpret)
        by = angles.with_sources(merged_sources(sources, tiling)) if member.rotates or self._has_factors else None
        self.operands = _Operands(merged(x, tiling), weight, by)
