"""RMS normalisation of each head and its rotation in one pass, and the backward pass of both."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_rope._device import angles as _maths
from jax_rope._device import factors, tiling
from jax_rope._device import indexing as walk
from jax_rope._device.angles import Frequencies
from jax_rope._device.intrinsics import tile_type
from jax_rope._runtime import launch
from jax_rope._runtime.slices import Heads, window_of
from jax_rope._runtime.sources import Sources
from shared_specs._rotation import Rotation

_Parts = list[jax.Array]  # whole heads in float32: the two channels of each run of pairs, then the runs of the others


class _Heads:
    """A block's heads, each within one warp, so that its sums need no shared memory."""

    def __init__(self, x: Any, sources: Sources, rotation: Rotation, tuning: tiling.Tuning, interpret: bool) -> None:
        self.width, self._rotation, itemsize = x.shape[-1], rotation, x.dtype.itemsize
        self.tiling = tiling.choose_tiling(x.shape, sources.token_shape, itemsize, False, tuning, window_of(x))
        kept, rows = rotation.kept_start(), math.prod(self.tiling.block)
        lanes = min(tiling.WARP, tiling.THREADS // math.gcd(rows, tiling.THREADS))
        make_tile = functools.partial(tile_type(interpret).on_lanes, self.tiling, lanes)
        widest = tiling.pairs_per_vector(rotation, self.width, itemsize, tuning)
        self._pairs = [(make_tile(size, widest), first) for first, size in tiling.runs(rotation.pairs)]
        widest = math.gcd(tuning.vector_bytes // itemsize, self.width, kept)
        others = tiling.runs(self.width - 2 * rotation.pairs)
        self._kept = [(make_tile(size, widest), kept + first) for first, size in others]
        self.tiles = [tile for tile, _ in self._pairs for _ in "uv"] + [tile for tile, _ in self._kept]

    def load(self, load: walk.Load, pairs: walk.Pairs) -> _Parts:
        parts = [part for tile, first in self._pairs for part in pairs.load(load, tile, first)]
        return [part.astype(jnp.float32) for part in (*parts, *(load(*run) for run in self._kept))]

    def gains(self, weight: Any, pairs: walk.Pairs, zero_centered: bool) -> _Parts:
        parts = self.load(lambda tile, first: tile.load_along(weight.at[pl.ds(first, tile.channels)], 2), pairs)
        return [part + 1 for part in parts] if zero_centered else parts

    def pieces(self, parts: _Parts, pairs: walk.Pairs, dtype: Any) -> list[walk.Piece]:
        values = (part.astype(dtype) for part in parts)
        placed = [piece for run in self._pairs for piece in pairs.place(*run, next(values), next(values))]
        return placed + [walk.Piece(*run, next(values)) for run in self._kept]

    def rotate(self, parts: _Parts, sources: Sources, table: Frequencies, block: walk.Block) -> _Parts:
        values, rotated = iter(parts), list[jax.Array]()
        for tile, first in self._pairs:
            found = factors.find(sources, table, block.tokens, first, tile, self._rotation, jnp.float32)
            rotated += _maths.rotate_pairs(next(values), next(values), *found)
        return [*rotated, *values]

    def mean(self, a: _Parts, b: _Parts) -> jax.Array:
        """Of `a * b` over each head."""
        by_tile: dict[Any, _Parts] = {}
        for tile, product in zip(self.tiles, _times(a, b), strict=True):
            by_tile.setdefault(tile, []).append(product)
        return _total([tile.row_sums(_total(each)) for tile, each in by_tile.items()]) * (1 / self.width)

    def scaled(self, parts: _Parts, by: jax.Array) -> _Parts:
        return _times(parts, [tile.per_row(by) for tile in self.tiles])


def _times(a: _Parts, b: _Parts) -> _Parts:
    return list(map(operator.mul, a, b))


def _total(parts: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, parts)


def forward(
    x: Heads,
    weight: jax.Array,
    sources: Sources,
    table: Frequencies,
    rotation: Rotation,
    eps: float,
    zero_centered: bool,
    interpret: bool,
) -> list[jax.Array]:
    heads = _Heads(x, sources, rotation, tiling.NORM, interpret)
    read, write = walk.pairs(rotation, heads.width)

    def rope_rms_norm(number: Any, x: Any, weight: Any, sources: Sources, table: Frequencies, out: Any) -> None:
        block = walk.Block(number, heads.tiling)
        parts, gains = heads.load(block.loader(x), read), heads.gains(weight, read, zero_centered)
        unit = heads.scaled(parts, lax.rsqrt(heads.mean(parts, parts) + eps))
        block.store(out, heads.pieces(heads.rotate(_times(unit, gains), sources, table, block), write, out.dtype))

    merged = walk.merged(x, heads.tiling)
    operands = merged, weight, walk.merged_sources(sources, heads.tiling), table
    (out,) = launch.run(rope_rms_norm, operands, [(merged.shape, x.dtype)], heads.tiling.blocks, interpret)
    return [out.reshape(x.shape)]


def backward(
    grad: jax.Array,
    x: Heads,
    weight: jax.Array,
    sources: Sources,
    table: Frequencies,
    rotation: Rotation,
    eps: float,
    zero_centered: bool,
    interpret: bool,
) -> list[jax.Array]:
    """The gradient of x, and the weight's in float32. Each program sums its own share, so no order is left open."""
    heads, steps = _Heads(x, sources, rotation.transposed, tiling.NORM_BACKWARD, interpret), tiling.NORM_BACKWARD.steps
    (read, write), cut = walk.pairs(rotation, heads.width), heads.tiling
    dim, halves = cut.token_dim - 2, read._replace(adjacent=False)

    def rope_rms_norm_backward(program: Any, *refs: Any) -> None:
        grad, x, weight, sources, table, x_grad, partials = refs

        def step(number: Any, sums: _Parts) -> _Parts:
            block = walk.Block(number, cut)
            parts, back = heads.load(block.loader(x), read), heads.load(block.loader(grad), write)
            back = heads.rotate(back, sources, table, block)
            scale = lax.rsqrt(heads.mean(parts, parts) + eps)
            unit, gained = heads.scaled(parts, scale), _times(back, heads.gains(weight, read, zero_centered))
            across = list(map(operator.sub, gained, heads.scaled(unit, heads.mean(gained, unit))))
            block.store(x_grad, heads.pieces(heads.scaled(across, scale), read, x.dtype))
            terms = _times(back, unit)
            if cut.shape[dim] % cut.block[dim]:  # The last block repeats tokens, which must count once.
                repeated = block.index[dim] * cut.block[dim] - block.at[dim].start
                numbers = (tile.iota(cut.token_dim) for tile in heads.tiles)
                terms = [jnp.where(each >= repeated, term, 0) for each, term in zip(numbers, terms, strict=True)]
            return list(map(operator.add, sums, terms))

        end = lax.min((program + 1) * steps, jnp.int32(cut.blocks))
        sums = lax.fori_loop(program * steps, end, step, [tile.zeros() for tile in heads.tiles])
        for tile, first, value in heads.pieces(sums, halves, jnp.float32):
            tile.store_column_sums(partials.at[program, :, pl.ds(first, tile.channels)], value)

    merged, programs = walk.merged(x, cut), -(-cut.blocks // steps)
    operands = walk.merged(grad, cut), merged, weight, walk.merged_sources(sources, cut), table
    outs = [(merged.shape, x.dtype), ((programs, heads.tiles[0].warps, heads.width), jnp.float32)]
    x_grad, partials = launch.run(rope_rms_norm_backward, operands, outs, programs, interpret)
    before, u, v, after = jnp.split(partials.sum((0, 1)), [read.start + side * read.pairs for side in range(3)])
    pairs = [_maths.interleave(u, v)] if read.adjacent else [u, v]
    return [x_grad.reshape(x.shape), jnp.concatenate([before, *pairs, after])]
