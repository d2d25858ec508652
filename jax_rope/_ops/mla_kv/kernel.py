"""MLA's split of keys and values, with the rotation of the key that all heads share, and the reverse copy."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device.angles import Angles
from jax_rope._device.copying import moved
from jax_rope._device.indexing import Block, merged, merged_sources
from jax_rope._device.intrinsics import Tile, tile_type
from jax_rope._device.rotate import Pairs, pairs_per_vector, rotate_pairs
from jax_rope._device.tiling import choose_tiling, runs
from jax_rope._ops.mla_kv import config
from jax_rope._runtime import launch


def split(kv: jax.Array, k_rope: jax.Array, angles: Angles, v_dim: int, interpret: bool) -> tuple[jax.Array, jax.Array]:
    plain, itemsize, tokens, rotation = kv.shape[-1] - v_dim, kv.dtype.itemsize, k_rope.shape[:-1], angles.rotation
    key_dim = plain + k_rope.shape[-1]
    read, write = Pairs.read(rotation, k_rope.shape[-1]), Pairs.written(rotation, key_dim)
    cut = choose_tiling((*kv.shape[:-1], key_dim + v_dim), tokens, itemsize, angles.sources.picks_rows, config.SPLIT)
    widest = min(pairs_per_vector(rotation, width, itemsize, config.SPLIT) for width in (key_dim, k_rope.shape[-1]))

    def rope_split_kv(number: Any, kv: Any, k_rope: Any, angles: Angles, key: Any, value: Any) -> None:
        block = Block(number, cut)

        def shared(tile: Tile, first: int) -> jax.Array:
            return tile.load_along(k_rope.at[(*block.tokens, jax.ds(first, tile.channels))], cut.token_dim, 2)

        keys = moved(block, kv, key, (0, 0), plain, interpret)
        values = moved(block, kv, value, (plain, 0), v_dim, interpret)
        for first, size in runs(rotation.pairs):
            tile = tile_type(interpret).spread(cut, size, widest)
            cos, sin = angles.load(block.tokens, tile, first)
            keys += write.place(tile, first, *rotate_pairs(*read.load(shared, tile, first), cos, sin))
        block.store(key, keys)
        block.store(value, values)

    sources = angles.sources.map(lambda part: jnp.broadcast_to(part, (len(part), *tokens, *part.shape[kv.ndim :])))
    sources = merged_sources(sources, cut)
    operands = merged(kv, cut), k_rope.reshape(*cut.position_shape, -1), angles.with_sources(sources)
    types = [((*cut.shape, width), kv.dtype) for width in (key_dim, v_dim)]
    key, value = launch.run(rope_split_kv, operands, types, cut.blocks, interpret)
    return key.reshape(*kv.shape[:-1], -1), value.reshape(*kv.shape[:-1], -1)


def join(keys: jax.Array, values: jax.Array, plain: int, interpret: bool) -> jax.Array:
    """The first `plain` channels of each key, and then its value."""
    rows, width = math.prod(keys.shape[:-1]), plain + values.shape[-1]
    cut = choose_tiling((rows, width), (rows,), keys.dtype.itemsize, False, config.JOIN)

    def rope_split_kv_backward(number: Any, keys: Any, values: Any, out: Any) -> None:
        block = Block(number, cut)
        pieces = moved(block, keys, out, (0, 0), plain, interpret)
        block.store(out, pieces + moved(block, values, out, (0, plain), width - plain, interpret))

    operands = merged(keys, cut), merged(values, cut)
    (out,) = launch.run(rope_split_kv_backward, operands, [((*cut.shape, width), keys.dtype)], cut.blocks, interpret)
    return out.reshape(*keys.shape[:-1], width)
