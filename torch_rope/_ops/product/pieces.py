"""Moving a piece of the product between the tray, the parts that `steps` takes, and the results.

Gluon leaves the choice of registers to us. Every part is `[tokens, channels]` in one `LAYOUT`. The kept part is as wide
as the piece, with zeros in the place of the pairs.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_rope._device import columns, indexing, intrinsics, quantize
from torch_rope._device.indexing import Strided, Tokens
from torch_rope._device.quantize import BLOCK


class Blocked(NamedTuple):
    """Blocked scales. The integers are `indexing.hidden`, since they change with the number of tokens."""

    data: torch.Tensor
    outer: int  # These two steps number the tokens, or the columnwise blocks of them, in the order of the codes.
    inner: int
    columns: int


class Outs(NamedTuple):
    """A member's results. What was not asked for is empty."""

    heads: Strided | tuple[()] = ()
    raw: Strided | tuple[()] = ()  # the heads before their steps
    rowwise: Strided | tuple[()] = ()
    rowwise_scales: Strided | Blocked | tuple[()] = ()
    columnwise: Strided | tuple[()] = ()
    columnwise_scales: Strided | Blocked | tuple[()] = ()


class Spot(NamedTuple):
    """Where a piece goes."""

    tokens: Tokens
    head: gl.tensor
    channel: gl.tensor  # its first, within the head
    column: gl.tensor  # its first, among the product's
    run: gl.tensor
    first: gl.tensor  # token, within the run
    length: gl.tensor  # of the run


