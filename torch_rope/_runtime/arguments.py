"""Checks a call's tensors, and returns its members and sources. Positions or rows from the host stay there."""

from typing import Any

import torch

from shared_specs import _checks
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops import tables as table_rules
from shared_specs._spec import RopeSpec
from torch_rope._runtime import host as _host

_Checked = tuple[tuple[torch.Tensor, ...], tuple[Any, ...]]


def with_positions(x: Any, spec: RopeSpec, positions: Any, layout: str) -> _Checked:
    xs = _members(x, {"positions": positions})
    positions = _host.checked(positions, rotate_rules.host_positions, xs[0].device)
    rotate_rules.check_call(xs, spec, positions, layout)
    return xs, (positions,)


def with_tables(x: Any, tables: tuple[Any, ...], rows: Any, rotary_dim: int, axis_count: int, layout: str) -> _Checked:
    sources = dict(zip(table_rules.NAMES[len(tables)], (*tables, rows), strict=True))
    xs = _members(x, sources)
    for name, table in sources.items():
        if name != "rows" and not isinstance(table, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(table).__name__}")
    if rows is not None:
        rows = _host.checked(rows, lambda values: table_rules.host_rows(values, tables[0]), xs[0].device)
    table_rules.check_call(xs, tables, rows, rotary_dim, axis_count, layout)
    return xs, tables if rows is None else (*tables, rows)


def _members(x: Any, sources: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    xs = _checks.unpack(x, (torch.Tensor,), "a torch.Tensor")
    _check_placement([*[(f"x[{index}]", member) for index, member in enumerate(xs)], *sources.items()])
    return xs


def check_tensors(**named: Any) -> None:
    _checks.check_arrays((torch.Tensor,), "a torch.Tensor", **named)
    _check_placement(list(named.items()))


def _check_placement(named: list[tuple[str, Any]]) -> None:
    """Every tensor must be dense, and on the device of the first."""
    first, device = named[0][0].removesuffix("[0]"), named[0][1].device
    for name, tensor in named:
        if not isinstance(tensor, torch.Tensor):
            continue
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} and {first} on {device}; move them to one device")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} is sparse or nested; pass a dense tensor, in layout='thd' if it is packed")
