"""The argument checks and shape rules of `apply`, for every framework.

They read only shapes and dtypes, so they run on tracers and under torch.compile.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from shared_specs._rotation import POSITION_LIMIT
from shared_specs._spec import RopeSpec
from shared_specs._values import choice, flag

LAYOUTS = ("bshd", "sbhd", "bhsd", "thd")
FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

_Shape = tuple[int, ...]


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def unpack(x: Any, array_types: tuple[type, ...], noun: str, name: str = "x") -> tuple[Any, ...]:
    """The members of `x`, which is one array or a tuple or list of them."""
    members = tuple(x) if isinstance(x, (tuple, list)) else (x,)
    if not members:
        raise ValueError(f"{name} is empty; pass {noun}, or a tuple of them such as (q, k)")
    for member in members:
        if not isinstance(member, array_types):
            raise TypeError(f"{name} must be {noun}, or a tuple or list of them; got {type(member).__name__}")
    return members


def check_arrays(array_types: tuple[type, ...], noun: str, **named: Any) -> None:
    for name, array in named.items():
        if not isinstance(array, array_types):
            raise TypeError(f"{name} must be {noun}, got {type(array).__name__}")


def check_float(name: str, array: Any) -> None:
    if dtype_name(array) not in FLOATS:
        raise TypeError(f"{name} has dtype {dtype_name(array)}; cast it to one of {FLOATS}")


def check_rank(name: str, array: Any, layout: str) -> None:
    if len(array.shape) != len(layout):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, but layout={layout!r} needs {len(layout)} dimensions; "
            f"reshape it, or name its layout from {LAYOUTS}"
        )


def repack(x: Any, members: Sequence[Any]) -> Any:
    """`members` in the structure of `x`."""
    if isinstance(x, list):
        return list(members)
    if isinstance(x, tuple):
        return type(x)(*members) if hasattr(x, "_fields") else tuple(members)
    return members[0]


def rotation_key(spec: RopeSpec, inverse: bool) -> str:
    if not isinstance(spec, RopeSpec):
        raise TypeError(f"spec must be a RopeSpec, got {type(spec).__name__}; the order is apply(x, spec, positions)")
    spec._require_fixed()
    return spec._keys[1] if flag("inverse", inverse) else spec._keys[0]


def batch_and_length(shape: Sequence[int], layout: str) -> tuple[int, int]:
    return (1, shape[0]) if layout == "thd" else (shape[layout.index("b")], shape[layout.index("s")])


def check_call(members: Sequence[Any], spec: RopeSpec, positions: Any, layout: str) -> None:
    check_members(members, spec.rotary_dim, layout)
    _check_position_dtype(positions)
    check_position_shape("positions", tuple(positions.shape), tuple(members[0].shape), layout, spec._axis_count)


def check_members(members: Sequence[Any], rotary_dim: int, layout: str) -> None:
    choice("layout", layout, LAYOUTS)
    for index, member in enumerate(members):
        name, shape = "x" if len(members) == 1 else f"x[{index}]", tuple(member.shape)
        check_float(name, member)
        check_rank(name, member, layout)
        if shape[-1] < rotary_dim:
            raise ValueError(
                f"{name} has shape {shape}, so its heads are narrower than rotary_dim={rotary_dim}; "
                f"use a rotary_dim of at most {shape[-1]}"
            )
        if batch_and_length(shape, layout) != batch_and_length(members[0].shape, layout):
            raise ValueError(
                f"{name} has shape {shape} and x[0] has {tuple(members[0].shape)}, which are different tokens in "
                f"layout={layout!r}; check the layout, or rotate them in separate calls"
            )


def _check_position_dtype(positions: Any) -> None:
    if dtype_name(positions) not in (*INTEGERS, "float32", "float64"):
        raise TypeError(
            f"positions has dtype {dtype_name(positions)}, which cannot count tokens exactly; "
            "make them as integers, float32 or float64"
        )


def check_position_shape(name: str, shape: _Shape, x_shape: _Shape, layout: str, axis_count: int) -> None:
    batch, length = batch_and_length(x_shape, layout)
    lead = (axis_count,) if axis_count else ()
    allowed: list[_Shape] = [(length,)]
    if layout != "thd":
        allowed += [(*lead, 1, length), (*lead, batch, length)]
    elif axis_count:
        allowed += [(axis_count, length)]
    hint = f"; a spec with axes takes its {axis_count} axes first, or rank 1 for text only" if axis_count else ""
    check_shape(name, shape, allowed, x_shape, layout, hint)


def check_shape(name: str, shape: _Shape, allowed: Sequence[_Shape], x_shape: _Shape, layout: str, hint: str) -> None:
    for option in allowed:
        if len(shape) == len(option) and shape == option:
            return
    options = " or ".join(dict.fromkeys(str(option) for option in allowed))
    raise ValueError(f"{name} has shape {shape}, but x {x_shape} in layout={layout!r} needs {options}{hint}")


def host_array(name: str, values: Any) -> npt.NDArray[Any]:
    if not isinstance(values, (np.ndarray, list, tuple, range)):
        raise TypeError(f"{name} must be an array of this framework, a NumPy array or a list; got {values!r:.80}")
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, got {values!r:.80}") from error


def host_positions(positions: Any) -> npt.NDArray[Any]:
    """Positions that the host can read, as an array, refused if one is out of range."""
    array = host_array("positions", positions)
    _check_position_dtype(array)
    if (bad := ~(np.abs(array.astype(np.float64)) < POSITION_LIMIT)).any():
        at = tuple(np.argwhere(bad)[0].tolist())
        raise ValueError(f"positions{list(at)} is {array[at]}; positions must be finite, with |p| < 2**31")
    return array


def align_positions(positions: Any, layout: str, has_axes: bool, trailing: int = 0) -> Any:
    """A view of checked positions as `[axes or 1, ...]`, where `...` broadcasts against `x.shape[:-1]`.

    A table with a row per token aligns in the same way, and keeps its one `trailing` dimension.
    """
    if positions.ndim - trailing == 1 or not has_axes:
        positions = positions[None]
    if layout == "thd":
        return positions[:, :, None]
    if positions.ndim - trailing == 2:
        positions = positions[:, None]
    if layout == "sbhd":
        positions = positions.swapaxes(1, 2)
    return positions[:, :, None] if layout == "bhsd" else positions[:, :, :, None]
