"""The rules of `apply`, which every operation that rotates follows too."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from shared_specs import _values
from shared_specs._checks import INTEGERS, check_float, dtype_name, host_array
from shared_specs._layouts import LAYOUTS, batch_and_length, check_rank
from shared_specs._rotation import NO_ROTATION, POSITION_LIMIT
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from shared_specs._values import choice, flag

_Shape = tuple[int, ...]


def rotation_key(spec: RopeSpec | Tables | None, inverse: bool, optional: bool = False, per_head: bool = False) -> str:
    """The last two say whether the call takes None, and tables for each head."""
    if spec is None and optional:
        return NO_ROTATION
    if isinstance(spec, Tables) and spec._form.per_head and not per_head:
        raise ValueError("tables with per_head=True are for apply and rms_norm_apply; rotate q and k with those")
    if not isinstance(spec, (RopeSpec, Tables)):
        raise TypeError(
            f"spec must be a RopeSpec, got {type(spec).__name__}; the order is apply(x, spec, positions), "
            "and your own cos and sin go in as Tables(cos, sin, rotary_dim=...)"
        )
    return spec._key(flag("inverse", inverse))


def rotary_dim(spec: RopeSpec | Tables | None) -> int:
    return 0 if spec is None else spec.rotary_dim


def check_module_spec(spec: RopeSpec) -> None:
    if isinstance(spec, Tables):
        raise TypeError("a module keeps no tables, so spec must be a RopeSpec; pass Tables to apply or qkv.project")
    rotation_key(spec, inverse=False)


def check_unrotated(members: Mapping[str, Any], positions: Any, layout: str) -> None:
    check_members(members, 0, layout)
    if positions is not None:
        raise ValueError("positions is given, but spec is None, so nothing rotates; pass None for both, or a spec")


def check_call(members: Mapping[str, Any], spec: RopeSpec, positions: Any, layout: str, name: str) -> None:
    """`members` are what rotates, and `name` is the argument that held `positions`, as the caller knows them."""
    check_members(members, spec.rotary_dim, layout)
    _check_position_dtype(name, positions)
    check_position_shape(name, positions, members, layout, spec._axis_count)


def check_members(members: Mapping[str, Any], rotary_dim: int, layout: str) -> None:
    choice("layout", layout, LAYOUTS)
    for name, member in members.items():
        check_float(name, member)
        check_rank(name, member, layout)
        if member.shape[-1] < rotary_dim:
            raise ValueError(
                f"{name} has shape {tuple(member.shape)}, so its heads are narrower than rotary_dim={rotary_dim}; "
                f"use a rotary_dim of at most {member.shape[-1]}"
            )
        if batch_and_length(member.shape, layout) != tokens(members, layout):
            first = next(iter(members))
            raise ValueError(
                f"{name} has shape {tuple(member.shape)} and {first} has {tuple(members[first].shape)}, which are "
                f"different tokens in layout={layout!r}; check the layout, or rotate them in separate calls"
            )


def tokens(members: Mapping[str, Any], layout: str) -> tuple[int, int]:
    """The batch size and the length."""
    return batch_and_length(members[next(iter(members))].shape, layout)


def _check_position_dtype(name: str, positions: Any) -> None:
    if dtype_name(positions) not in (*INTEGERS, "float32", "float64"):
        raise TypeError(
            f"{name} has dtype {dtype_name(positions)}, which cannot count tokens exactly; "
            "make them as integers, float32 or float64"
        )


def check_position_shape(name: str, positions: Any, members: Mapping[str, Any], layout: str, axis_count: int) -> None:
    shape, (batch, length) = tuple(positions.shape), tokens(members, layout)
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
    allowed: list[_Shape] = [(length,)]
    if layout != "thd":
        allowed += [(*lead, 1, length), (*lead, batch, length)]
    elif axis_count:
        allowed += [(axis_count, length)]
    hint = f"; a spec with axes takes its {axis_count} axes first, or rank 1 for text only" if axis_count else ""
    check_shape(name, shape, allowed, members, layout, hint)


def check_shape(
    name: str, shape: _Shape, allowed: Sequence[_Shape], members: Mapping[str, Any], layout: str, hint: str
) -> None:
    for option in allowed:
        if len(shape) == len(option) and shape == option:
            return
    options = " or ".join(dict.fromkeys(str(option) for option in allowed))
    first = next(iter(members))
    raise ValueError(
        f"{name} has shape {shape}, but {first} {tuple(members[first].shape)} in layout={layout!r} needs "
        f"{options}{hint}"
    )


def host_positions(positions: Any, name: str = "positions") -> npt.NDArray[Any]:
    """Positions that the host can read, as an array, refused if one is out of range."""
    array = host_array(name, positions)
    _check_position_dtype(name, array)
    if (bad := ~(np.abs(array.astype(np.float64)) < POSITION_LIMIT)).any():
        at = tuple(np.argwhere(bad)[0].tolist())
        raise ValueError(f"{name}{list(at)} is {array[at]}; {name} must be finite, with |p| < 2**31")
    return array
