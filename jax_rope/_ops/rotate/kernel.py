"""The rotation kernel. Data goes straight from global memory to registers and back."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from jax_rope._device import angles as _maths
from jax_rope._device import factors
from jax_rope._device import indexing as walk
from jax_rope._device.angles import Frequencies
from jax_rope._device.intrinsics import Tile, tile_type
from jax_rope._device.tiling import Tiling, Tuning, choose_tiling, is_staged, pair_runs, pairs_per_vector, runs
from jax_rope._runtime import launch
from jax_rope._runtime import slices as _slices
from jax_rope._runtime.sources import Sources
from shared_specs._rotation import Rotation

_BLOCKS_PER_TURN = 32  # of the smallest member. Rounding the others' shares up then idles few blocks.


def _rotate_block(
    x: Any,
    sources: Sources,
    table: Frequencies,
    out: Any,
    number: Any,
    rotation: Rotation,
    tiling: Tiling,
    tuning: Tuning,
    interpret: bool,
) -> None:
    block = walk.Block(number, tiling)
    width, itemsize, load = x.shape[-1], x.dtype.itemsize, block.loader(x)
    read, write = walk.pairs(rotation, width)
    staged, pieces = is_staged(tiling, rotation, width, itemsize, tuning), []

    def make_tile(channels: int, widest: int) -> Tile:
        tile = tile_type(interpret).spread(tiling, channels, widest)
        return tile.for_shared_memory(itemsize) if staged else tile

    for first, size in pair_runs(rotation.pairs, itemsize, staged):
        tile = make_tile(size, pairs_per_vector(rotation, width, itemsize, tuning))
        u, v = read.load(load, tile, first)
        found = factors.find(sources, table, block.tokens, first, tile, rotation, x.dtype)
        pieces += write.place(tile, first, *_maths.rotate_pairs(u, v, *found))
    kept = rotation.kept_start()
    for first, size in runs(width - 2 * rotation.pairs):
        tile = make_tile(size, math.gcd(16 // itemsize, width, kept))
        pieces.append(walk.Piece(tile, kept + first, load(tile, kept + first)))
    (block.store_staged if staged else block.store)(out, pieces)


def rotate(
    xs: Sequence[_slices.Heads],
    sources: Sources,
    table: Frequencies,
    rotation: Rotation,
    *,
    interpret: bool = False,
    tuning: Tuning | None = None,
) -> list[jax.Array]:
    """Rotates all of `xs` in one launch."""
    members, tuning = [x for x in xs if x.size], tuning or Tuning.of(rotation)
    if not members:
        return list(map(_slices.copied, xs))
    picks_rows = bool(sources.tables and sources.positions)
    tilings = [
        choose_tiling(x.shape, sources.token_shape, x.dtype.itemsize, picks_rows, tuning, _slices.window_of(x))
        for x in members
    ]
    merged = [
        (walk.merged(x, each), walk.merged_sources(sources, each)) for x, each in zip(members, tilings, strict=True)
    ]
    # Memory is fastest in the order in which it lies. With tables the members take turns, to find their rows cached.
    turns = -(-min(tiling.blocks for tiling in tilings) // _BLOCKS_PER_TURN) if sources.tables else 1
    shares = [-(-tiling.blocks // turns) for tiling in tilings]

    def rope_rotate(number: Any, inputs: Any, table: Frequencies, *outs: Any) -> None:
        turn, slot = walk.divide(number, sum(shares))
        for (x, sources), out, tiling, share in zip(inputs, outs, tilings, shares, strict=True):
            block = turn * share + slot
            pl.when((slot >= 0) & (slot < share) & (block < tiling.blocks))(
                functools.partial(_rotate_block, x, sources, table, out, block, rotation, tiling, tuning, interpret)
            )
            slot -= share

    def result(x: Any, tiling: Tiling) -> tuple[Sequence[int], Any]:
        (*outer, run), width = tiling.shape, x.shape[-1]
        staged = is_staged(tiling, rotation, width, x.dtype.itemsize, tuning)
        return (*outer, *((1, run * width) if staged else (run, width))), x.dtype

    types = list(map(result, members, tilings))
    outs = iter(launch.run(rope_rotate, (merged, table), types, turns * sum(shares), interpret))
    return [next(outs).reshape(x.shape) if x.size else _slices.copied(x) for x in xs]
