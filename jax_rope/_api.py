"""`apply` and `explain`."""

import functools
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope import _dispatch, _maths, _primitive
from jax_rope._maths import Positions
from shared_specs import _checks
from shared_specs._backends import Explanation, choose
from shared_specs._rotation import Rotation, decode
from shared_specs._spec import RopeSpec
from shared_specs._values import choice

_Arrays = TypeVar("_Arrays")


def apply(
    x: _Arrays,
    spec: RopeSpec,
    positions: Any,
    *,
    layout: str = "bshd",
    inverse: bool = False,
    backend: str = "auto",
) -> _Arrays:
    """Rotates queries or keys by their positions.

    Args:
        x: An array, or a tuple or list such as `(q, k)`. Members may differ in head count, width and dtype.
        spec: What to rotate, and how fast.
        positions: The true position of each token: `[S]` or `[B or 1, S]`, or `[T]` for `"thd"`. A spec with
            `axes` takes `[A, B or 1, S]` or `[A, T]`, or rank 1 for text. One that is not finite or not below
            2**31 in size raises in a list or NumPy array, and gives NaN in a JAX array.
        layout: `"bshd"`, `"sbhd"`, `"bhsd"` or `"thd"`.
        inverse: Negates the angles.
        backend: `"auto"`, `"pallas"`, `"xla"`, or `"interpret"` to run the kernel on a CPU.

    Returns:
        Arrays with the structure, shapes and dtypes of `x`.
    """
    members, rotation, positions = _checked(x, spec, positions, layout, inverse, backend)
    if not isinstance(positions, jax.Array):
        # Split on the host: JAX would first narrow 64-bit values to 32 bits.
        positions = _maths.split_positions(positions, np)
    return cast(_Arrays, _checks.repack(x, rotate_checked(members, positions, rotation, layout, backend)))


def explain(x: Any, spec: RopeSpec, positions: Any, *, layout: str = "bshd", backend: str = "auto") -> Explanation:
    """The `.backend` that `apply` would use, and the `.reason`. Launches nothing.

    Members of `x` are dispatched one by one. The answer is `"xla"` if any of them falls back.
    """
    members, rotation, _ = _checked(x, spec, positions, layout, False, backend)
    if backend == _dispatch.INTERPRET:
        for member in members:
            _dispatch.require_interpretable(member, rotation)
    obstacles = (_dispatch.obstacle(jax.typeof(m), rotation, _dispatch.platform_of(m)) for m in members)
    return choose(backend, _dispatch.KERNEL, _dispatch.PORTABLE, next(filter(None, obstacles), None))


def _checked(
    x: Any, spec: RopeSpec, positions: Any, layout: str, inverse: bool, backend: str
) -> tuple[tuple[Any, ...], Rotation, Any]:
    members = _checks.unpack(x, (jax.Array, np.ndarray), "a JAX array")
    rotation = decode(_checks.rotation_key(spec, inverse))
    choice("backend", backend, _dispatch.BACKENDS)
    if not isinstance(positions, jax.Array):
        positions = _checks.host_positions(positions)
    _checks.check_call(members, spec, positions, layout)
    for member in members:
        if jax.typeof(member).dtype != member.dtype:
            raise TypeError(f"x has dtype {member.dtype}, which JAX would narrow; cast it, or set jax_enable_x64")
    return members, rotation, positions


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def rotate_checked(
    members: tuple[jax.Array, ...], given: Any, rotation: Rotation, layout: str, backend: str
) -> list[Any]:
    given = jax.lax.stop_gradient(given)
    positions = given if isinstance(given, Positions) else _maths.split_positions(given, jnp)
    positions = positions.map(lambda part: _checks.align_positions(jnp.asarray(part), layout, bool(rotation.axes)))
    return [_primitive.rotate(jnp.asarray(member), positions, rotation, backend) for member in members]
