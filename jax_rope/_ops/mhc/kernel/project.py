"""The streams' projection and mean square in one pass, which may first mix the streams."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rope._device import mma, reduce
from jax_rope._device.indexing import indices, span
from jax_rope._device.mma import bfloat16_parts
from jax_rope._ops.mhc import config
from jax_rope._ops.mhc.kernel import rows
from jax_rope._ops.mhc.kernel.rows import RUN
from jax_rope._runtime import launch
from shared_specs._ops.mhc import Tree


def forward(x: jax.Array, weight: jax.Array, mixing: Any, interpret: bool) -> tuple[jax.Array, jax.Array | None]:
    """The statistics, and any mixed streams. `mixing` holds the `matrix`, `spread` and `line` of `op.mixing.Pass`."""
    shape, (logits, channels) = x.shape, weight.shape
    n, tuning = (shape[-2], config.MIX_AND_PROJECT) if mixing else (1, config.PROJECT)
    x = rows.streams(x, n, channels // n)
    tokens, runs, groups = len(x), x.shape[-1] // RUN, -(-logits // RUN)
    block = rows.block(tokens, tuning.tokens)
    down, tile = -(-tokens // block), rows.tile(block, RUN, 8, 4, interpret)
    per_chunk = math.gcd(runs, max(1, config.CHUNK // RUN // (1 << (n - 1).bit_length())))
    at_once = math.gcd(per_chunk, tuning.runs if groups == 1 else 1)
    tree = Tree.of(runs // per_chunk, down, tuning.blocks)

    def mhc_project(number: Any, x: Any, weights: Sequence[Any], mixing: Any, *outs: Any) -> None:
        row, part = indices(number, (down, tree.partials))
        at, shared = span(row, block, tokens), outs[-1]
        if mixing:
            line, matrix, spread = mixing[0], *(rows.numbers(tile, each, at) for each in mixing[1:])

        def step(first: Any, sums: list[jax.Array]) -> list[jax.Array]:
            *totals, squares = sums
            loaded = [rows.load(tile, x, at, first + run) for run in range(at_once)]
            if mixing:
                lines = [rows.load(tile, line, at, first + run)[0] for run in range(at_once)]
            blocks = {
                (run, j, group, which): weights[which].at[group, j * runs + first + run]
                for run, j, group, which in np.ndindex(shared.shape[:4])
            }
            mma.staged(tile, blocks, shared)
            if mixing:
                loaded = [rows.mixed(xs, matrix, each, spread) for xs, each in zip(loaded, lines, strict=True)]
            for run, xs in enumerate(loaded):
                for j, value in enumerate(xs):
                    for group in range(groups):
                        right = [mma.load(tile, shared.at[run, j, group, which]) for which in range(len(weights))]
                        totals[group] = mma.dot(tile, bfloat16_parts(value), right, totals[group])
                    squares += jnp.square(value.astype(jnp.float32))
            for run, xs in enumerate(loaded if mixing else ()):
                rows.store(tile, outs[2], at, first + run, xs)
            return [*totals, squares]

        def chunk(index: Any, sums: list[jax.Array]) -> list[jax.Array]:
            found = [tile.zeros()] * (groups + 1)
            for done in range(0, per_chunk, at_once):
                found = step(index * per_chunk + done, found)
            return [total + each for total, each in zip(sums, [*found[:-1], found[-1].sum(2)], strict=True)]

        first, zeros = part * tree.per_program, [*[tile.zeros()] * groups, tile.zeros().sum(2)]
        *totals, squares = lax.fori_loop(first, lax.min(first + tree.per_program, jnp.int32(tree.chunks)), chunk, zeros)
        for group, total in enumerate(totals):
            tile.store(outs[0].at[part, at, :, jax.ds(group * RUN, RUN)], total)
        tile.store(outs[1].at[part, at], squares, (0, 1))

    types: list[Any] = [((tree.partials, tokens, 1, *row), jnp.float32) for row in ([groups * RUN], [])]
    weights = bfloat16_parts(mma.arranged(rows.by_stream(weight, n)))
    if mixing:
        types.append((x.shape, x.dtype))
        maps = [each.reshape(tokens, -1) for each in (mixing.matrix, mixing.spread)]
        mixing = rows.streams(mixing.line, 1, shape[-1]), *maps
    scratch = [mma.scratch(at_once, n, groups, len(weights))]
    totals, squares, *mixed = launch.run(
        mhc_project, (x, weights, mixing), types, down * tree.partials, interpret, scratch_types=scratch
    )
    projection, squares = _added_up(totals[:, :, 0, :logits], tree), _added_up(squares, tree)
    statistics = jnp.concatenate([projection, squares * (1 / channels)], -1).reshape(*shape[:-2], logits + 1)
    return statistics, rows.restored(mixed[0], shape, 2) if mixed else None


def _added_up(partials: jax.Array, tree: Tree) -> jax.Array:
    """XLA keeps the order of additions that are written out, and not that of a `sum`."""
    size = tree.partials_per_group
    return reduce.total(reduce.total(partials[first : first + size]) for first in range(0, len(partials), size))
