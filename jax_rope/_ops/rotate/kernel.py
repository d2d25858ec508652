"""The rotation kernel. Data goes straight from global memory to registers and back."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_rope._device import jobs
from jax_rope._device.angles import Angles
from jax_rope._device.indexing import Block, Piece, merged, merged_sources
from jax_rope._device.intrinsics import Tile, tile_type
from jax_rope._device.jobs import Job
from jax_rope._device.rotate import pairs_per_vector, rotate_run
from jax_rope._device.tiling import choose_tiling, runs
from jax_rope._ops.rotate import config
from jax_rope._runtime.slices import Heads, window_of
from shared_specs._members import Window


def rotate(xs: Sequence[Heads], angles: Angles, interpret: bool) -> list[jax.Array]:
    """Rotates all of `xs` in one launch."""
    work = [job(x, angles, interpret) for x in xs]
    outs = jobs.run("rope_rotate", work, bool(angles.sources.tables), interpret)
    return [out.reshape(x.shape) for x, (out,) in zip(xs, outs, strict=True)]


def job(x: Heads, angles: Angles, interpret: bool, written: Window | None = None) -> Job:
    """`written` is the result's window, if that is part of a packed array."""
    rotation, sources, width, itemsize = angles.rotation, angles.sources, x.shape[-1], x.dtype.itemsize
    tuning, kept = config.tuning(rotation), rotation.kept_start()
    tiling = choose_tiling(x.shape, sources.token_shape, itemsize, sources.picks_rows, tuning, written or window_of(x))
    staged = not written and config.is_staged(tiling, rotation, width, itemsize, tuning)

    def make_tile(channels: int, widest: int) -> Tile:
        tile = tile_type(interpret).spread(tiling, channels, widest)
        return tile.for_shared_memory(itemsize) if staged else tile

    def rotate_block(number: Any, x: Any, angles: Angles, out: Any) -> None:
        block, pieces = Block(number, tiling), []
        load = block.loader(x)
        for first, size in config.pair_runs(rotation.pairs, itemsize, staged):
            tile = make_tile(size, pairs_per_vector(rotation, width, itemsize, tuning))
            pieces += rotate_run(load, width, angles, block.tokens, tile, first)
        for first, size in runs(width - 2 * rotation.pairs):
            tile = make_tile(size, math.gcd(16 // itemsize, width, kept))
            pieces.append(Piece(tile, kept + first, load(tile, kept + first)))
        (_store_staged if staged else Block.store)(block, out, pieces)

    *outer, run = tiling.shape
    operands = merged(x, tiling), angles.with_sources(merged_sources(sources, tiling))
    return Job(
        rotate_block, tiling.blocks, operands, [((*outer, *((1, run * width) if staged else (run, width))), x.dtype)]
    )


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
