"""Each token's cos and sin, from its position or from the caller's tables.

`sources` holds `FORM.tables` tables, then the positions or rows if there are any. A table's strides are
(outer, inner, axis) in bytes, then the channel's in elements. With rows, inner is the step to the next row.
"""

import triton
import triton.language as tl

from torch_rope._device import indexing as walk
from torch_rope._device import rotate as maths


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
def _read(sources: tl.tuple, tokens: tl.tuple, shared: tl.tuple, TABLE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """Each token's entries, from the axis that each pair follows. NaN where a row is outside the table."""
    live = tokens[2]
    constants, table_strides, row_count, at, axis_stride = shared
    table, strides = sources[TABLE], table_strides[TABLE]
    steps = walk.in_elements(table, strides[0]), walk.in_elements(table, strides[1])
    AXES: tl.constexpr = FORM.axes
    for axis in tl.static_range(AXES):
        start = table + tl.full([], axis, tl.int64) * walk.in_elements(table, strides[2])
        if len(sources) > FORM.tables:
            row = tl.load(sources[FORM.tables] + at + axis * axis_stride, live, other=0).to(tl.int64)
            found = (row >= 0) & (row < row_count)
            u, v = _entries(start + row * steps[1], strides[3], live & found, FORM)
            u, v = tl.where(found, _widened(u), float("nan")), tl.where(found, _widened(v), float("nan"))
        else:
            u, v = _entries(start + walk.offsets(tokens, steps[0], steps[1]), strides[3], live, FORM)
            u, v = _widened(u), _widened(v)
        if axis == 0:
            for_u, for_v = u, v
        else:
            follows = maths.pair_axes(constants, tl.arange(0, FORM.block_pairs)[None, :], FORM.pairs) == axis
            for_u, for_v = tl.where(follows, u, for_u), tl.where(follows, v, for_v)
    return for_u, for_v


@triton.jit
def _widened(value: tl.tensor) -> tl.tensor:
    return value if value.dtype == tl.float64 else value.to(tl.float32)


@triton.jit
def _find(sources: tl.tuple, tokens: tl.tuple, shared: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """The cos and sin of each pair's first output channel, and of its second, as `[tokens, pairs]`."""
    if FORM.tables == 0:
        constants, _, _, at, axis_stride = shared
        pair = tl.arange(0, FORM.block_pairs)[None, :]
        cos_u, sin_u = maths.cos_sin(sources[0] + at, axis_stride, tokens[2], constants, pair, FORM.pairs, FORM.axes)
        cos_v, sin_v = cos_u, sin_u
    elif FORM.tables == 1:
        for_u, for_v = _read(sources, tokens, shared, 0, FORM)
        cos_u, sin_u = maths.cos_sin_of(for_u)
        cos_v, sin_v = maths.cos_sin_of(for_v)
    else:
        cos_u, cos_v = _read(sources, tokens, shared, 0, FORM)
        sin_u, sin_v = _read(sources, tokens, shared, 1, FORM)
    if FORM.adjoint:
        sin_u, sin_v = sin_v, sin_u
    return cos_u.to(tl.float32), sin_u.to(tl.float32), cos_v.to(tl.float32), sin_v.to(tl.float32)


@triton.jit
def per_token(angles: tl.tuple, tokens: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """What `maths.rotate_pairs` takes, as `[tokens, pairs]`. `angles` holds the kernel's arguments of these names."""
    sources, constants, table_strides, row_count, axis_stride, outer_stride, inner_stride, cos_scale, sin_scale = angles
    outer, inner, live = tokens
    at = walk.offsets(tokens, outer_stride, inner_stride)[:, None]  # into the positions or rows
    shared = constants, table_strides, row_count, at, axis_stride
    cos_u, sin_u, cos_v, sin_v = _find(sources, (outer[:, None], inner[:, None], live[:, None]), shared, FORM)
    return cos_u * cos_scale, sin_u * sin_scale, cos_v * cos_scale, sin_v * sin_scale


@triton.jit
def per_head(angles: tl.tuple, tokens: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """Adding the head dimension last makes Triton move the angles into the data's layout, and not the reverse."""
    cos_u, sin_u, cos_v, sin_v = per_token(angles, tokens, FORM)
    return cos_u[:, None, :], sin_u[:, None, :], cos_v[:, None, :], sin_v[:, None, :]
