"""The rules of what a call's angles come from: positions, or `Tables` and perhaps their rows.

`members` are what rotates, and `name` is the argument that held the positions or rows, as the caller knows them.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from shared_specs import _checks, _values
from shared_specs._ops import rotate as rotate_rules
from shared_specs._rotation import POSITION_LIMIT
from shared_specs._spec import RopeSpec
from shared_specs._tables import NAMES, Tables


def checked(
    members: Mapping[str, Any],
    spec: RopeSpec | Tables,
    per_token: Any,
    layout: str,
    name: str,
    readable: _checks.Readable,
    on_host: Callable[[Any], npt.NDArray[Any] | None],
) -> tuple[list[Any], Any]:
    """Any tables, and the positions or rows. `on_host` gives an array's values, if reading them takes no waiting."""
    name, in_range = per_token_name(spec, name), functools.partial(_in_range, spec)
    if per_token is not None or not isinstance(spec, Tables):
        per_token = readable(name, per_token, in_range)
    tables = check(members, spec, per_token, layout, name)
    if (values := on_host(per_token)) is not None:
        _checks.warn_if_refused(in_range, name, values)
    return tables, per_token


def check(members: Mapping[str, Any], spec: RopeSpec | Tables, per_token: Any, layout: str, name: str) -> list[Any]:
    """By shapes and dtypes alone. Returns any tables."""
    rotate_rules.check_members(members, spec.rotary_dim, layout)
    if isinstance(spec, Tables):
        return _check_tables(members, spec, per_token, layout, name)
    _check_position_dtype(name, per_token)
    _check_position_shape(name, per_token, members, layout, spec._axis_count)
    return []


def check_unrotated(members: Mapping[str, Any], positions: Any, layout: str) -> None:
    rotate_rules.check_members(members, 0, layout)
    if positions is not None:
        raise ValueError("positions is given, but spec is None, so nothing rotates; pass None for both, or a spec")


def _check_position_dtype(name: str, positions: Any) -> None:
    if _checks.dtype_name(positions) not in (*_checks.INTEGERS, "float32", "float64"):
        raise TypeError(
            f"{name} has dtype {_checks.dtype_name(positions)}, which cannot count tokens exactly; "
            "make them as integers, float32 or float64"
        )


def _check_position_shape(name: str, positions: Any, members: Mapping[str, Any], layout: str, axis_count: int) -> None:
    shape, (batch, length) = tuple(positions.shape), rotate_rules.tokens(members, layout)
    if not shape:
        if length == 1:
            return
        error, got = (TypeError, positions) if isinstance(positions, np.ndarray) else (ValueError, "a scalar")
        raise error(
            f"{name} must be an array with an entry for each of the {length} tokens, got {got}; "
            f"to count up from it, use make_positions({length}, offset=...)"
        )
    axis_count = _values.constant(axis_count)
    lead = (axis_count,) if axis_count else ()
    allowed: list[tuple[int, ...]] = [(length,)]
    if layout != "thd":
        allowed += [(*lead, 1, length), (*lead, batch, length)]
    elif axis_count:
        allowed += [(axis_count, length)]
    hint = f"; a spec with axes takes its {axis_count} axes first, or rank 1 for text only" if axis_count else ""
    rotate_rules.check_shape(name, shape, allowed, members, layout, hint)


def by_name(tables: Tables) -> dict[str, Any]:
    return dict(zip(NAMES[len(tables._tables)], tables._tables, strict=False))


