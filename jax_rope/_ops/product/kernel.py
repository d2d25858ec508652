"""The product, with the bias and each member's steps, or with a rotation and MXFP8."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_rope._device import gemm, quantize, scatter, steps
from jax_rope._device.angles import Angles
from jax_rope._device.indexing import divide
from jax_rope._device.intrinsics import tile_type
from jax_rope._device.parts import HeadParts
from jax_rope._device.rotate import rotate_run
from jax_rope._device.tiling import Tuning
from jax_rope._ops.product import tray
from jax_rope._ops.product.tray import Spot
from shared_specs._members import Members
from shared_specs._ops import blocked_scales
from shared_specs._ops import gemm as gemm_rules
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.gemm import Share
from shared_specs._ops.mxfp8 import BLOCK

_GROUP = 8  # tokens
_CHUNK = 4096  # values, which is 32 for each thread


def project(
    members: Members,
    x: jax.Array,
    weights: Sequence[jax.Array],
    bias: jax.Array | None,
    gains: Sequence[Any],
    angles: Angles,
    kept: Sequence[int],
    interpret: bool,
) -> list[jax.Array]:
    """Each member as `[tokens, channels]`, and then the products of the weights that are `kept`.

    `members` have their windows in the weights side by side. A kept product holds only those whose gradient needs it.
    """
    tokens, columns, dtype = x.size // x.shape[-1], sum(map(len, weights)), x.dtype
    piece = gemm_rules.piece_width(members, angles.rotation, is_quantised=False)
    tiling = tray.chunks(min(_CHUNK // (_GROUP * piece), 16), _GROUP)

    def finish_share(tile: gemm.Finished, share: Share, bias: Any, gains: Any, angles: Angles, *outs: Any) -> None:
        heads = HeadParts(share.steps, piece, angles, tiling, dtype.itemsize, Tuning(), interpret)
        weight = share.member if len(weights) > 1 else 0

        def store(out: Any, spot: Spot, first: Any, parts: Any, pairs: Any) -> None:
            for each in heads.pieces(parts, pairs, dtype):
                tray.store(out, spot, first + each.first, each.tile, each.value)

        def work(gain: Any, spot: Spot, by_token: Any) -> None:
            parts = heads.load(spot.load, heads.read)
            if bias is not None:  # Rounded again, as it is when JAX adds it.
                added: Any = heads.load_weight(bias.at[jax.ds(pl.multiple_of(spot.column, 8), piece)], heads.read)
                parts = [(a + b).astype(dtype).astype(jnp.float32) for a, b in zip(parts, added, strict=True)]
            if kept and share.steps.needs_source:
                raw, first = outs[len(members) + kept.index(weight)], sum(map(len, weights[:weight]))
                store(raw, spot, spot.column - first, parts, heads.read)
            parts = steps.forward(heads, share.steps, parts, gain, *by_token)
            store(outs[share.member], spot, spot.channel, parts, heads.written)

        def by_token(tokens: Any) -> Any:
            return heads.cos_sin(angles, tokens), heads.factors(angles, tokens)

        @tray.if_it_has(tile, share, piece)
        def _() -> None:
            gain = heads.load_weight(gains[share.member], heads.read)
            tray.visit(tile, share, piece, tiling, by_token, functools.partial(work, gain))

    def finish(tile: gemm.Finished, *refs: Any) -> None:
        for share in gemm_rules.shares(members, angles.rotation, piece):
            finish_share(tile, share, *refs)

    x, angles = tray.in_groups(x, angles, _GROUP)
    channels = [member.channels(columns) for member in members]
    types = [((len(x) // _GROUP, _GROUP, count), dtype) for count in channels + [len(weights[at]) for at in kept]]
    outs = gemm.product(x, weights, finish, (bias, gains, angles), types, _GROUP, 8, interpret)
    return [jax.lax.collapse(out, 0, 2)[:tokens] for out in outs]


def project_to_mxfp8(
    members: Members, x: jax.Array, weight: jax.Array, angles: Angles, which: str, blocked: bool, interpret: bool
) -> list[jax.Array]:
    """The codes of one member as `[tokens, channels]`, and its scales, for each direction in `which`.

    For columnwise blocks, the tokens come in whole blocks. Where scales are `blocked`, they need no padding.
    """
    tokens, rotation = x.size // x.shape[-1], angles.rotation
    group = _GROUP if which == "rowwise" else BLOCK  # A columnwise block stays within one warp.
    x, angles = tray.in_groups(x, angles, group)
    shape, axes, piece = (len(x), len(weight)), mxfp8_rules.block_axes(which, 2, 0), 2 * rotation.pairs
    tiling = tray.chunks(8 if which == "rowwise" else 4, group)
    tile = tile_type(interpret)(tiling, BLOCK, per_vector=8, lanes=4, warps_along=0)
    paired = tile.halved if rotation.writes_adjacent else tile

    def store_scales(scales: Any, spot: Spot, first: Any, scale: jax.Array, axis: int) -> None:
        dims, groups = (0, 1) if axis else (0, 2), spot.tokens[0]
        if blocked:
            down, across = scatter.indices(scale.shape, tile.along(dims), interpret)
            down += groups.start
            row, block = (down * group + across, divide(first, BLOCK)[0]) if axis else (first + across, down)
            offsets = blocked_scales.offset(row, block, blocked_scales.grid(shape, 0, axis)[1])
            scatter.store(scales, offsets, scale, tile.along(dims), interpret)
        else:
            at = (*spot.tokens, divide(first, BLOCK)[0]) if axis else (groups, jax.ds(first, BLOCK))
            tile.store(scales.at[at], scale, dims)

    def work(share: Share, angles: Angles, outs: Sequence[Any], spot: Spot, _: None) -> None:
        blocks = []
        for first in range(0, rotation.pairs, paired.channels) if share.steps.rotates else ():
            blocks += [each[1:] for each in rotate_run(spot.load, piece, angles, spot.tokens, paired, first)]
        blocks = blocks or [(first, spot.load(tile, first)) for first in range(0, piece, BLOCK)]
        for first, value in blocks:
            for axis, codes, scales in zip(axes, outs[::2], outs[1::2], strict=True):
                found, scale = quantize.blocks(tile, value, 1 + axis, interpret)
                tray.store(codes, spot, spot.channel + first, tile, found)
                store_scales(scales, spot, spot.channel + first, scale, axis)

    def finish(finished: gemm.Finished, angles: Angles, *outs: Any) -> None:
        for share in gemm_rules.shares(members, rotation, piece):
            each = functools.partial(work, share, angles, outs)
            tray.visit(finished, share, piece, tiling, lambda _: None, each)

    types: list[Any] = []
    for axis in axes:
        plain = (len(x) // group, group, len(weight) // BLOCK) if axis else mxfp8_rules.scales_shape(shape, 0)
        scales = (blocked_scales.size(*blocked_scales.grid(shape, 0, axis)),) if blocked else plain
        types += ((len(x) // group, group, len(weight)), quantize.CODE), (scales, jnp.uint8)
    vector = paired.doubled.per_vector if rotation.reads_adjacent else tile.per_vector
    outs = gemm.product(x, [weight], finish, (angles,), types, group, vector, interpret)
    outs = [jax.lax.collapse(out, 0, 2) if out.ndim == 3 else out for out in outs]
    return [out if out.ndim == 1 else out[: len(out) * tokens // len(x)] for out in outs]
