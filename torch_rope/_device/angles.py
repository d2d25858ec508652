"""Each token's cos and sin, from its position or from the caller's tables."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from shared_specs import _layouts
from shared_specs._rotation import UNDOING, UNSCALED, Rotation
from torch_rope._device import indexing, trigonometry
from torch_rope._device.indexing import Strided, Walk
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.sources import Sources

_UNDOING, _UNSCALED = tl.constexpr(UNDOING), tl.constexpr(UNSCALED)


class Angles(NamedTuple):
    """The one argument that a kernel needs in order to rotate. Its integers are `indexing.hidden`."""

    tables: tuple[Strided, ...]  # Their heads are the axes. With rows, `inner` is the step to the next row.
    per_token: torch.Tensor | None  # the positions or the rows
    frequencies: torch.Tensor
    row_count: int
    axis_step: int  # This and the next two are those of `per_token`.
    outer_step: int
    inner_step: int
    cos_scale: float
    sin_scale: float


def of(plan: Plan, walk: Walk, sources: Sources, rotation: Rotation) -> Angles:
    def aligned(source: torch.Tensor, trailing: int) -> torch.Tensor:
        """With the token dimensions numbered as in x, and the axes after them."""
        by_axis = _layouts.align_positions(source, walk.layout, bool(rotation.axes), trailing)
        return by_axis.movedim(0, len(walk.layout) - 1)

    if sources.per_token is None:
        tables = [indexing.strided(aligned(table, 1), walk.outer, walk.inner, -2) for table in sources.tables]
        steps = [0, 0, 0]
    else:
        tables = [indexing.strided(table, None, -2, 0 if rotation.axes else None) for table in sources.tables]
        steps = indexing.steps(aligned(sources.per_token, 0), -1, walk.outer, walk.inner)
    row_count, axis, outer, inner = map(indexing.hidden, (sources.tables[0].shape[-2] if tables else 0, *steps))
    frequencies, scales = plan.frequencies(rotation.key, rotation.pairs), (rotation.amplitude, rotation.sin_scale)
    return Angles(tuple(tables), sources.per_token, frequencies, row_count, axis, outer, inner, *scales)


@triton.jit
def _places(angles: tl.tuple, tokens: tl.tuple) -> tl.tensor:
    """Pointers to the position or the row of each token, on axis 0."""
    outer, inner = indexing.revealed(angles.outer_step), indexing.revealed(angles.inner_step)
    return angles.per_token + indexing.offsets(tokens, outer, inner)


@triton.jit
def from_positions(angles: tl.tuple, tokens: tl.tuple, pair: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Unscaled cos and sin. `tokens` broadcasts against the indices in `pair`."""
    positions, step = _places(angles, tokens), indexing.revealed(angles.axis_step).to(tl.int64)
    return trigonometry.cos_sin(positions, step, tokens[2], angles.frequencies, pair, FORM.pairs, FORM.axes)


@triton.jit
def _entries(first: tl.tensor, step: tl.tensor, live: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """What one row holds for the first and the second channel of each pair."""
    if FORM.per_channel and FORM.table_adjacent:
        channel = tl.arange(0, 2 * FORM.block_pairs)[None, :]
        both = tl.load(first + channel.to(tl.int64) * step, live & (channel < 2 * FORM.pairs), other=0)
        for_u, for_v = tl.split(tl.reshape(both, FORM.block_tokens, FORM.block_pairs, 2))
    else:
        pair = tl.arange(0, FORM.block_pairs)[None, :]
        for_u = tl.load(first + pair.to(tl.int64) * step, live & (pair < FORM.pairs), other=0)
        for_v = for_u
        if FORM.per_channel:
            for_v = tl.load(first + (pair + FORM.pairs).to(tl.int64) * step, live & (pair < FORM.pairs), other=0)
    return for_u, for_v


@triton.jit
def _read(angles: tl.tuple, table: tl.tuple, tokens: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """Each token's entries, from the axis that each pair follows. NaN where a row is outside the table."""
    live, outer, inner = tokens[2], indexing.in_elements(table, table.outer), indexing.in_elements(table, table.inner)
    AXES: tl.constexpr = FORM.axes
    for axis in tl.static_range(AXES):
        start = table.data + tl.full([], axis, tl.int64) * indexing.in_elements(table, table.head)
        if angles.per_token is not None:
            rows = _places(angles, tokens) + axis * indexing.revealed(angles.axis_step).to(tl.int64)
            row = tl.load(rows, live, other=0).to(tl.int64)
            found = (row >= 0) & (row < indexing.revealed(angles.row_count))
            u, v = _entries(start + row * inner, table.channel, live & found, FORM)
            u, v = tl.where(found, _widened(u), float("nan")), tl.where(found, _widened(v), float("nan"))
        else:
            u, v = _entries(start + indexing.offsets(tokens, outer, inner), table.channel, live, FORM)
            u, v = _widened(u), _widened(v)
        if axis == 0:
            for_u, for_v = u, v
        else:
            pair = tl.arange(0, FORM.block_pairs)[None, :]
            follows = trigonometry.pair_axes(angles.frequencies, pair, FORM.pairs) == axis
            for_u, for_v = tl.where(follows, u, for_u), tl.where(follows, v, for_v)
    return for_u, for_v


@triton.jit
def _widened(value: tl.tensor) -> tl.tensor:
    return value if value.dtype == tl.float64 else value.to(tl.float32)


@triton.jit
def per_token(angles: tl.tuple, tokens: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """The scaled cos and sin of each pair's first output channel, and of its second, as `[tokens, pairs]`."""
    column = tokens[0][:, None], tokens[1][:, None], tokens[2][:, None]
    if FORM.tables == 0:
        cos_u, sin_u = from_positions(angles, column, tl.arange(0, FORM.block_pairs)[None, :], FORM)
        cos_v, sin_v = cos_u, sin_u
    elif FORM.tables == 1:
        for_u, for_v = _read(angles, angles.tables[0], column, FORM)
        cos_u, sin_u = trigonometry.cos_sin_of(for_u)
        cos_v, sin_v = trigonometry.cos_sin_of(for_v)
    else:
        cos_u, cos_v = _read(angles, angles.tables[0], column, FORM)
        sin_u, sin_v = _read(angles, angles.tables[1], column, FORM)
    if FORM.adjoint:
        sin_u, sin_v = sin_v, sin_u
    cos_u, sin_u, cos_v, sin_v = cos_u.to(tl.float32), sin_u.to(tl.float32), cos_v.to(tl.float32), sin_v.to(tl.float32)
    if FORM.table_use == _UNDOING:
        by = 1.0 / (cos_u * cos_v + sin_u * sin_v)
        cos_u, sin_u, cos_v, sin_v = cos_v * by, sin_u * by, cos_u * by, sin_v * by
    elif FORM.table_use == _UNSCALED:
        by_u, by_v = tl.rsqrt(cos_u * cos_u + sin_u * sin_u), tl.rsqrt(cos_v * cos_v + sin_v * sin_v)
        cos_u, sin_u, cos_v, sin_v = cos_u * by_u, sin_u * by_u, cos_v * by_v, sin_v * by_v
    return cos_u * angles.cos_scale, sin_u * angles.sin_scale, cos_v * angles.cos_scale, sin_v * angles.sin_scale


@triton.jit
def per_head(angles: tl.tuple, tokens: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """Adding the head dimension last makes Triton move the angles into the data's layout, and not the reverse."""
    cos_u, sin_u, cos_v, sin_v = per_token(angles, tokens, FORM)
    return cos_u[:, None, :], sin_u[:, None, :], cos_v[:, None, :], sin_v[:, None, :]