def _check_tables(members: Mapping[str, Any], given: Tables, rows: Any, layout: str, rows_name: str) -> list[Any]:
    """Returns the arrays. One that broadcasts against x comes back as a view without its dimension for the heads."""
    tables, rotary_dim, axis_count = list(given._tables), given.rotary_dim, _values.constant(given._axis_count)
    batch, length = rotate_rules.tokens(members, layout)
    if rows is not None and given._form.per_head:
        raise ValueError(
            f"tables with per_head=True have a row for each token, and take no {rows_name}; pick them first"
        )
    if rows is not None:
        _checks.check_integers(rows_name, rows)
        _check_position_shape(rows_name, rows, members, layout, axis_count)
    lead = (axis_count,) if axis_count else ()
    for name, table in by_name(given).items():
        shape, dtype = tuple(table.shape), _checks.dtype_name(table)
        if name == "angles" and dtype not in ("float32", "float64") and not dtype.startswith("complex"):
            raise TypeError(f"angles has dtype {dtype}, which cannot hold an angle; compute them in float32 or float64")
        _checks.check_float(name, table)
        if not shape or (shape[-1] != rotary_dim // 2 and shape[-1] != rotary_dim):
            raise ValueError(
                f"{name} has shape {shape}, but rotary_dim={rotary_dim} needs a last dimension of "
                f"{rotary_dim // 2} (one entry per pair) or {rotary_dim} (one per channel)"
            )
        if rows is not None:
            if len(shape) != len(lead) + 2 or shape[:-2] != lead or (shape[-2] == 0 and batch * length > 0):
                raise ValueError(f"{name} has shape {shape}, but with rows it needs {(*lead, 'N > 0', shape[-1])}")
        elif given._form.per_head:
            _check_per_head(name, shape, members, layout)
        else:
            tokens = [(length,)] if layout == "thd" else [(length,), (1, length), (batch, length)]
            sizes = {"b": 1, "s": length, "t": length, "h": 1}
            tokens += [tuple([each[letter] for letter in layout[:-1]]) for each in (sizes, sizes | {"b": batch})]
            allowed = [(*lead, *option, shape[-1]) for option in tokens]
            hint = "; pass rows= (or rows after the Tables) to pick from a longer table"
            rotate_rules.check_shape(name, shape, allowed, members, layout, hint)
    if tuple(tables[0].shape) != tuple(tables[-1].shape):
        raise ValueError(f"cos has shape {tuple(tables[0].shape)} and sin {tuple(tables[-1].shape)}; make them alike")
    if given._form.per_head:
        return [table if table.ndim == len(layout) else table[None] for table in tables]
    if rows is not None or tables[0].ndim - len(lead) < len(layout):
        return tables
    tables = [table.squeeze(len(lead) + layout.index("h")) for table in tables]
    return [table.swapaxes(-3, -2) if layout == "sbhd" else table for table in tables]


def _check_per_head(name: str, shape: tuple[int, ...], members: Mapping[str, Any], layout: str) -> None:
    for each, member in members.items():
        whole = (*member.shape[:-1], shape[-1])
        allowed = [whole, tuple([1 if letter == "b" else size for letter, size in zip(layout, whole, strict=True)])]
        allowed += [whole[1:]] if layout.startswith("b") else []
        hint = "; with per_head=True, every array has as many heads as the tables"
        rotate_rules.check_shape(name, shape, allowed, {each: member}, layout, hint)


def _in_range(spec: RopeSpec | Tables, name: str, values: Any) -> npt.NDArray[Any]:
    """Positions or rows that the host can read, as an array, refused if one is out of range."""
    if not isinstance(spec, Tables):
        _check_position_dtype(name, positions := _checks.host_array(name, values))
        is_valid = np.abs(positions.astype(np.float64)) < POSITION_LIMIT
        _checks.check_entries(name, positions, is_valid, f"; {name} must be finite, with |p| < 2**31")
        return positions
    rows, table = _checks.host_integers(name, values), spec._tables[0]
    if table.ndim in (2, 3):
        rule = f"; it must be at least 0 and below the table's {table.shape[-2]}"
        _checks.check_entries(name, rows, (rows >= 0) & (rows < table.shape[-2]), rule)
    return rows


def per_token_name(spec: Any, name: str) -> str:
    """What messages call the argument `name`. The manual calls `positions` rows once they follow `Tables`."""
    return name.replace("positions", "rows") if isinstance(spec, Tables) else name
