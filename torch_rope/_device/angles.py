"""Each token's cos and sin, from its position or from the caller's tables, and its factor."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from shared_specs import _layouts
from shared_specs._rotation import UNDOING, UNSCALED, Rotation
from torch_rope._device import indexing, trigonometry
from torch_rope._device.indexing import Strided, Tokens, Walk
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.sources import Sources

_UNDOING, _UNSCALED = tl.constexpr(UNDOING), tl.constexpr(UNSCALED)


class Angles(NamedTuple):
    """What a kernel finds the angles from. Its integers are `indexing.hidden`."""

    tables: tuple[Strided, ...]  # Unless per head, their heads are the axes. With rows, `inner` is a row's step.
    per_token: torch.Tensor | None  # the positions or the rows
    frequencies: torch.Tensor | None
    row_count: int
    axis_step: int  # This and the next two are those of `per_token`.
    outer_step: int
    inner_step: int
    cos_scale: float
    sin_scale: float
    factors: tuple[Strided, ...]  # one or none


@dataclass(frozen=True)
class Turn:
    """All that a kernel knows of the rotation at compile time."""

    pairs: int
    block_pairs: int  # the next power of two
    is_leading: bool
    axes: int
    reads_adjacent: bool
    writes_adjacent: bool
    tables: int
    per_channel: bool  # whether a table has an entry for each channel, or one for each pair
    table_adjacent: bool
    adjoint: bool
    table_use: str
    per_head: bool
    in_gluon: bool = False  # Such a kernel chooses its own registers, and shared code must not reshape its values.


def arguments(plan: Plan, walk: Walk, sources: Sources, rotation: Rotation) -> dict[str, Any]:
    """Those that a kernel needs in order to rotate."""
    is_text = sources.positions is not None and sources.positions.ndim == 1
    per_channel = any(table.shape[-1] > rotation.pairs for table in sources.tables)
    turn = Turn(
        pairs=rotation.pairs,
        block_pairs=triton.next_power_of_2(rotation.pairs),
        is_leading=rotation.placement == "leading",
        axes=1 if is_text else max(rotation.axes, default=0) + 1,
        reads_adjacent=rotation.reads_adjacent,
        writes_adjacent=rotation.writes_adjacent,
        tables=rotation.tables,
        per_channel=per_channel,
        table_adjacent=per_channel and rotation.table_adjacent,
        adjoint=per_channel and rotation.adjoint,
        table_use=rotation.table_use,
        per_head=rotation.per_head,
    )
    return {"by": _angles(plan, walk, sources, rotation), "TURN": turn}


def _angles(plan: Plan, walk: Walk, sources: Sources, rotation: Rotation) -> Angles:
    def aligned(source: torch.Tensor, trailing: int) -> torch.Tensor:
        """With the token dimensions numbered as in x, and the axes after them."""
        by_axis = _layouts.align_positions(source, walk.layout, bool(rotation.axes), trailing)
        return by_axis.movedim(0, len(walk.layout) - 1)

    if rotation.per_head:
        tables, steps = list(walk.over(*sources.tables)), [0, 0, 0]
    elif sources.per_token is None:
        tables = [indexing.strided(aligned(table, 1), walk.outer, walk.inner, -2) for table in sources.tables]
        steps = [0, 0, 0]
    else:
        tables = [indexing.strided(table, None, -2, 0 if rotation.axes else None) for table in sources.tables]
        steps = indexing.steps(aligned(sources.per_token, 0), -1, walk.outer, walk.inner)
    row_count, axis, outer, inner = map(indexing.hidden, (sources.tables[0].shape[-2] if tables else 0, *steps))
    frequencies = plan.frequencies(rotation.key, rotation.pairs) if rotation.pairs else None
    factors = (
        ()
        if sources.factor is None
        else walk.over(_layouts.align_table(sources.factor[..., None], walk.layout, False, False)[0])
    )
    scales = rotation.amplitude, rotation.sin_scale
    return Angles(tuple(tables), sources.per_token, frequencies, row_count, axis, outer, inner, *scales, factors)


@triton.jit
def _places(angles: Angles, tokens: Tokens) -> tl.tensor:
    """Pointers to the position or the row of each token, on axis 0."""
    outer, inner = indexing.revealed(angles.outer_step), indexing.revealed(angles.inner_step)
    return angles.per_token + indexing.offsets(tokens, outer, inner)


@triton.jit
def from_positions(angles: Angles, tokens: Tokens, pair: tl.tensor, TURN: tl.constexpr) -> tl.tuple:
    """Unscaled cos and sin. `tokens` broadcasts against the indices in `pair`."""
    positions = _places(angles, tokens)
    step = indexing.revealed(angles.axis_step).to(tl.int64)
    return trigonometry.cos_sin(positions, step, tokens.live, angles.frequencies, pair, TURN)


@triton.jit
def _entries(first: tl.tensor, step: tl.tensor, live: tl.tensor, pair: tl.tensor, TURN: tl.constexpr) -> tl.tuple:
    """What one row holds for the first and the second channel of each pair."""
    if TURN.table_adjacent and not TURN.in_gluon:
        channel = tl.arange(0, 2 * TURN.block_pairs)[None, :]
        both = tl.load(first + channel.to(tl.int64) * step, live & (channel < 2 * TURN.pairs), other=0)
        if TURN.per_head:
            for_u, for_v = tl.split(tl.reshape(both, both.shape[0], both.shape[1], TURN.block_pairs, 2))
        else:
            for_u, for_v = tl.split(tl.reshape(both, both.shape[0], TURN.block_pairs, 2))
    else:
        entry = 2 * pair if TURN.table_adjacent else pair
        for_u = tl.load(first + entry.to(tl.int64) * step, live & (pair < TURN.pairs), other=0)
        for_v = for_u
        if TURN.per_channel:
            entry += 1 if TURN.table_adjacent else TURN.pairs
            for_v = tl.load(first + entry.to(tl.int64) * step, live & (pair < TURN.pairs), other=0)
    return for_u, for_v


@triton.jit
def _read(
    angles: Angles, table: Strided, tokens: Tokens, head: tl.tensor, pair: tl.tensor, TURN: tl.constexpr
) -> tl.tuple:
    """Each token's entries, from the axis that each pair follows. NaN where a row is outside the table."""
    live = tokens.live
    outer, inner = indexing.in_elements(table, table.outer), indexing.in_elements(table, table.inner)
    AXES: tl.constexpr = TURN.axes
    for axis in tl.static_range(AXES):
        plane = head.to(tl.int64) if TURN.per_head else tl.cast(axis, tl.int64)
        start = table.data + plane * indexing.in_elements(table, table.head)
        if angles.per_token is not None:
            rows = _places(angles, tokens) + axis * indexing.revealed(angles.axis_step).to(tl.int64)
            row = tl.load(rows, live, other=0).to(tl.int64)
            found = (row >= 0) & (row < indexing.revealed(angles.row_count))
            u, v = _entries(start + row * inner, table.channel, live & found, pair, TURN)
            u, v = tl.where(found, _widened(u), float("nan")), tl.where(found, _widened(v), float("nan"))
        else:
            u, v = _entries(start + indexing.offsets(tokens, outer, inner), table.channel, live, pair, TURN)
            u, v = _widened(u), _widened(v)
        if axis == 0:
            for_u, for_v = u, v
        else:
            follows = trigonometry.pair_axes(angles.frequencies, pair, TURN.pairs) == axis
            for_u, for_v = tl.where(follows, u, for_u), tl.where(follows, v, for_v)
    return for_u, for_v


