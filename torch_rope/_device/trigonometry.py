"""Exact cos and sin, of a position times a frequency or of an angle of any size."""

import math

import triton
import triton.language as tl

from shared_specs._rotation import POSITION_LIMIT, turns
from torch_rope._device import intrinsics
from torch_rope._runtime import frequencies

_LIMIT = tl.constexpr(POSITION_LIMIT)
_RADIANS_PER_PHASE = tl.constexpr(math.tau / 2**32)
_TURNS_PER_RADIAN = tl.constexpr(turns(1.0))
_RADIANS_PER_RATE = tl.constexpr(frequencies.RADIANS_PER_RATE)
_TURNS, _RATES, _AXES = map(tl.constexpr, (frequencies.TURNS, frequencies.RATES, frequencies.AXES))


@triton.jit
def _split(position: tl.tensor) -> tl.tuple:
    """The int32 whole part, and the float32 remainder: NaN if the position is out of range."""
    if position.dtype.is_floating():
        valid = tl.abs(position) < 2147483648.0
        position = tl.where(valid, position, 0.0)
        whole = position.to(tl.int32)
        fraction = (position - whole.to(position.dtype)).to(tl.float32)
    else:
        wide = position.to(tl.int64)
        valid = (wide < _LIMIT) & (wide > (-1 if position.dtype.is_int_unsigned() else -_LIMIT))
        whole = wide.to(tl.int32)
        fraction = 0.0
    return whole, tl.where(valid, fraction, float("nan"))


@triton.jit
def _cos_sin(whole: tl.tensor, turns: tl.tensor, radians: tl.tensor) -> tl.tuple:
    """Of `whole * turns`, in 64-bit fractions of a turn, plus `radians`."""
    # The product wraps by whole turns, and its top 32 bits are an angle in [-pi, pi).
    phase = whole.to(tl.int64) * turns
    return intrinsics.cos_sin((phase >> 32).to(tl.int32).to(tl.float32) * _RADIANS_PER_PHASE + radians)


@triton.jit
def cos_sin_of(angle: tl.tensor) -> tl.tuple:
    whole, fraction = _split(angle)
    return _cos_sin(whole, tl.cast(_TURNS_PER_RADIAN, tl.int64), fraction)


@triton.jit
def pair_axes(table: tl.tensor, pair: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    return tl.load(table + pair + _AXES * PAIRS, pair < PAIRS, other=0).to(tl.int32)


@triton.jit
def cos_sin(
    positions: tl.tensor,
    axis_stride: tl.tensor,
    live: tl.tensor,
    table: tl.tensor,
    pair: tl.tensor,
    TURN: tl.constexpr,
) -> tl.tuple:
    """`positions` points at each token's position on axis 0, and broadcasts against the indices in `pair`."""
    PAIRS: tl.constexpr = TURN.pairs
    AXES: tl.constexpr = TURN.axes
    column = table + pair
    whole, fraction = _split(tl.load(positions, live, other=0))
    if AXES > 1:
        axis = pair_axes(table, pair, PAIRS)
        for other in tl.static_range(1, AXES):
            other_whole, other_fraction = _split(tl.load(positions + other * axis_stride, live, other=0))
            whole = tl.where(axis == other, other_whole, whole)
            fraction = tl.where(axis == other, other_fraction, fraction)
    if positions.dtype.element_ty.is_floating():
        fraction *= tl.load(column + _RATES * PAIRS, pair < PAIRS, other=0).to(tl.float32) * _RADIANS_PER_RATE
    turns = tl.load(column + _TURNS * PAIRS, pair < PAIRS, other=0)
    if pair.shape[0] == 1 and positions.shape[0] >= 4 and not TURN.in_gluon:
        # A dimension that is added anew passes on no layout. In this one's, each thread would take every token.
        turns = tl.reshape(turns, turns.shape[1])[None, :]
    return _cos_sin(whole, turns, fraction)
