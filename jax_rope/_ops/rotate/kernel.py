"""The rotation kernel. Data goes straight from global memory to registers and back."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_rope._device.angles import Angles
from jax_rope._device.indexing import Block, Piece, divide, merged, merged_sources
from jax_rope._device.intrinsics import Tile, tile_type
from jax_rope._device.rotate import pairs_per_vector, rotate_run
from jax_rope._device.tiling import Tiling, choose_tiling, runs
from jax_rope._ops.rotate import config
from jax_rope._runtime import launch
from jax_rope._runtime.slices import Heads, window_of


def rotate(xs: Sequence[Heads], angles: Angles, interpret: bool) -> list[jax.Array]:
    """Rotates all of `xs` in one launch."""
    rotation, sources = angles.rotation, angles.sources
    tuning, picks_rows = config.tuning(rotation), bool(sources.tables and sources.positions)
    tilings = [
        choose_tiling(x.shape, sources.token_shape, x.dtype.itemsize, picks_rows, tuning, window_of(x)) for x in xs
    ]
    # Memory is fastest in the order in which it lies. With tables the members take turns, to find their rows cached.
    turns = -(-min(tiling.blocks for tiling in tilings) // config.BLOCKS_PER_TURN) if sources.tables else 1
    shares = [-(-tiling.blocks // turns) for tiling in tilings]

    def is_staged(x: Any, tiling: Tiling) -> bool:
        return config.is_staged(tiling, rotation, x.shape[-1], x.dtype.itemsize, tuning)

    def rotate_block(x: Any, angles: Angles, out: Any, number: Any, tiling: Tiling) -> None:
        block, staged, pieces = Block(number, tiling), is_staged(x, tiling), []
        width, itemsize, load, kept = x.shape[-1], x.dtype.itemsize, block.loader(x), rotation.kept_start()

        def make_tile(channels: int, widest: int) -> Tile:
            tile = tile_type(interpret).spread(tiling, channels, widest)
            return tile.for_shared_memory(itemsize) if staged else tile

        for first, size in config.pair_runs(rotation.pairs, itemsize, staged):
            tile = make_tile(size, pairs_per_vector(rotation, width, itemsize, tuning))
            pieces += rotate_run(load, width, angles, block.tokens, tile, first)
        for first, size in runs(width - 2 * rotation.pairs):
            tile = make_tile(size, math.gcd(16 // itemsize, width, kept))
            pieces.append(Piece(tile, kept + first, load(tile, kept + first)))
        (_store_staged if staged else Block.store)(block, out, pieces)

    def rope_rotate(number: Any, members: Any, frequencies: Any, *outs: Any) -> None:
        turn, slot = divide(number, sum(shares))
        for (x, sources), out, tiling, share in zip(members, outs, tilings, shares, strict=True):
            block = turn * share + slot
            pl.when((slot >= 0) & (slot < share) & (block < tiling.blocks))(
                functools.partial(rotate_block, x, Angles(rotation, sources, frequencies), out, block, tiling)
            )
            slot -= share

    def result(x: Any, tiling: Tiling) -> tuple[Sequence[int], Any]:
        (*outer, run), width = tiling.shape, x.shape[-1]
        return (*outer, *((1, run * width) if is_staged(x, tiling) else (run, width))), x.dtype

    members = [(merged(x, tiling), merged_sources(sources, tiling)) for x, tiling in zip(xs, tilings, strict=True)]
    types = list(map(result, xs, tilings))
    outs = launch.run(rope_rotate, (members, angles.frequencies), types, turns * sum(shares), interpret)
    return [out.reshape(x.shape) for x, out in zip(xs, outs, strict=True)]


def _store_staged(block: Block, ref: Any, pieces: Sequence[Piece]) -> None:
    """Through shared memory, from where whole runs of heads go out at once. `ref` has one long head."""
    (rows, run), like = block.tiling.block, pieces[0].tile
    width = sum(piece.tile.channels for piece in pieces)
    flat = dataclasses.replace(block.tiling, block=(rows, 1))

    def through(shared: Any) -> None:
        for tile, first, value in pieces:
            tile.store(shared.at[:, :, jax.ds(first, tile.channels)], value)
        like.barrier()
        for first, size in runs(run * width):
            tile = like.spread(flat, size, 16 // ref.dtype.itemsize)
            value = tile.load_joined(shared, first)
            tile.store(ref.at[(*block.at[:-1], slice(None), jax.ds(block.at[-1].start * width + first, size))], value)

    pl.run_scoped(through, plgpu.SMEM((rows, run, width), ref.dtype))