@triton.jit
def _widened(value: tl.tensor) -> tl.tensor:
    return value if value.dtype == tl.float64 else value.to(tl.float32)


@triton.jit
def per_token(angles: Angles, tokens: Tokens, pair: tl.tensor, TURN: tl.constexpr) -> tl.tuple:
    """The scaled cos and sin of each pair's first output channel, and of its second. `pair` is a row of indices."""
    column = Tokens(tokens.outer[:, None], tokens.inner[:, None], tokens.live[:, None])
    return _cos_sin(angles, column, None, pair, TURN)


@triton.jit
def _cos_sin(angles: Angles, column: Tokens, head: tl.tensor, pair: tl.tensor, TURN: tl.constexpr) -> tl.tuple:
    """`column`, and any `head`, have a last dimension for the pairs."""
    if TURN.tables == 0:
        cos_u, sin_u = from_positions(angles, column, pair, TURN)
        cos_v, sin_v = cos_u, sin_u
    elif TURN.tables == 1:
        for_u, for_v = _read(angles, angles.tables[0], column, head, pair, TURN)
        cos_u, sin_u = trigonometry.cos_sin_of(for_u)
        cos_v, sin_v = trigonometry.cos_sin_of(for_v)
    else:
        cos_u, cos_v = _read(angles, angles.tables[0], column, head, pair, TURN)
        sin_u, sin_v = _read(angles, angles.tables[1], column, head, pair, TURN)
    if TURN.adjoint:
        sin_u, sin_v = sin_v, sin_u
    cos_u, sin_u, cos_v, sin_v = cos_u.to(tl.float32), sin_u.to(tl.float32), cos_v.to(tl.float32), sin_v.to(tl.float32)
    if TURN.table_use == _UNDOING:
        by = 1.0 / (cos_u * cos_v + sin_u * sin_v)
        cos_u, sin_u, cos_v, sin_v = cos_v * by, sin_u * by, cos_u * by, sin_v * by
    elif TURN.table_use == _UNSCALED:
        by_u, by_v = tl.rsqrt(cos_u * cos_u + sin_u * sin_u), tl.rsqrt(cos_v * cos_v + sin_v * sin_v)
        cos_u, sin_u, cos_v, sin_v = cos_u * by_u, sin_u * by_u, cos_v * by_v, sin_v * by_v
    return cos_u * angles.cos_scale, sin_u * angles.sin_scale, cos_v * angles.cos_scale, sin_v * angles.sin_scale