@gluon.jit
def along(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The indices of so many channels."""
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _pair_channels(TILE: gl.constexpr, TURN: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """Those of u and of v. The pairs that pad them repeat the last one."""
    pair = along(TURN.block_pairs, LAYOUT)
    if TURN.pairs < TURN.block_pairs:
        pair = gl.minimum(pair, TURN.pairs - 1)
    first = TILE.start + (2 * pair if TURN.reads_adjacent else pair)
    return first, first + (1 if TURN.reads_adjacent else TURN.pairs)


@gluon.jit
def _is_kept(TILE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    channel = along(TILE.width, LAYOUT)
    return (channel >= TILE.kept_start) & (channel < TILE.kept_start + TILE.kept)


@gluon.jit
def load_weight(weight: gl.tensor, TILE: gl.constexpr, TURN: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """`weight` may be None."""
    parts: gl.tuple = []
    if weight is not None:
        if TILE.member.rotates:
            parts += [gl.load(weight + channel) for channel in _pair_channels(TILE, TURN, LAYOUT)]
        if TILE.kept > 0:
            parts += [gl.load(weight + along(TILE.width, LAYOUT))]
    return [part.to(gl.float32) for part in parts]


@gluon.jit
def _load_pairs(
    piece: gl.shared_memory_descriptor, TILE: gl.constexpr, TURN: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    TOKENS: gl.constexpr = piece.shape[0]
    PAIRS: gl.constexpr = TURN.pairs
    if TURN.block_pairs > PAIRS or PAIRS < 8:  # Shared memory can be sliced only by powers of two.
        whole, exists = piece.load(LAYOUT), along(TURN.block_pairs, LAYOUT) < PAIRS
        first, second = _pair_channels(TILE, TURN, LAYOUT)
        u = gl.where(exists, gl.gather(whole, first.broadcast_to(TOKENS, TURN.block_pairs), 1), 0.0)
        v = gl.where(exists, gl.gather(whole, second.broadcast_to(TOKENS, TURN.block_pairs), 1), 0.0)
    elif TURN.reads_adjacent:
        both = piece.slice(TILE.start, 2 * PAIRS, 1).load(_doubled(LAYOUT))
        u, v = [gl.convert_layout(each, LAYOUT) for each in gl.split(both.reshape(TOKENS, PAIRS, 2))]
    else:
        u = piece.slice(TILE.start, PAIRS, 1).load(LAYOUT)
        v = piece.slice(TILE.start + PAIRS, PAIRS, 1).load(LAYOUT)
    return u, v


@gluon.constexpr_function
def _doubled(layout: gl.BlockedLayout) -> gl.BlockedLayout:
    """In which a thread holds both channels of its adjacent pairs."""
    tokens, channels = layout.size_per_thread
    return gl.BlockedLayout([tokens, 2 * channels], layout.threads_per_warp, layout.warps_per_cta, layout.order)


@gluon.jit
def load(piece: gl.shared_memory_descriptor, TILE: gl.constexpr, TURN: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    parts: gl.tuple = []
    if TILE.member.rotates:
        u, v = _load_pairs(piece, TILE, TURN, LAYOUT)
        parts += [u, v]
        if TILE.kept > 0:
            parts += [gl.where(_is_kept(TILE, LAYOUT), piece.load(LAYOUT), 0.0)]
    else:
        parts += [piece.load(LAYOUT)]
    return [part.to(gl.float32) for part in parts]


@gluon.jit
def _joined(u: gl.tensor, v: gl.tensor, TURN: gl.constexpr) -> gl.tensor:
    """The pairs as they are written."""
    LAYOUT: gl.constexpr = u.type.layout
    if TURN.writes_adjacent:
        both = gl.convert_layout(gl.join(u, v).reshape(u.shape[0], 2 * u.shape[1]), _doubled(LAYOUT))
    else:
        both = gl.convert_layout(columns.side_by_side(u, v), LAYOUT)
    return both


@gluon.jit
def store(out: Strided, spot: Spot, parts: gl.tuple, TILE: gl.constexpr, TURN: gl.constexpr) -> None:
    rounded = [part.to(out.data.dtype.element_ty) for part in parts]
    start = spot.channel + TILE.start
    if not TILE.member.rotates:
        put(out, spot.tokens, spot.head, spot.channel, rounded[0])
    elif TURN.writes_adjacent:
        put(out, spot.tokens, spot.head, start, _joined(rounded[0], rounded[1], TURN), 0, 2 * TURN.pairs)
    else:
        put(out, spot.tokens, spot.head, start, rounded[0], 0, TURN.pairs)
        put(out, spot.tokens, spot.head, start + TURN.pairs, rounded[1], 0, TURN.pairs)
    if TILE.member.rotates and TILE.kept > 0:
        put(out, spot.tokens, spot.head, spot.channel, rounded[2], TILE.kept_start, TILE.kept)


@gluon.jit
def _across(value: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = value.type.layout
    return along(value.shape[1], LAYOUT)


@gluon.jit
def _beside(per_token: gl.tensor, value: gl.tensor) -> gl.tensor:
    """A column that broadcasts against `value`, whose tokens are on the same threads."""
    return gl.convert_layout(per_token, gl.SliceLayout(1, value.type.layout))[:, None]


@gluon.jit
def put(
    out: Strided,
    tokens: Tokens,
    head: gl.tensor,
    first: gl.tensor,
    value: gl.tensor,
    LOW: gl.constexpr = 0,
    COUNT: gl.constexpr = None,
) -> None:
    """Stores `value` from channel `first` on: all its columns, or `COUNT` of them from `LOW` on."""
    row = indexing.offsets(tokens, indexing.in_elements(out, out.outer), indexing.in_elements(out, out.inner))
    row += head.to(gl.int64) * indexing.in_elements(out, out.head) + first
    channel, live = _across(value), _beside(tokens.live, value)
    if COUNT is not None and value.shape[1] > COUNT:
        live &= (channel >= LOW) & (channel < LOW + COUNT)
    gl.store(out.data + _beside(row, value) + channel, value, live)


@gluon.jit
def _put_blocked(out: Blocked, tokens: Tokens, first: gl.tensor, scales: gl.tensor, ROWWISE: gl.constexpr) -> None:
    """`first` counts over all heads. Columnwise, the GEMM's matrix is the transpose of the query."""
    down = _beside(indexing.offsets(tokens, indexing.revealed(out.outer), indexing.revealed(out.inner)), scales)
    across = first + _across(scales)
    width = indexing.revealed(out.columns)
    at = quantize.blocked_offset(down, across, width) if ROWWISE else quantize.blocked_offset(across, down, width)
    gl.store(out.data + at, scales, _beside(tokens.live, scales))


@gluon.jit
def store_quantised(
    outs: Outs, spot: Spot, parts: gl.tuple, DTYPE: gl.constexpr, IS_BLOCKED: gl.constexpr, TURN: gl.constexpr
) -> None:
    """The piece is all pairs or all kept."""
    value = parts[0]
    if len(parts) > 1:  # It is rounded as a query in memory would be.
        value = intrinsics.narrow(_joined(parts[0], parts[1], TURN), DTYPE).to(gl.float32)
    if len(outs.rowwise) > 0:
        codes, scales = quantize.by_rows(value)
        put(outs.rowwise, spot.tokens, spot.head, spot.channel, codes)
        if IS_BLOCKED:
            _put_blocked(outs.rowwise_scales, spot.tokens, spot.column // BLOCK, scales, True)
        else:
            put(outs.rowwise_scales, spot.tokens, spot.head, spot.channel // BLOCK, scales)
    if len(outs.columnwise) > 0:
        codes, scales = quantize.by_columns(gl.where(_beside(spot.tokens.live, value), value, 0.0))
        put(outs.columnwise, spot.tokens, spot.head, spot.channel, codes)
        group = spot.first // BLOCK + gl.arange(0, scales.shape[0], gl.SliceLayout(1, scales.type.layout))
        groups = Tokens(spot.run.to(gl.int64), group.to(gl.int64), group * BLOCK < spot.length)
        if IS_BLOCKED:
            _put_blocked(outs.columnwise_scales, groups, spot.column, scales, False)
        else:
            put(outs.columnwise_scales, groups, spot.head, spot.channel, scales)
