"""From a call's arguments to checked arrays and what their angles come from."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jax_rope._runtime import backends
from jax_rope._runtime.sources import Unaligned, split_positions
from shared_specs import RopeSpec, Tables, _checks, _members
from shared_specs._members import Members
from shared_specs._ops import factor as factor_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops import sources as source_rules
from shared_specs._qk_norm import Options, QkNorm
from shared_specs._rotation import decode
from shared_specs._values import choice

ARRAYS, _NOUN = (jax.Array, np.ndarray), "a JAX array"
_MOST_MEMBERS = 64  # A longer list holds positions, and searching it all would slow the call.
_Function = TypeVar("_Function", bound=Callable[..., Any])


jax.tree_util.register_pytree_node(Tables, lambda it: (it._tables, it._form), Tables._of)
jax.tree_util.register_dataclass(QkNorm, ["q_weight", "k_weight"], [*Options._fields, "values"])


def unwrapping(function: _Function) -> _Function:
    """Lets a public function take what stands for an array in `jax.numpy`, such as an `nnx.Param`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_unwrapped, args), **{name: _unwrapped(value) for name, value in kwargs.items()})

    return cast(_Function, call)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, (Tables, QkNorm)):
        return jax.tree.map(_unwrapped, value, is_leaf=lambda each: each is not value)
    if isinstance(value, (tuple, list)) and any(map(_may_change, value[:_MOST_MEMBERS])):
        return _checks.repack(value, list(map(_unwrapped, value)))
    return value.__jax_array__() if _is_wrapper(value) else value


def _may_change(value: Any) -> bool:
    return isinstance(value, (Tables, QkNorm)) or _is_wrapper(value)


def _is_wrapper(value: Any) -> bool:
    return hasattr(type(value), "__jax_array__") and not (
        isinstance(value, jax.Array) or jax.export.is_symbolic_dim(value)
    )


def is_visible(values: Any) -> bool:
    """Whether this is an array that the host can read without waiting."""
    if not isinstance(values, jax.Array) or isinstance(values, jax.core.Tracer) or not values.is_fully_addressable:
        return False
    return all(device.platform == "cpu" for device in values.devices()) and values.is_ready()  # type: ignore[attr-defined]


def _on_host(values: Any) -> Any:
    return np.asarray(values) if is_visible(values) else None


def readable(name: str, values: Any, check: Callable[[str, Any], Any]) -> Any:
    """Positions, rows or slots: a JAX array as it is, and anything else as the array that `check` makes of it."""
    values = stacked(values)
    return values if isinstance(values, jax.Array) else check(name, values)


def stacked(values: Any) -> Any:
    """`jit` makes a list of numbers a list of traced scalars, which this joins again. All else stays as it is."""
    is_traced = isinstance(values, (list, tuple)) and any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values)
    )
    return jax.numpy.asarray(values) if is_traced else values


def sources(
    xs: Mapping[str, Any],
    spec: RopeSpec | Tables | None,
    positions: Any,
    layout: str,
    inverse: bool = False,
    name: str = "positions",
    **allowed: bool,
) -> Unaligned:
    """The checked positions, or tables and rows.

    Args:
        xs: What rotates, under the names that the caller knows. They need only have shapes and dtypes.
        name: Of the argument that held `positions`.
        allowed: As in `rotation_key`.
    """
    rotation = decode(rotate_rules.rotation_key(spec, inverse, **allowed))
    if spec is None:  # No kernel reads these positions, which only say what the tokens are.
        source_rules.check_unrotated(xs, positions, layout)
        return Unaligned(rotation, layout, (), jax.numpy.zeros(rotate_rules.tokens(xs, layout)[1], np.int32))
    if isinstance(spec, Tables):
        _check_arrays(source_rules.by_name(spec))
    tables, per_token = source_rules.checked(xs, spec, positions, layout, name, readable, _on_host)
    if isinstance(per_token, np.ndarray):  # JAX would narrow 64-bit values to 32 bits before it split them.
        per_token = split_positions(per_token, np)
    by = Unaligned(rotation, layout, tuple(tables), per_token)
    return by.with_rates([x.dtype for x in xs.values()]) if isinstance(spec, RopeSpec) and spec._follows_length else by


def attention(
    xs: Mapping[str, Any], spec: Any, positions: Any, norm: Any, q_factor: Any, layout: str
) -> tuple[Members, Unaligned]:
    """The steps of q, k and v, and the `sources` with q's factor for each token."""
    by = sources(xs, spec, positions, layout, optional=True)
    scale, factor = factor_rules.checked(q_factor, xs, layout, readable)
    steps = _members.of_attention(norm, spec is not None, scale, factor is not None)
    return steps, by if factor is None else dataclasses.replace(by, factor=factor)


def members(x: Any, backend: str) -> dict[str, Any]:
    """The arrays of an argument that may be one, or a tuple or list of them, by name."""
    found = _checks.by_name(_checks.unpack(x, ARRAYS, _NOUN))
    check_arrays(backend, **found)
    return found


def check_arrays(backend: str, **named: Any) -> None:
    choice("backend", backend, backends.BACKENDS)
    _check_arrays(named)


def _check_arrays(named: Mapping[str, Any]) -> None:
    _checks.check_arrays(ARRAYS, _NOUN, **named)
    for name, array in named.items():
        if array.dtype.kind in "fiu" and jax.typeof(array).dtype != array.dtype:
            raise TypeError(f"{name} has dtype {array.dtype}, which JAX would narrow; cast it, or set jax_enable_x64")
