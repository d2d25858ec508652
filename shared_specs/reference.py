"""The definition, in NumPy float64. Every backend is tested against it."""

from typing import Any

import numpy as np
import numpy.typing as npt

from shared_specs import _checks, _packing, _packing_checks
from shared_specs._parallel import ContextParallel
from shared_specs._rotation import POSITION_LIMIT
from shared_specs._spec import RopeSpec
from shared_specs._values import integer

__all__ = ["apply", "make_positions", "shard", "unshard"]

_Floats = npt.NDArray[np.float64]


def apply(x: Any, spec: RopeSpec, positions: Any, *, layout: str = "bshd", inverse: bool = False) -> Any:
    """Rotates `x`, an array or a tuple or list of arrays, and returns float64.

    Pair k of a head, read as the complex number u + iv, is multiplied by
    `attention_factor * exp(i * position * inv_freq[k])`. As on a device, a position out of range gives NaN.
    """
    members = _checks.unpack(x, (np.ndarray,), "a NumPy array")
    _checks.rotation_key(spec, inverse)
    positions = _checks.host_array("positions", positions)
    _checks.check_call(members, spec, positions, layout)

    by_axis = _checks.align_positions(positions.astype(np.float64), layout, spec.axes is not None)
    axes = list(spec.axes) if spec.axes and len(by_axis) > 1 else [0]
    by_pair = np.moveaxis(by_axis[axes], 0, -1)
    by_pair = np.where(np.abs(by_pair) < POSITION_LIMIT, by_pair, np.nan)
    with np.errstate(invalid="ignore"):
        turn = spec.attention_factor * _exp_i(-by_pair if inverse else by_pair, spec.inv_freq)
        return _checks.repack(x, [_rotate(member.astype(np.float64), turn, spec) for member in members])


def make_positions(
    tokens: int, *, offset: Any = 0, cu_seqlens: Any = None, cp: ContextParallel | None = None
) -> npt.NDArray[np.int32]:
    """The positions of this rank's `tokens` tokens, counted from `offset` and restarting at each sequence."""
    tokens = integer("tokens", tokens, least=0)
    offset, cu, cp = _packing_checks.check_positions(tokens, offset, cu_seqlens, cp, ())
    return _packing.positions(np, np.arange(tokens), _integers(offset), _integers(cu), cp).astype(np.int32)


def shard(x: Any, cp: ContextParallel | None, *, axis: int, cu_seqlens: Any = None) -> npt.NDArray[Any]:
    """The tokens of `x` that this rank holds."""
    axis, cu, cp = _packing_checks.check_shard(np.shape(x), cp, axis, cu_seqlens, ())
    rows, _ = _packing.shard_rows(np, np.arange(np.shape(x)[axis] // cp.size), _integers(cu), cp)
    return np.take(x, rows, axis)


def unshard(x: Any, cp: ContextParallel | None, *, axis: int, cu_seqlens: Any = None) -> npt.NDArray[Any]:
    """Puts all ranks' shards, concatenated in rank order, back in token order."""
    axis, cu, cp = _packing_checks.check_shard(np.shape(x), cp, axis, cu_seqlens, ())
    rows, _ = _packing.unshard_rows(np, np.arange(np.shape(x)[axis]), _integers(cu), cp)
    return np.take(x, rows, axis)


def _integers(values: Any) -> npt.NDArray[np.int64] | None:
    return None if values is None else np.array(values, np.int64)


def _rotate(x: _Floats, turn: npt.NDArray[np.complex128], spec: RopeSpec) -> _Floats:
    styles = spec.pairing.split("_to_")
    u_in, v_in = _partners(spec, styles[0], x.shape[-1])
    u_out, v_out = _partners(spec, styles[-1], x.shape[-1])
    rotated = (x[..., u_in] + 1j * x[..., v_in]) * turn
    out = x.copy()
    out[..., u_out], out[..., v_out] = rotated.real, rotated.imag
    return out


def _partners(spec: RopeSpec, style: str, width: int) -> npt.NDArray[np.intp]:
    """The two channels of each pair, as `[2, pairs]`."""
    channels = np.arange(width)
    channels = channels[: spec.rotary_dim] if spec.placement == "leading" else channels[-spec.rotary_dim :]
    return channels.reshape(2, -1) if style == "half" else channels.reshape(-1, 2).T


def _exp_i(position: _Floats, frequency: _Floats) -> npt.NDArray[np.complex128]:
    """exp(i * position * frequency).

    Even float64 rounds that product by 1e-7 near position 2**31. A 31-bit integer times the frequency's leading
    22 bits is exact, and what remains is small.
    """
    mantissa, exponent = np.frexp(frequency)
    leading = np.ldexp(np.round(mantissa * 2**22), exponent - 22)
    whole = np.trunc(position)
    remainder = whole * (frequency - leading) + (position - whole) * frequency
    return np.asarray(np.exp(1j * (whole * leading)) * np.exp(1j * remainder))
