"""The portable backend, in plain differentiable PyTorch."""

import math
from collections.abc import Sequence

import torch

from shared_specs import _checks
from shared_specs._rotation import POSITION_LIMIT, Rotation, decode
from torch_rope import _compat, _tables


def rotate(xs: Sequence[torch.Tensor], positions: torch.Tensor, key: str, layout: str) -> list[torch.Tensor]:
    rotation = decode(key)
    if _autocasting(positions.device.type):
        # Autocast would have `cat` and `stack` refuse the 16-bit dtype that is not its own.
        with torch.autocast(positions.device.type, enabled=False):
            return rotate(xs, positions, key, layout)
    find = _tables.build if _compat.is_faked(positions) else _tables.lookup
    table = find(key, positions.device)
    positions = _checks.align_positions(widened(positions.detach()), layout, bool(rotation.axes)).movedim(0, -1)
    if positions.shape[-1] > 1:
        positions = positions.index_select(-1, table[_tables.AXES])
    working = [torch.promote_types(x.dtype, torch.float32) for x in xs]
    angles = {dtype: _angles(positions, table, dtype) for dtype in dict.fromkeys(working)}
    factors = {d: (angle.cos() * rotation.amplitude, angle.sin() * rotation.sin_scale) for d, angle in angles.items()}
    return [_rotate(x, *factors[dtype], rotation) for x, dtype in zip(xs, working, strict=True)]


def _autocasting(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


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
    angles = (whole * table[_tables.TURNS]).to(dtype) * (math.tau / 2**64)
    if positions.is_floating_point():
        angles = angles + (positions - whole).to(dtype) * (table[_tables.RATES].to(dtype) * _tables.RADIANS_PER_RATE)
    return torch.where(valid, angles, math.nan)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    pairs, start = rotation.pairs, rotation.start(x.shape[-1])
    # Unlike slicing, splitting has a backward pass that keeps the other channels' gradients bit for bit.
    before, inner, after = x.split([start, 2 * pairs, x.shape[-1] - start - 2 * pairs], dim=-1)
    inner = inner.to(cos.dtype)
    u, v = inner.reshape(*inner.shape[:-1], pairs, 2).unbind(-1) if rotation.reads_adjacent else inner.chunk(2, dim=-1)
    rotated = torch.stack([u * cos - v * sin, v * cos + u * sin], dim=-1 if rotation.writes_adjacent else -2)
    rotated = rotated.reshape(inner.shape).to(x.dtype)
    return rotated if 2 * pairs == x.shape[-1] else torch.cat([before, rotated, after], dim=-1)
