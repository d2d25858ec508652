"""MLA's query projection: a product, with the rotation and the quantisation as its epilogue."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device import gemm, quantize, scatter
from jax_rope._device.angles import Angles
from jax_rope._device.indexing import divide
from jax_rope._device.intrinsics import Tile
from shared_specs._members import Window
from shared_specs._ops import blocked_scales
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK

_BAND = 16


def project(
    x: jax.Array, weight: jax.Array, angles: Angles, which: str | None, blocked: bool, interpret: bool
) -> list[jax.Array]:
    """The query as `[tokens, channels]`, or the codes and the scales of each direction in `which`.

    For columnwise blocks, the tokens come in whole blocks. Where scales are `blocked`, `gemm.padded` adds no tokens.
    """
    (heads, width, depth), tokens = weight.shape, x.size // x.shape[-1]
    x, angles = gemm.padded(x, angles)
    shape, axes = (len(x), heads * width), mxfp8_rules.block_axes(which, 2, 0) if which else []

    def quantised(tile: gemm.Finished, value: jax.Array, column: Any, axis: int, scales: Any) -> jax.Array:
        """The codes of one block's channels. Its scales are stored."""
        fragment, magnitudes, first = tile.fragment.resized(BLOCK), quantize.magnitude(value), tile.tokens.start
        spread: Callable[[jax.Array], jax.Array]
        holder: Tile
        if axis:
            scale, spread = quantize.scale(magnitudes.max(1)), functools.partial(fragment.repeat, dims=[0])
            holder, dims, at = fragment, [0], (tile.tokens, divide(column, BLOCK)[0])
        else:
            scale, spread = quantize.scale(fragment.block_maxima(magnitudes, tile.shared)), fragment.per_block
            holder, dims, at = fragment.blocks, [0, 2], (jax.ds(divide(first, BLOCK)[0], 2), jax.ds(column, BLOCK))
        if blocked:
            layout, columns = holder.along(dims), blocked_scales.grid(shape, 0, axis)[1]
            index = scatter.indices(scale.shape, layout, interpret)
            row, block = (first + index[0], at[1]) if axis else (column + index[1], at[0].start + index[0])
            scatter.store(
                scales, blocked_scales.offset(row, block, columns), scale.astype(jnp.uint8), layout, interpret
            )
        else:
            holder.store(scales.at[at], scale.astype(jnp.uint8), dims)
        return quantize.codes(value, scale, spread, interpret)

    def epilogue(_: int, tile: gemm.Finished, angles: Angles, *outs: Any) -> None:
        for head, value in zip(tile.heads, tile.rotated(tile.values, angles), strict=True):
            if not which:
                tile.store(outs[0], head * width, value)
            for axis, codes, scales in zip(axes, outs[::2], outs[1::2], strict=False):
                for first in range(0, width, gemm.STORED):
                    starts = range(first, first + gemm.STORED, BLOCK)
                    found = [
                        quantised(tile, value[:, at : at + BLOCK], head * width + at, axis, scales) for at in starts
                    ]
                    tile.store(codes, head * width + first, tile.fragment.side_by_side(found))

    types: list[Any] = [] if which else [(shape, x.dtype)]
    for axis in axes:
        flat = (blocked_scales.size(*blocked_scales.grid(shape, 0, axis)),)
        types += (shape, quantize.CODE), (flat if blocked else mxfp8_rules.scales_shape(shape, axis), jnp.uint8)
    parts, weights = [gemm.Part(0, heads, Window(0, 1, 1))], [weight.reshape(-1, depth)]
    outs = gemm.product("rope_project_q", x, weights, parts, width, epilogue, (angles,), types, _BAND, interpret)
    return [out if out.ndim == 1 else out[: len(out) * tokens // len(x)] for out in outs]
