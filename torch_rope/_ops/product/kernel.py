"""The product, and what its finishing warps do with a tile."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from shared_specs import _layouts
from shared_specs._members import Members
from shared_specs._ops import blocked_scales
from shared_specs._ops import gemm as gemm_rules
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.gemm import Share
from shared_specs._rotation import Rotation
from torch_rope._device import angles, gemm, indexing, steps
from torch_rope._device.angles import Angles, Turn
from torch_rope._device.gemm import COLUMNS, ROWS, Place
from torch_rope._device.indexing import Strided, Tokens
from torch_rope._device.tiling import Tile
from torch_rope._ops.product import config, pieces
from torch_rope._ops.product.config import Threads
from torch_rope._ops.product.pieces import Blocked, Outs, Spot
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Tensors, mapped


@dataclasses.dataclass(frozen=True)
class _Heads:
    shares: tuple[Share, ...]
    tiles: tuple[Tile, ...]  # a piece of each
    columns: int
    threads: Threads
    turn: Turn
    has_blocked_scales: bool


@gluon.jit
def _owner(column: gl.tensor, AT: gl.constexpr, HEADS: gl.constexpr) -> gl.tuple:
    """Whether a column of the product is in this share; and if so, in which head and channel."""
    SHARE: gl.constexpr = HEADS.shares[AT]
    PIECE: gl.constexpr = HEADS.tiles[
        AT
    ].width  # The compiler must see that a piece is aligned, to store whole vectors.
    column = column.to(gl.uint32)
    offset = column % SHARE.total - SHARE.first  # Before the share, it wraps around.
    head, channel = offset // SHARE.step, offset % SHARE.step
    is_own = (column < HEADS.columns) & (head < SHARE.size) & (channel >= SHARE.low) & (channel < SHARE.high)
    return is_own, column // SHARE.total * SHARE.size + head, channel.to(gl.int32) // PIECE * PIECE


@gluon.jit
def _tokens(run: gl.tensor, first: gl.tensor, counts: gl.tuple, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> Tokens:
    """`COUNT` of a run's tokens, from `first` on."""
    length, inner_size = counts
    within = first + gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))
    token, inner_size = (run * length + within).to(gl.uint32), inner_size.to(gl.uint32)
    outer = token // inner_size
    return Tokens(outer.to(gl.int64), (token - outer * inner_size).to(gl.int64), within < length)


