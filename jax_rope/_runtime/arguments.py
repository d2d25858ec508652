"""From a call's arguments to checked arrays and `Sources`."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope._runtime import backends
from jax_rope._runtime.sources import Positions, Sources, split_positions
from shared_specs import _checks, _layouts
from shared_specs._ops import rotate as rotate_rules
from shared_specs._rotation import Rotation, decode
from shared_specs._spec import RopeSpec
from shared_specs._values import choice

ARRAYS, NOUN = (jax.Array, np.ndarray), "a JAX array"


def with_positions(
    x: Any, spec: RopeSpec, positions: Any, layout: str, inverse: bool, backend: str
) -> tuple[tuple[Any, ...], Rotation, Any]:
    xs, rotation = members(x, backend), decode(rotate_rules.rotation_key(spec, inverse))
    positions = checked_positions(positions)
    rotate_rules.check_call(xs, spec, positions, layout)
    refuse_narrowing(("x", member) for member in xs)
    return xs, rotation, split(positions)


def checked_positions(positions: Any) -> Any:
    return positions if isinstance(positions, jax.Array) else rotate_rules.host_positions(positions)


def members(x: Any, backend: str) -> tuple[Any, ...]:
    choice("backend", backend, backends.BACKENDS)
    return _checks.unpack(x, ARRAYS, NOUN)


def check_arrays(backend: str, **named: Any) -> None:
    choice("backend", backend, backends.BACKENDS)
    _checks.check_arrays(ARRAYS, NOUN, **named)
    refuse_narrowing(named.items())


def refuse_narrowing(named: Iterable[tuple[str, Any]]) -> None:
    for name, array in named:
        if jax.typeof(array).dtype != array.dtype:
            raise TypeError(f"{name} has dtype {array.dtype}, which JAX would narrow; cast it, or set jax_enable_x64")


def split(positions: Any) -> Any:
    """Host values are split on the host: JAX would first narrow 64-bit values to 32 bits."""
    return split_positions(positions, np) if isinstance(positions, np.ndarray) else positions


def sources(given: Any, tables: tuple[Any, ...], rotation: Rotation, layout: str) -> Sources:
    """`given` is the positions, the rows or None, after `split`."""
    given, has_axes = jax.lax.stop_gradient(given), bool(rotation.axes)
    if given is not None and not isinstance(given, Positions):
        given = split_positions(given, jnp)
    return Sources(tables, given).map(
        lambda part: _layouts.align_positions(jnp.asarray(part), layout, has_axes, trailing=int(given is None)),
        lambda table: jnp.asarray(table if has_axes else table[None]),
    )
