"""The rotation in plain differentiable PyTorch."""

import math
from collections.abc import Sequence

import torch

from shared_specs import _layouts
from shared_specs._rotation import POSITION_LIMIT, Rotation, decode
from torch_rope._runtime import compat, frequencies
from torch_rope._runtime.op import Tensors, flatten, working_dtype
from torch_rope._runtime.sources import Sources

# What a table holds for the first and the second channel of each pair; one tensor if they share it.
_Entries = Sequence[torch.Tensor]


def rotate(xs: Tensors, sources: Sources, key: str, layout: str) -> list[torch.Tensor]:
    """Call it without autocast, which would have `cat` and `stack` refuse the 16-bit dtype that is not its own."""
    rotation, device = decode(key), xs[0].device
    constants = (frequencies.build if compat.is_faked(flatten(sources)[0]) else frequencies.lookup)(key, device)
    positions = sources.per_token
    if positions is not None:
        positions = _layouts.align_positions(widened(positions.detach()), layout, bool(rotation.axes))
    given = [_entries(table, positions, constants, rotation, layout) for table in sources.tables]
    if positions is not None and not given:
        positions = positions.movedim(0, -1)
        given = [[positions.index_select(-1, constants[frequencies.AXES]) if positions.shape[-1] > 1 else positions]]
    working = [working_dtype(x) for x in xs]
    factors = {dtype: _factors(given, constants, rotation, dtype) for dtype in dict.fromkeys(working)}
    return [_rotate(x, *factors[dtype], rotation) for x, dtype in zip(xs, working, strict=True)]


def _entries(
    table: torch.Tensor, rows: torch.Tensor | None, constants: torch.Tensor, rotation: Rotation, layout: str
) -> _Entries:
    if rows is None:
        by_axis = _layouts.align_table(table, layout, bool(rotation.axes), rotation.per_head)
    else:
        if table.requires_grad and table.itemsize < 4:  # A row's gradient must not be summed in 16 bits.
            table = table.float()
        planes = table if rotation.axes else table[None]
        found = (rows >= 0) & (rows < planes.shape[1])
        axes = torch.arange(planes.shape[0], device=rows.device).reshape(-1, *[1] * (rows.ndim - 1))
        by_axis = torch.where(found[..., None], planes[axes, torch.where(found, rows, 0)], math.nan)
    sides = [by_axis] if table.shape[-1] == rotation.pairs else _pairs(by_axis, rotation.table_adjacent)
    if not rotation.axes:
        return [side[0] for side in sides]
    return [side.gather(0, constants[frequencies.AXES].expand(1, *side.shape[1:]))[0] for side in sides]


def _factors(
    given: Sequence[_Entries], constants: torch.Tensor, rotation: Rotation, dtype: torch.dtype
) -> tuple[_Entries, _Entries]:
    """Scaled cos and sin, from cos and sin, or from positions or angles."""
    if len(given) == 2:
        cos, sin = ([side.to(dtype) for side in table] for table in given)
    else:
        angles = [_angles(side, constants, dtype) for side in given[0]]
        cos, sin = [angle.cos() for angle in angles], [angle.sin() for angle in angles]
    return rotation.factors(cos, sin, torch.rsqrt)


def widened(positions: torch.Tensor) -> torch.Tensor:
    """Floats as they are, and integers as int64, with a uint64 that does not fit still out of range."""
    if positions.is_floating_point():
        return positions
    wide = positions.long()
    return wide if positions.dtype.is_signed else torch.where(wide < 0, POSITION_LIMIT, wide)


def _angles(positions: torch.Tensor, table: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Angles within a turn of zero, and NaN where a position is out of range."""
    valid = (positions > -POSITION_LIMIT) & (positions < POSITION_LIMIT)
    positions = torch.where(valid, positions, 0)
    whole = positions.long()
    # The int64 product wraps by whole turns, which leaves an angle in [-pi, pi).
    angles = (whole * table[frequencies.TURNS]).to(dtype) * (math.tau / 2**64)
    if positions.is_floating_point():
        angles = angles + (positions - whole).to(dtype) * (
            table[frequencies.RATES].to(dtype) * frequencies.RADIANS_PER_RATE
        )
    return torch.where(valid, angles, math.nan)


def _pairs(x: torch.Tensor, adjacent: bool) -> Sequence[torch.Tensor]:
    return x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2).unbind(-1) if adjacent else x.chunk(2, dim=-1)


def _rotate(x: torch.Tensor, cos: _Entries, sin: _Entries, rotation: Rotation) -> torch.Tensor:
    pairs, start = rotation.pairs, rotation.start(x.shape[-1])
    # Unlike slicing, splitting has a backward pass that keeps the other channels' gradients bit for bit.
    before, inner, after = x.split([start, 2 * pairs, x.shape[-1] - start - 2 * pairs], dim=-1)
    u, v = _pairs(inner.to(cos[0].dtype), rotation.reads_adjacent)
    rotated = torch.stack(
        [u * cos[0] - v * sin[0], v * cos[-1] + u * sin[-1]], dim=-1 if rotation.writes_adjacent else -2
    )
    rotated = rotated.reshape(inner.shape).to(x.dtype)
    return rotated if 2 * pairs == x.shape[-1] else torch.cat([before, rotated, after], dim=-1)
