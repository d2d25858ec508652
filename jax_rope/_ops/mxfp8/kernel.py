"""The kernel that quantises to MXFP8, after a rotation if there is one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_rope._device import quantize, scatter
from jax_rope._device.angles import Angles
from jax_rope._device.indexing import divide, indices, span
from jax_rope._device.intrinsics import tile_type
from jax_rope._device.rotate import rotate_run
from jax_rope._device.tiling import Tiling
from jax_rope._ops.mxfp8 import config
from jax_rope._runtime import launch
from shared_specs._ops import blocked_scales
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK


def quantize_heads(
    x: jax.Array, angles: Angles | None, layout: str, which: str, blocked: bool, interpret: bool
) -> list[jax.Array]:
    """`layout` has a batch. The tokens, the width and the pairs come in whole blocks.

    The padding of `blocked` scales is left unwritten.
    """
    sizes, token_axis, width = dict(zip(layout, x.shape, strict=True)), layout.index("s"), x.shape[-1]
    rows, rotation = config.block(sizes["s"], sizes["h"]), angles.rotation if angles else None
    order = [letter for letter in layout if letter in rows]
    cut = Tiling((0, 0), (order[0] == "s", order[1] == "s"), (rows[order[0]], rows[order[1]]))
    grid = [-(-sizes[letter] // rows.get(letter, 1)) for letter in layout[:-1]]
    per_vector = 16 // x.dtype.itemsize
    tile = tile_type(interpret)(
        cut, BLOCK, per_vector, BLOCK // per_vector, None if which == "rowwise" else 1 - cut.token_dim
    )
    axes = mxfp8_rules.block_axes(which, x.ndim, token_axis)
    plain = (width - 2 * rotation.pairs if rotation else width) // BLOCK
    paired = tile.halved if rotation and rotation.writes_adjacent else tile
    # A block takes one run of channels, or of pairs. With more, it would need all the registers that a thread can have.
    grid.append(plain + (rotation.pairs // paired.channels if rotation else 0))

    def rope_quantize(number: Any, x: Any, angles: Angles, *outs: Any) -> None:
        index = dict(zip(layout, indices(number, grid), strict=True))
        at = {**index, **{letter: span(index[letter], rows[letter], sizes[letter]) for letter in rows}}

        def window(ref: Any, **others: Any) -> Any:
            return ref.at[tuple({**at, **others}[letter] for letter in layout)]

        def load(tile: Any, first: Any) -> jax.Array:
            return tile.load(window(x, d=jax.ds(first, tile.channels)))

        def store_blocked(scales: Any, first: Any, scale: jax.Array, dim: int) -> None:
            """`scale` spans all the tile's dimensions but `dim`. Blocked layouts have the tokens before the heads."""
            registers = tile.layout.reduce((dim,))
            down, across = scatter.indices(scale.shape, registers, interpret)
            if dim == 2:
                token, head = at["s"].start + down, at["h"].start + across
                row = at["b"] * sizes["s"] + token if layout == "bshd" else token * sizes["b"] + at["b"]
                column = head * (width // BLOCK) + divide(first, BLOCK)[0]
            else:
                row = (at["h"].start + down) * width + first + across
                column = at["b"] * (sizes["s"] // BLOCK) + index["s"]
            _, columns = blocked_scales.grid(x.shape, token_axis, x.ndim - 1 if dim == 2 else token_axis)
            offsets = blocked_scales.offset(row, column, columns)
            scatter.store(scales, offsets, scale, registers, interpret)

        def store(first: Any, value: jax.Array) -> None:
            channels = jax.ds(first, BLOCK)
            for axis, codes, scales in zip(axes, outs[::2], outs[1::2], strict=True):
                dim = cut.token_dim if axis == token_axis else 2
                others = [each for each in range(3) if each != dim]
                found, scale = quantize.blocks(tile, value, dim, interpret)
                tile.store(window(codes, d=channels), found)
                if blocked:
                    store_blocked(scales, first, scale, dim)
                else:
                    place = {"d": divide(first, BLOCK)[0]} if dim == 2 else {"d": channels, "s": index["s"]}
                    tile.store(window(scales, **place), scale, others)

        def rotated() -> None:
            first = (index["d"] - plain) * paired.channels
            tokens = [at["b"] if angles.sources.token_shape[0] > 1 else 0, at["s"]]
            for piece in rotate_run(load, width, angles, tokens, paired, first):
                store(piece.first, piece.value)

        pl.when(index["d"] < plain)(lambda: store(index["d"] * BLOCK, load(tile, index["d"] * BLOCK)))
        if rotation:
            pl.when(index["d"] >= plain)(rotated)

    if angles:  # as [axes, batch, tokens]
        moved = [1 + layout.index(letter) for letter in "bsh"]
        angles = angles.with_sources(
            angles.sources.map(lambda part: part.transpose(0, *moved, *range(4, part.ndim))[:, :, :, 0])
        )
    outs: list[tuple[tuple[int, ...], Any]] = []
    for axis in axes:
        flat = (blocked_scales.size(*blocked_scales.grid(x.shape, token_axis, axis)),)
        outs += (x.shape, quantize.CODE), (flat if blocked else mxfp8_rules.scales_shape(x.shape, axis), jnp.uint8)
    return launch.run(rope_quantize, (x, angles), outs, math.prod(grid), interpret)


def quantize_matrices(x: jax.Array, which: str, blocked: bool, interpret: bool) -> list[jax.Array]:
    """`x` is `[any, tokens, width]`. Each warp takes a run of channels as its head."""
    width = x.shape[-1]
    x = jnp.pad(x, [(0, 0), (0, 0), (0, -width % BLOCK)])
    parts = quantize_heads(x.reshape(*x.shape[:2], -1, BLOCK), None, "bshd", which, blocked, interpret)
    return [jax.lax.collapse(part, 2)[..., :width] if part.ndim > 1 else part for part in parts]
