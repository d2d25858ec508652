"""MXFP8 quantisation, after a rotation if there is one."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_rope._device import angles as _maths
from jax_rope._device import factors, tiling
from jax_rope._device import indexing as walk
from jax_rope._device import quantize as _scales
from jax_rope._device.angles import Frequencies
from jax_rope._device.intrinsics import tile_type
from jax_rope._runtime import launch
from jax_rope._runtime.sources import Sources
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK
from shared_specs._rotation import Rotation

Angles = tuple[Sources, Frequencies]


def _power_below(value: int) -> int:
    return 1 << value.bit_length() - 1


def quantize(
    x: jax.Array, angles: Angles | None, rotation: Rotation | None, layout: str, which: str, interpret: bool
) -> list[jax.Array]:
    """`layout` has a batch. The tokens, the width and the pairs come in whole blocks."""
    sizes, token_axis, width = dict(zip(layout, x.shape, strict=True)), layout.index("s"), x.shape[-1]
    rows = {"s": min(BLOCK, _power_below(sizes["s"]))}
    rows["h"] = min(_power_below(sizes["h"]), tiling.QUANTIZE_ROWS // rows["s"])
    order = [letter for letter in layout if letter in rows]
    cut = tiling.Tiling((0, 0), (order[0] == "s", order[1] == "s"), (rows[order[0]], rows[order[1]]))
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
        index = dict(zip(layout, walk.indices(number, grid), strict=True))
        at = {**index, **{letter: walk.span(index[letter], rows[letter], sizes[letter]) for letter in rows}}

        def window(ref: Any, **others: Any) -> Any:
            return ref.at[tuple({**at, **others}[letter] for letter in layout)]

        def load(tile: Any, first: Any) -> jax.Array:
            return tile.load(window(x, d=pl.ds(first, tile.channels))).astype(jnp.float32)

        def store(first: Any, value: jax.Array) -> None:
            channels = pl.ds(first, BLOCK)
            for axis, codes, scales in zip(axes, outs[::2], outs[1::2], strict=True):
                dim = cut.token_dim if axis == token_axis else 2
                others = [each for each in range(3) if each != dim]
                scale = _scales.scale(_scales.magnitude(value).max(dim))
                found = _scales.codes(value, scale, functools.partial(tile.repeat, dims=others), interpret)
                tile.store(window(codes, d=channels), found)
                place = {"d": walk.divide(first, BLOCK)[0]} if dim == 2 else {"d": channels, "s": index["s"]}
                tile.store(window(scales, **place), scale.astype(jnp.uint8), others)

        def rotated(rotation: Rotation) -> None:
            (read, write), first = walk.pairs(rotation, width), (index["d"] - plain) * paired.channels
            u, v = read.load(load, paired, first)
            tokens = [at["b"] if angles[0].token_shape[0] > 1 else 0, at["s"]]
            found = factors.find(*angles, tokens, first, paired, rotation, jnp.float32)
            for piece in write.place(paired, first, *_maths.rotate_pairs(u, v, *found)):
                store(piece.first, piece.value)

        pl.when(index["d"] < plain)(lambda: store(index["d"] * BLOCK, load(tile, index["d"] * BLOCK)))
        if rotation:
            pl.when(index["d"] >= plain)(lambda: rotated(rotation))

    if angles:  # as [axes, batch, tokens]
        moved = [1 + layout.index(letter) for letter in "bsh"]
        angles = angles[0].map(lambda part: part.transpose(0, *moved)[..., 0]), angles[1]
    outs = [
        each
        for axis in axes
        for each in ((x.shape, _scales.CODE), (mxfp8_rules.scales_shape(x.shape, axis), jnp.uint8))
    ]
    return launch.run(rope_quantize, (x, angles), outs, math.prod(grid), interpret)


def quantize_matrices(x: jax.Array, which: str, interpret: bool) -> list[jax.Array]:
    """`x` is `[any, tokens, width]`. Each warp takes a run of channels as its head."""
    width = x.shape[-1]
    x = jnp.pad(x, [(0, 0), (0, 0), (0, -width % BLOCK)])
    parts = quantize(x.reshape(*x.shape[:2], -1, BLOCK), None, None, "bshd", which, interpret)
    return [jax.lax.collapse(part, 2)[..., :width] for part in parts]
