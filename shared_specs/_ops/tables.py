"""The rules of a call that has `Tables` in place of a spec."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from shared_specs import _checks, _values
from shared_specs._ops import rotate as rotate_rules
from shared_specs._tables import NAMES, Tables


def by_name(tables: Tables) -> dict[str, Any]:
    return dict(zip(NAMES[len(tables._tables)], tables._tables, strict=False))


def check_call(members: Mapping[str, Any], given: Tables, rows: Any, layout: str, rows_name: str) -> list[Any]:
    """Returns the arrays. One that broadcasts against x comes back as a view without its dimension for the heads."""
    tables, rotary_dim, axis_count = list(given._tables), given.rotary_dim, _values.constant(given._axis_count)
    rotate_rules.check_members(members, rotary_dim, layout)
    batch, length = rotate_rules.tokens(members, layout)
    if rows is not None and given._form.per_head:
        raise ValueError(
            f"tables with per_head=True have a row for each token, and take no {rows_name}; pick them first"
        )
    if rows is not None:
        _checks.check_integers(rows_name, rows)
        rotate_rules.check_position_shape(rows_name, rows, members, layout, axis_count)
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
            rotate_rules.check_shape(
                name,
                shape,
                allowed,
                members,
                layout,
                "; pass rows= (or rows after the Tables) to pick from a longer table",
            )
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


def host_rows(rows: Any, table: Any, name: str) -> npt.NDArray[Any]:
    """Rows that the host can read, as an array, refused if one is outside the table."""
    array = _checks.host_integers(name, rows)
    if table.ndim in (2, 3) and (bad := (array < 0) | (array >= table.shape[-2])).any():
        at = tuple(np.argwhere(bad)[0].tolist())
        raise ValueError(
            f"{name}{list(at)} is {array[at]}; it must be at least 0 and below the table's {table.shape[-2]}"
        )
    return array


def per_token_name(spec: Any, name: str) -> str:
    """What messages call the argument `name`. The manual calls `positions` rows once they follow `Tables`."""
    return name.replace("positions", "rows") if isinstance(spec, Tables) else name
