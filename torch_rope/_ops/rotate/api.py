"""The rotations, and `explain`."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch

from shared_specs import RopeSpec, Tables, _checks
from shared_specs._backends import Explanation, choose
from shared_specs._ops import rotate as rotate_rules
from shared_specs._values import choice, flag
from torch_rope._ops.rotate.op import Rotate, Rotated, RotateInPlace
from torch_rope._runtime import arguments, backends, entry
from torch_rope._runtime.repeats import repeatable

_Tensors = TypeVar("_Tensors", bound=torch.Tensor | Sequence[torch.Tensor])


@repeatable
def apply(
    x: _Tensors,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    layout: str = "bshd",
    inverse: bool = False,
    backend: str = "auto",
    inplace: bool = False,
) -> _Tensors:
    """Rotates queries or keys by their positions.

    Args:
        x: A tensor, or a tuple or list such as `(q, k)`, with any strides. Members may differ in head count,
            width and dtype, and take one launch together.
        spec: What to rotate, and how fast; or your own `Tables`, with their rows or None as `positions`.
        positions: The true position of each token: `[S]` or `[B or 1, S]`, or `[T]` for `"thd"`. A spec with
            `axes` takes `[A, B or 1, S]` or `[A, T]`, or rank 1 for text. One that is not finite or not below
            2**31 in size raises in a list or NumPy array, and gives NaN in a tensor.
        layout: `"bshd"`, `"sbhd"`, `"bhsd"` or `"thd"`.
        inverse: Undoes the call that lacks it: its angles, its pairing and its amplitude.
        backend: `"auto"`, `"triton"` or `"torch"`.
        inplace: Overwrites the rotated channels of `x`, and touches no others.

    Returns:
        Tensors with the structure, shapes and dtypes of `x`.
    """
    key, xs = rotate_rules.rotation_key(spec, inverse, per_head=True), arguments.members(x)
    given = Rotated([*xs.values()], arguments.sources(xs, spec, positions, layout))
    op = (RotateInPlace if flag("inplace", inplace) else Rotate)(key, layout)
    outs = entry.run(op, given, backend)
    return x if inplace else cast(_Tensors, _checks.repack(x, outs))


@repeatable
def apply_cos_sin(
    x: _Tensors,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    rotary_dim: int,
    rows: Any = None,
    pairing: str = "half",
    placement: str = "leading",
    layout: str = "bshd",
    inverse: bool = False,
    backend: str = "auto",
    inplace: bool = False,
) -> _Tensors:
    """`apply` with the caller's own cos and sin. `pairing` and `placement` are as in `RopeSpec`.

    Args:
        cos, sin: One row per token, as `[S, W]`, `[B or 1, S, W]` or `[T, W]`; or `[N, W]` with `rows`.
            `W` is `rotary_dim // 2`, one entry per pair, or `rotary_dim`, one per output channel.
        rows: Integers shaped like `apply`'s positions, which pick each token's row. One outside the table
            raises in a list or NumPy array, and gives NaN in a tensor.
    """
    tables = Tables(cos, sin, rotary_dim=rotary_dim, pairing=pairing, placement=placement)
    return apply(x, tables, rows, layout=layout, inverse=inverse, backend=backend, inplace=inplace)


@repeatable
def apply_angles(
    x: _Tensors,
    angles: torch.Tensor,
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
    inplace: bool = False,
) -> _Tensors:
    """`apply_cos_sin` with `amplitude` times the cos and sin of `angles`.

    Args:
        angles: float32 or float64 radians. One that is not finite or not below 2**31 in size gives NaN.
        axes: The axis that each pair follows. `angles` then has one table per axis, along its first dimension.
    """
    tables = Tables.from_angles(
        angles, rotary_dim=rotary_dim, pairing=pairing, placement=placement, amplitude=amplitude, axes=axes
    )
    return apply(x, tables, rows, layout=layout, inverse=inverse, backend=backend, inplace=inplace)


def explain(
    x: Any, spec: RopeSpec | Tables, positions: Any = None, *, layout: str = "bshd", backend: str = "auto"
) -> Explanation:
    """The `.backend` that `apply` would use, and the `.reason`. Launches nothing."""
    key, xs = rotate_rules.rotation_key(spec, False, per_head=True), arguments.members(x)
    given = Rotated([*xs.values()], arguments.checked_sources(xs, spec, positions, layout, xs, "positions"))
    named = choice("backend", backend, backends.BACKENDS) == backends.KERNEL
    obstacle = backends.device_obstacle(given.x[0].device, named) or Rotate(key, layout).obstacle(given)
    return choose(backend, backends.KERNEL, backends.PORTABLE, obstacle)
