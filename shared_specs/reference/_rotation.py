"""The rotation, by positions or by the caller's tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from shared_specs import _checks, _layouts
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops import sources as source_rules
from shared_specs._rotation import POSITION_LIMIT
from shared_specs._spec import RopeSpec
from shared_specs._tables import Form, Tables

_Floats = npt.NDArray[np.float64]
_Complexes = npt.NDArray[np.complex128]


def apply(
    x: Any, spec: RopeSpec | Tables, positions: Any = None, *, layout: str = "bshd", inverse: bool = False
) -> Any:
    """Rotates `x`, an array or a tuple or list of arrays, and returns float64.

    Pair k of a head, read as the complex number u + iv, is multiplied by
    `attention_factor * exp(i * position * inv_freq[k])`. As on a device, a position out of range gives NaN.
    With `inverse`, it finds the `x` that would have given this one.
    """
    members = _checks.unpack(x, (np.ndarray,), "a NumPy array")
    rotate_rules.rotation_key(spec, inverse, per_head=True)
    tables, positions = sources(_checks.by_name(members), spec, positions, layout, per_head=True)
    if isinstance(spec, Tables):
        return _checks.repack(x, _by_tables(members, spec._form, tables, positions, layout, inverse))

    by_axis = _layouts.align_positions(positions.astype(np.float64), layout, spec.axes is not None)
    axes = list(spec.axes) if spec.axes and len(by_axis) > 1 else [0]
    by_pair = np.moveaxis(by_axis[axes], 0, -1)
    by_pair = np.where(np.abs(by_pair) < POSITION_LIMIT, by_pair, np.nan)
    with np.errstate(invalid="ignore"):
        turn = spec.attention_factor * _exp_i(by_pair, spec.inv_freq)
        step = _undo if inverse else _rotate
        return _checks.repack(x, [step(member.astype(np.float64), turn, turn, spec) for member in members])


def apply_cos_sin(
    x: Any,
    cos: Any,
    sin: Any,
    *,
    rotary_dim: int,
    rows: Any = None,
    pairing: str = "half",
    placement: str = "leading",
    layout: str = "bshd",
    inverse: bool = False,
) -> Any:
    """Rotates `x` by the caller's tables, which have one entry per pair or one per output channel.

    A pair's first output is the real part of `(u + iv) * (cos + i sin)` and its second the imaginary part,
    each with its own channel's entries. As on a device, a row outside the table gives NaN.
    """
    tables = Tables(cos, sin, rotary_dim=rotary_dim, pairing=pairing, placement=placement)
    return apply(x, tables, rows, layout=layout, inverse=inverse)


def apply_angles(
    x: Any,
    angles: Any,
    *,
    rotary_dim: int,
    rows: Any = None,
    pairing: str = "half",
    placement: str = "leading",
    amplitude: float = 1.0,
    axes: Any = None,
    layout: str = "bshd",
    inverse: bool = False,
) -> Any:
    """`apply_cos_sin` with `amplitude` times the cos and sin of `angles`, which have the range of positions."""
    tables = Tables.from_angles(
        angles, rotary_dim=rotary_dim, pairing=pairing, placement=placement, amplitude=amplitude, axes=axes
    )
    return apply(x, tables, rows, layout=layout, inverse=inverse)


def sources(
    members: Mapping[str, Any],
    spec: RopeSpec | Tables | None,
    per_token: Any,
    layout: str,
    name: str = "positions",
    per_head: bool = False,
) -> tuple[list[Any], Any]:
    """Any tables, and the positions or rows, as checked arrays. `members` and `name` are as the caller knows them."""
    if spec is None:
        source_rules.check_unrotated(members, per_token, layout)
        return [], None
    rotate_rules.rotation_key(spec, False, per_head=per_head)
    name = source_rules.per_token_name(spec, name)
    if not isinstance(spec, Tables):
        positions = _checks.host_array(name, per_token)
        return source_rules.check(members, spec, positions, layout, name), positions
    tables = [_checks.host_array(*named) for named in source_rules.by_name(spec).items()]
    rows = None if per_token is None else _checks.host_integers(name, per_token)
    return source_rules.check(members, Tables._of(spec._form, tables), rows, layout, name), rows


def _by_tables(
    members: Sequence[Any], form: Form, tables: Sequence[Any], rows: Any, layout: str, inverse: bool
) -> list[_Floats]:
    entries = [_entries(table.astype(np.float64), rows, form, layout) for table in tables]
    with np.errstate(invalid="ignore", divide="ignore"):
        if len(entries) == 1:
            turns = form.amplitude * np.exp(1j * np.where(np.abs(entries[0]) < POSITION_LIMIT, entries[0], np.nan))
        else:
            turns = entries[0] + 1j * entries[1]
        first, second = turns.conj() if form.conjugated else turns
        step = _undo if inverse else _rotate
        return [step(member.astype(np.float64), first, second, form) for member in members]


def _entries(table: _Floats, rows: Any, spec: Form, layout: str) -> _Floats:
    """A table's values for the first and second channel of each pair, as `[2, ..., pairs]`."""
    pairs = spec.rotary_dim // 2
    if rows is None:
        by_axis = _layouts.align_table(table, layout, bool(spec.axes), spec.per_head)
    else:
        table = table if spec.axes else table[None]
        rows = _layouts.align_positions(rows, layout, bool(spec.axes))
        rows = np.where((rows >= 0) & (rows < table.shape[1]), rows.astype(np.int64), table.shape[1])
        padded = np.pad(table, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
        by_axis = np.stack([plane[rows[axis % len(rows)]] for axis, plane in enumerate(padded)])
    if table.shape[-1] == pairs:
        columns = np.tile(np.arange(pairs), (2, 1))
    else:
        columns = _partners(spec, spec.pairing.split("_to_")[-1], spec.rotary_dim)
    return np.moveaxis(by_axis[np.array(spec.axes or [0] * pairs), ..., columns], 1, -1)


def _rotate(x: _Floats, first_turn: _Complexes, second_turn: _Complexes, spec: RopeSpec | Form) -> _Floats:
    styles = spec.pairing.split("_to_")
    u_in, v_in = _partners(spec, styles[0], x.shape[-1])
    u_out, v_out = _partners(spec, styles[-1], x.shape[-1])
    pairs = x[..., u_in] + 1j * x[..., v_in]
    out = x.copy()
    out[..., u_out], out[..., v_out] = (pairs * first_turn).real, (pairs * second_turn).imag
    return out


def _undo(x: _Floats, first_turn: _Complexes, second_turn: _Complexes, spec: RopeSpec | Form) -> _Floats:
    """Solves `_rotate`'s two equations for u and v."""
    styles = spec.pairing.split("_to_")
    u_in, v_in = _partners(spec, styles[0], x.shape[-1])
    u_out, v_out = _partners(spec, styles[-1], x.shape[-1])
    determinant = (first_turn * second_turn.conj()).real
    pairs = (x[..., u_out] * second_turn.conj() + 1j * x[..., v_out] * first_turn.conj()) / determinant
    out = x.copy()
    out[..., u_in], out[..., v_in] = pairs.real, pairs.imag
    return out


def _partners(spec: RopeSpec | Form, style: str, width: int) -> npt.NDArray[np.intp]:
    """The two channels of each pair, as `[2, pairs]`."""
    channels = np.arange(width)
    channels = channels[: spec.rotary_dim] if spec.placement == "leading" else channels[-spec.rotary_dim :]
    return channels.reshape(2, -1) if style == "half" else channels.reshape(-1, 2).T


def _exp_i(position: _Floats, frequency: _Floats) -> _Complexes:
    """exp(i * position * frequency).

    Even float64 rounds that product by 1e-7 near position 2**31. A 31-bit integer times the frequency's leading
    22 bits is exact, and what remains is small.
    """
    mantissa, exponent = np.frexp(frequency)
    leading = np.ldexp(np.round(mantissa * 2**22), exponent - 22)
    whole = np.trunc(position)
    remainder = whole * (frequency - leading) + (position - whole) * frequency
    return np.asarray(np.exp(1j * (whole * leading)) * np.exp(1j * remainder))