@triton.jit
def per_head(
    angles: Angles, tokens: Tokens, TURN: tl.constexpr, head: tl.tensor = None, live: tl.tensor = None
) -> tl.tuple:
    """As `[tokens, heads or 1, pairs]`, or nothing if there are no pairs. Tables for each head need the last two."""
    pair = tl.arange(0, max(TURN.block_pairs, 1))[None, :]
    if TURN.pairs == 0:
        found: tl.tuple = ()
    elif TURN.per_head:
        column = Tokens(tokens.outer[:, None, None], tokens.inner[:, None, None], live)
        found = _cos_sin(angles, column, head, pair, TURN)
    else:
        # Adding the head dimension last makes Triton move the angles into the data's layout, and not the reverse.
        cos_u, sin_u, cos_v, sin_v = per_token(angles, tokens, pair, TURN)
        found = cos_u[:, None, :], sin_u[:, None, :], cos_v[:, None, :], sin_v[:, None, :]
    return found


@triton.jit
def factor(angles: Angles, tokens: Tokens, TILE: tl.constexpr) -> tl.tensor:
    """One for each token, which is 1 for a member or a call that has none."""
    found = tl.where(tokens.live, 1.0, 1.0)  # Gluon would need a layout for `full`.
    if TILE.member.has_factor and len(angles.factors) > 0:
        given = angles.factors[0]
        at = indexing.offsets(
            tokens, indexing.in_elements(given, given.outer), indexing.in_elements(given, given.inner)
        )
        found = tl.load(given.data + at, tokens.live, other=1).to(tl.float32)
    return found