@gluon.jit
def _finish_piece(
    piece: gl.shared_memory_descriptor,
    spot: Spot,
    outs: Outs,
    for_steps: gl.tuple,
    AT: gl.constexpr,
    HEADS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    TILE: gl.constexpr = HEADS.tiles[AT]
    TURN: gl.constexpr = HEADS.turn
    gain, cos_sin, factor = for_steps
    if len(outs.raw) > 0:
        pieces.put(outs.raw, spot.tokens, spot.head, spot.channel, piece.load(LAYOUT))
    parts = steps.forward(pieces.load(piece, TILE, TURN, LAYOUT), gain, cos_sin, factor, TILE)
    if len(outs.heads) > 0:
        pieces.store(outs.heads, spot, parts, TILE, TURN)
    else:
        pieces.store_quantised(outs, spot, parts, piece.dtype, HEADS.has_blocked_scales, TURN)


@gluon.jit
def _finish_share(
    chunks: gl.shared_memory_descriptor, place: Place, arguments: gl.tuple, AT: gl.constexpr, HEADS: gl.constexpr
) -> None:
    """The pieces of a chunk of tokens share their cos and sin."""
    MEMBER: gl.constexpr = HEADS.shares[AT].member
    TOGETHER: gl.constexpr = HEADS.shares[AT].together
    TILE: gl.constexpr = HEADS.tiles[AT]
    TURN: gl.constexpr = HEADS.turn
    THREADS: gl.constexpr = HEADS.threads
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [THREADS.tokens, THREADS.channels], [32 // THREADS.lanes, THREADS.lanes], [THREADS.warps, 1], [1, 0]
    )
    CHUNK: gl.constexpr = chunks.shape[1]
    outs, gains, by, length, inner_size = arguments
    gain = pieces.load_weight(gains[MEMBER], TILE, TURN, LAYOUT)
    for chunk in range(ROWS // CHUNK):
        first = place.first + chunk * CHUNK
        tokens = _tokens(place.run, first, (length, inner_size), CHUNK, LAYOUT)
        cos_sin: gl.tuple = ()
        if TILE.member.rotates:
            cos_sin = angles.per_token(by, tokens, pieces.along(TURN.block_pairs, LAYOUT), TURN)
        for_steps = gain, cos_sin, angles.factor(by, tokens, TILE)[:, None]
        for start in range(0, COLUMNS // TILE.width, TOGETHER):
            if _owner(place.column + start * TILE.width, AT, HEADS)[0]:
                for at in gl.static_range(TOGETHER):
                    column = place.column + (start + at) * TILE.width
                    _, head, channel = _owner(column, AT, HEADS)
                    spot = Spot(tokens, head, channel, column, place.run, first, length)
                    piece = chunks.index((start + at) * (ROWS // CHUNK) + chunk)
                    _finish_piece(piece, spot, outs[MEMBER], for_steps, AT, HEADS, LAYOUT)


@gluon.jit
def _finish(chunks: gl.shared_memory_descriptor, place: Place, arguments: gl.tuple, HEADS: gl.constexpr) -> None:
    PIECE: gl.constexpr = chunks.shape[2]
    for share in gl.static_range(len(HEADS.shares)):
        has_any = False
        for at in gl.static_range(COLUMNS // PIECE):
            has_any |= _owner(place.column + at * PIECE, share, HEADS)[0]
        if has_any:
            _finish_share(chunks, place, arguments, share, HEADS)


@gluon.jit(do_not_specialize=["runs", "length", "inner_size"])
def rope_project(
    x: tensor_descriptor,
    weight: tensor_descriptor,
    second_weight: tensor_descriptor,
    third_weight: tensor_descriptor,
    biases: gl.tuple,
    gains: gl.tuple,
    outs: gl.tuple,
    by: Angles,
    runs: gl.int32,
    length: gl.int32,
    inner_size: gl.int32,
    SHAPE: gl.constexpr,
    HEADS: gl.constexpr,
) -> None:
    """Triton takes no descriptors inside a tuple. Those that a call lacks are None."""
    weights = (weight, second_weight, third_weight)[: len(SHAPE.firsts)]
    arguments = outs, gains, by, length, inner_size
    gemm.product((x, weights), biases, (runs, length), arguments, _finish, HEADS, SHAPE)


def launch(
    plan: Plan,
    members: Members,
    given: Any,
    outs: Sequence[Sequence[Any]],
    rotation: Rotation,
    layout: str,
    which: str = "",
    has_blocked_scales: bool = False,
) -> None:
    """`given` holds the operands of `Project`, and `members` have their windows in the weights side by side.

    For each member, `outs` has its heads, and its heads before their steps or None. Or it has the codes and the scales
    of each direction in `which`.
    """
    x, first_out = given.x, outs[0][0]
    by_columns = which in ("columnwise", "both")
    letters = layout.replace("h", "")
    dims = sorted(range(x.ndim - 1), key=lambda dim: (x.shape[dim] > 1, -x.stride(dim)))
    runs = 1
    if by_columns and x.ndim == 3:  # A block of tokens must not span two batch rows.
        dims, runs = [letters.index("b"), letters.index("s")], x.shape[letters.index("b")]
    walk = indexing.Walk(first_out, layout, [layout.index(letters[dim]) for dim in dims])
    piece = gemm_rules.piece_width(members, rotation, bool(which))
    columns = sum(map(len, given.weight))
    threads, schedule = config.choose(x.shape[-1], columns, piece, rotation, which)
    by, turn = angles.arguments(plan, walk, given.sources, rotation).values()
    shares = gemm_rules.shares(members, rotation, piece)
    heads = _Heads(
        shares,
        tuple(_tile(share, piece, rotation) for share in shares),
        columns,
        threads,
        dataclasses.replace(turn, in_gluon=True),
        has_blocked_scales,
    )
    if which:
        targets = [_quantised(walk, each, which, has_blocked_scales) for each in outs]
    else:
        targets = [Outs(*[() if out is None else walk.over(out)[0] for out in each]) for each in outs]
    plan.launch(
        rope_project,
        **gemm.arguments(plan, x.permute(*dims, -1), given.weight, runs, schedule),
        biases=mapped(plan.contiguous, given.bias),
        gains=mapped(plan.contiguous, given.gain),
        outs=tuple(targets),
        by=by,
        inner_size=walk.inner_size,
        HEADS=heads,
    )


def _tile(share: Share, piece: int, rotation: Rotation) -> Tile:
    kept = piece - 2 * rotation.pairs * share.steps.rotates
    return Tile(share.steps, 1, piece, rotation.start(piece), rotation.kept_start(), kept)


def _quantised(walk: indexing.Walk, outs: Tensors, which: str, blocked: bool) -> Outs:
    shape, parts = outs[0].shape, list[Strided | Blocked]()
    axes = mxfp8_rules.block_axes(which, len(shape), _layouts.token_axis(walk.layout))
    for axis, codes, scales in zip(axes, outs[::2], outs[1::2], strict=True):
        parts += walk.over(codes.view(torch.uint8))
        parts += [_blocked(walk, scales, shape, axis)] if blocked else walk.over(scales)
    return Outs((), (), *[part or () for part in mxfp8_rules.fields(which, parts)])


def _blocked(walk: indexing.Walk, scales: torch.Tensor, shape: torch.Size, axis: int) -> Blocked:
    """`shape` is that of the codes, whose blocks run along `axis`."""
    tokens = torch.empty(mxfp8_rules.scales_shape(shape, axis)[:-2], device="meta")
    _, width = blocked_scales.grid(shape, _layouts.token_axis(walk.layout), axis)
    return Blocked(scales, *map(indexing.hidden, [*indexing.steps(tokens, walk.outer, walk.inner), width]))
