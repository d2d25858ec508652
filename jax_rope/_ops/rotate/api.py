"""The rotations, and `explain`."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jax_rope._ops.rotate.op import Rotate, Unrotated
from jax_rope._runtime import arguments, backends, dispatch, lowering
from jax_rope._runtime.sources import Sources, Unaligned
from shared_specs import RopeSpec, Tables, _checks
from shared_specs._backends import Explanation, choose

_Arrays = TypeVar("_Arrays")


@arguments.unwrapping
def apply(
    x: _Arrays,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    layout: str = "bshd",
    inverse: bool = False,
    backend: str = "auto",
) -> _Arrays:
    """Rotates queries or keys by their positions.

    Args:
        x: An array, or a tuple or list such as `(q, k)`. Members may differ in head count, width and dtype.
        spec: What to rotate, and how fast; or your own `Tables`, with their rows or None as `positions`.
        positions: The true position of each token: `[S]` or `[B or 1, S]`, or `[T]` for `"thd"`. A spec with
            `axes` takes `[A, B or 1, S]` or `[A, T]`, or rank 1 for text. One that is not finite or not below
            2**31 in size raises in a list or NumPy array, and gives NaN in a JAX array.
        layout: `"bshd"`, `"sbhd"`, `"bhsd"` or `"thd"`.
        inverse: Undoes the call that lacks it: its angles, its pairing and its amplitude.
        backend: `"auto"`, `"pallas"`, `"xla"`, or `"interpret"` to run the kernel on a CPU.

    Returns:
        Arrays with the structure, shapes and dtypes of `x`.
    """
    members = arguments.members(x, backend)
    by = arguments.sources(members, spec, positions, layout, inverse, per_head=True)
    return cast(_Arrays, _checks.repack(x, rotate_checked(tuple(members.values()), by, backend)))


def apply_cos_sin(
    x: _Arrays,
    cos: Any,
    sin: Any,
    *,
    rotary_dim: int,
    rows: Any = None,
    pairing: str = "half",
    placement: str = "leading",
    layout: str = "bshd",
    inverse: bool = False,
    backend: str = "auto",
) -> _Arrays:
    """`apply` with the caller's own cos and sin. `pairing` and `placement` are as in `RopeSpec`.

    Args:
        cos, sin: One row per token, as `[S, W]`, `[B or 1, S, W]` or `[T, W]`; or `[N, W]` with `rows`.
            `W` is `rotary_dim // 2`, one entry per pair, or `rotary_dim`, one per output channel.
        rows: Integers shaped like `apply`'s positions, which pick each token's row. One outside the table
            raises in a list or NumPy array, and gives NaN in a JAX array.
    """
    tables = Tables(cos, sin, rotary_dim=rotary_dim, pairing=pairing, placement=placement)
    return apply(x, tables, rows, layout=layout, inverse=inverse, backend=backend)


def apply_angles(
    x: _Arrays,
    angles: Any,
    *,
    rotary_dim: int,
    rows: Any = None,
    pairing: str = "half",
    placement: str = "leading",
    amplitude: float = 1.0,
    axes: Sequence[int] | None = None,
    layout: str = "bshd",
    inverse: bool = False,
    backend: str = "auto",
) -> _Arrays:
    """`apply_cos_sin` with `amplitude` times the cos and sin of `angles`.

    Args:
        angles: float32 or float64 radians. One that is not finite or not below 2**31 in size gives NaN.
        axes: The axis that each pair follows. `angles` then has one table per axis, along its first dimension.
    """
    tables = Tables.from_angles(
        angles, rotary_dim=rotary_dim, pairing=pairing, placement=placement, amplitude=amplitude, axes=axes
    )
    return apply(x, tables, rows, layout=layout, inverse=inverse, backend=backend)


@arguments.unwrapping
def explain(
    x: Any, spec: RopeSpec | Tables, positions: Any = None, *, layout: str = "bshd", backend: str = "auto"
) -> Explanation:
    """The `.backend` that `apply` would use, and the `.reason`. Launches nothing.

    Members of `x` are dispatched one by one. The answer is `"xla"` if any of them falls back.
    """
    members = arguments.members(x, backend)
    by = arguments.sources(members, spec, positions, layout, per_head=True)
    xs = list(members.values())
    op, tables = Rotate(by.rotation), Sources(tuple(map(jax.typeof, by.tables)), None)
    calls = [Unrotated((jax.typeof(member),), tables) for member in xs]
    for given in calls if backend == backends.INTERPRET else ():
        backends.refuse_to_interpret(op, given)
    obstacles = (backends.obstacle(op, given, backends.platform_of(x)) for given, x in zip(calls, xs, strict=True))
    return choose(backend, backends.KERNEL, backends.PORTABLE, next(filter(None, obstacles), None))


@lowering.jit_showing_slices
def rotate_checked(members: tuple[jax.Array, ...], by: Unaligned, backend: str) -> list[Any]:
    return dispatch.call(Rotate(by.rotation), Unrotated(tuple(map(jnp.asarray, members)), by.aligned()), backend)
