"""MLA's split of keys and values, with the rotation of the key that all heads share, and the reverse copy."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_rope._device import angles as _maths
from jax_rope._device import factors, tiling
from jax_rope._device import indexing as walk
from jax_rope._device.angles import Frequencies
from jax_rope._device.intrinsics import Tile, tile_type
from jax_rope._runtime import launch
from jax_rope._runtime.sources import Sources
from shared_specs._rotation import Rotation


def _moved(
    block: walk.Block, source: Any, target: Any, firsts: tuple[int, int], count: int, interpret: bool
) -> list[walk.Piece]:
    """`firsts` holds the first channel in the source and in the target."""
    widest = math.gcd(16 // source.dtype.itemsize, source.shape[-1], target.shape[-1], *firsts)
    tiles = [(tile_type(interpret).spread(block.tiling, size, widest), done) for done, size in tiling.runs(count)]
    return [walk.Piece(tile, firsts[1] + done, block.loader(source)(tile, firsts[0] + done)) for tile, done in tiles]


def split(
    kv: jax.Array,
    k_rope: jax.Array,
    sources: Sources,
    table: Frequencies,
    rotation: Rotation,
    v_dim: int,
    interpret: bool,
) -> list[jax.Array]:
    plain, itemsize, tokens = kv.shape[-1] - v_dim, kv.dtype.itemsize, k_rope.shape[:-1]
    widths = (plain + k_rope.shape[-1], v_dim)
    cut = tiling.choose_tiling((*kv.shape[:-1], sum(widths)), tokens, itemsize, False, tiling.SPLIT)
    read, write = walk.pairs(rotation, k_rope.shape[-1])[0], walk.pairs(rotation, widths[0])[1]
    widest = min(
        tiling.pairs_per_vector(rotation, each, itemsize, tiling.SPLIT) for each in (widths[0], 2 * read.pairs)
    )

    def rope_split_kv(number: Any, kv: Any, k_rope: Any, sources: Sources, table: Frequencies, *outs: Any) -> None:
        block = walk.Block(number, cut)

        def shared(tile: Tile, first: int) -> jax.Array:
            return tile.load_along(k_rope.at[(*block.tokens, pl.ds(first, tile.channels))], cut.token_dim, 2)

        keys = _moved(block, kv, outs[0], (0, 0), plain, interpret)
        values = _moved(block, kv, outs[1], (plain, 0), v_dim, interpret)
        for first, size in tiling.runs(rotation.pairs):
            tile = tile_type(interpret).spread(cut, size, widest)
            found = factors.find(sources, table, block.tokens, first, tile, rotation, kv.dtype)
            keys += write.place(tile, first, *_maths.rotate_pairs(*read.load(shared, tile, first), *found))
        block.store(outs[0], keys)
        block.store(outs[1], values)

    sources = walk.merged_sources(sources.map(lambda part: jnp.broadcast_to(part, (len(part), *tokens))), cut)
    operands = walk.merged(kv, cut), k_rope.reshape(*cut.position_shape, -1), sources, table
    outs = launch.run(
        rope_split_kv, operands, [((*cut.shape, size), kv.dtype) for size in widths], cut.blocks, interpret
    )
    return [out.reshape(*kv.shape[:-1], out.shape[-1]) for out in outs]


def join(keys: jax.Array, values: jax.Array, plain: int, interpret: bool) -> list[jax.Array]:
    """The first `plain` channels of each key, and then its value."""
    rows, width = math.prod(keys.shape[:-1]), plain + values.shape[-1]
    cut = tiling.choose_tiling((rows, width), (rows,), keys.dtype.itemsize, False, tiling.JOIN)

    def rope_join_kv(number: Any, keys: Any, values: Any, out: Any) -> None:
        block = walk.Block(number, cut)
        pieces = _moved(block, keys, out, (0, 0), plain, interpret)
        block.store(out, pieces + _moved(block, values, out, (0, plain), width - plain, interpret))

    operands = walk.merged(keys, cut), walk.merged(values, cut)
    (out,) = launch.run(rope_join_kv, operands, [((*cut.shape, width), keys.dtype)], cut.blocks, interpret)
    return [out.reshape(*keys.shape[:-1], width)]
