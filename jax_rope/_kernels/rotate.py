"""The rotation kernel. Data goes straight from global memory to registers and back."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_rope import _compat, _maths
from jax_rope._kernels import factors
from jax_rope._kernels.registers import InterpretedTile, Tile
from jax_rope._kernels.tiling import Tiling, Tuning, choose_tiling, pairs_per_vector, runs
from jax_rope._maths import Frequencies
from jax_rope._sources import Sources
from shared_specs._rotation import Rotation

_COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True,  # Angles are within one turn, where the hardware's sine is accurate.
    unsafe_no_auto_barriers=True,  # No memory is both read and written.
    lowering_semantics=plgpu.LoweringSemantics.Lane,  # Layout inference finds no solution for narrow tiles.
)


_BLOCKS_PER_TURN = 32  # of the smallest member. Rounding the others' shares up then idles few blocks.


def _divmod(index: Any, size: int) -> tuple[Any, Any]:
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def _block_indices(rest: Any, tiling: Tiling) -> list[Any]:
    """This block's index into each dimension of x but the channels. A flat grid has no 65,535 limit."""
    at: list[Any] = []
    for blocks in reversed(tiling.grid):
        rest, index = _divmod(rest, blocks)
        at.insert(0, index)
    # There are no masked accesses, so a short last block moves back and repeats some of its neighbour's work.
    for dim, block in zip((-2, -1), tiling.block, strict=True):
        at[dim] = pl.ds(lax.min(at[dim] * block, jnp.int32(tiling.shape[dim] - block)), block)
    return at


def _rotate_block(
    x: Any,
    sources: Sources,
    table: Frequencies,
    out: Any,
    block: Any,
    rotation: Rotation,
    tiling: Tiling,
    tuning: Tuning,
    interpret: bool,
) -> None:
    at = _block_indices(block, tiling)
    tokens = [index for index, varies in zip(at, tiling.varies, strict=True) if varies]
    width, itemsize = x.shape[-1], x.dtype.itemsize
    start, kept_start = rotation.start(width), rotation.kept_start()
    make_tile = (InterpretedTile if interpret else Tile).spread
    stores = []

    def window(ref: Any, first: int, size: int) -> Any:
        return ref.at[(*at, pl.ds(first, size))]

    per_vector = pairs_per_vector(rotation, width, itemsize, tuning)
    for first, size in runs(rotation.pairs):
        tile = make_tile(tiling, size, per_vector)
        adjacent, halves = start + 2 * first, (start + first, start + first + rotation.pairs)
        if rotation.reads_adjacent:
            u, v = tile.deinterleave(tile.doubled.load(window(x, adjacent, 2 * size)))
        else:
            u, v = (tile.load(window(x, half, size)) for half in halves)
        u, v = _maths.rotate_pairs(u, v, *factors.find(sources, table, tokens, first, tile, rotation, x.dtype))
        if rotation.writes_adjacent:
            stores.append((tile.doubled, adjacent, tile.interleave(u, v)))
        else:
            stores += [(tile, halves[0], u), (tile, halves[1], v)]

    for first, size in runs(width - 2 * rotation.pairs):
        tile = make_tile(tiling, size, math.gcd(16 // itemsize, width, kept_start))
        stores.append((tile, kept_start + first, tile.load(window(x, kept_start + first, size))))

    # Storing last puts every load in flight at once: the compiler cannot move a load above a store.
    for tile, first, value in stores:
        tile.store(window(out, first, tile.channels), value)


def rotate(
    xs: Sequence[jax.Array],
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
        return list(xs)
    picks_rows = bool(sources.tables and sources.positions)
    tilings = [choose_tiling(x.shape, sources.token_shape, x.dtype.itemsize, picks_rows, tuning) for x in members]
    merged = [_merged(x, sources, tiling) for x, tiling in zip(members, tilings, strict=True)]
    operands, structure = jax.tree.flatten((merged, table))
    # The members take turns, so a table's rows are still in the cache when the next one needs them.
    turns = max(1, min(tiling.blocks for tiling in tilings) // _BLOCKS_PER_TURN)
    shares = [-(-tiling.blocks // turns) for tiling in tilings]

    def rope_rotate(*refs: Any) -> None:
        inputs, table = jax.tree.unflatten(structure, refs[: len(operands)])
        turn, slot = _divmod(lax.axis_index("block"), sum(shares))
        for (x, sources), out, tiling, share in zip(inputs, refs[len(operands) :], tilings, shares, strict=True):
            block = turn * share + slot
            pl.when((slot >= 0) & (slot < share) & (block < tiling.blocks))(
                functools.partial(_rotate_block, x, sources, table, out, block, rotation, tiling, tuning, interpret)
            )
            slot -= share

    outs = plgpu.kernel(
        rope_rotate,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in merged],
        grid=(turns * sum(shares),),
        grid_names=("block",),
        compiler_params=_COMPILER_PARAMS,
        interpret=_compat.interpreter_params() if interpret else None,
    )(*map(jnp.asarray, operands))
    remaining = iter(outs)
    return [next(remaining).reshape(x.shape) if x.size else x for x in xs]


def _merged(x: jax.Array, sources: Sources, tiling: Tiling) -> tuple[jax.Array, Sources]:
    sources = sources.map(lambda part: part.reshape(-1, *tiling.position_shape, *part.shape[x.ndim :]))
    return x.reshape(*tiling.shape, x.shape[-1]), sources
