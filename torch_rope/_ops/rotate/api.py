"""The rotations, and `explain`."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch

from shared_specs import _checks
from shared_specs._backends import Explanation, choose
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops import tables as table_rules
from shared_specs._spec import RopeSpec
from shared_specs._values import choice, flag
from torch_rope._ops.rotate import op as _ops
from torch_rope._runtime import arguments as _arguments
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import compat as _compat
from torch_rope._runtime import entry as _entry
from torch_rope._runtime import host as _host
from torch_rope._runtime import mutation as _inplace
from torch_rope._runtime import repeats as _repeats
from torch_rope._runtime import sharding as _dtensor

_Tensors = TypeVar("_Tensors", bound=torch.Tensor | Sequence[torch.Tensor])


def apply(
    x: _Tensors,
    spec: RopeSpec,
    positions: Any,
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
        spec: What to rotate, and how fast.
        positions: The true position of each token: `[S]` or `[B or 1, S]`, or `[T]` for `"thd"`. A spec with
            `axes` takes `[A, B or 1, S]` or `[A, T]`, or rank 1 for text. One that is not finite or not below
            2**31 in size raises in a list or NumPy array, and gives NaN in a tensor.
        layout: `"bshd"`, `"sbhd"`, `"bhsd"` or `"thd"`.
        inverse: Negates the angles.
        backend: `"auto"`, `"triton"` or `"torch"`.
        inplace: Overwrites the rotated channels of `x`, and touches no others.

    Returns:
        Tensors with the structure, shapes and dtypes of `x`.
    """
    key = rotate_rules.rotation_key(spec, inverse)
    if (repeated := _repeat(x, (positions,), key, layout, backend, inplace)) is not None:
        return repeated
    xs, sources = _arguments.with_positions(x, spec, positions, layout)
    return _rotate(x, xs, sources, 0, spec.axes is not None, key, layout, backend, inplace)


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
    form = (pairing, placement, 1.0, None, inverse)
    return _by_tables(x, (cos, sin), rows, rotary_dim, form, layout, backend, inplace)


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
    form = (pairing, placement, _compat.constant(amplitude), axes, inverse)
    return _by_tables(x, (angles,), rows, rotary_dim, form, layout, backend, inplace)


def explain(x: Any, spec: RopeSpec, positions: Any, *, layout: str = "bshd", backend: str = "auto") -> Explanation:
    """The `.backend` that `apply` would use, and the `.reason`. Launches nothing."""
    key = rotate_rules.rotation_key(spec, False)
    xs, _ = _arguments.with_positions(x, spec, positions, layout)
    choice("backend", backend, _dispatch.BACKENDS)
    return choose(backend, _dispatch.KERNEL, _dispatch.PORTABLE, _dispatch.obstacle(xs, (), key, backend))


def _by_tables(
    x: _Tensors,
    tables: tuple[torch.Tensor, ...],
    rows: Any,
    rotary_dim: int,
    form: tuple[str, str, float, Any, bool],
    layout: str,
    backend: str,
    inplace: bool,
) -> _Tensors:
    rotary_dim = _compat.constant(rotary_dim)
    key, axis_count = table_rules.rotation_key(len(tables), rotary_dim, *form)
    if (repeated := _repeat(x, tables if rows is None else (*tables, rows), key, layout, backend, inplace)) is not None:
        return repeated
    xs, sources = _arguments.with_tables(x, tables, rows, rotary_dim, axis_count, layout)
    return _rotate(x, xs, sources, len(tables), axis_count > 0, key, layout, backend, inplace)


def _repeat(
    x: _Tensors, sources: tuple[Any, ...], key: str, layout: str, backend: str, inplace: bool
) -> _Tensors | None:
    if type(inplace) is not bool or torch.compiler.is_compiling():
        return None
    signature = _repeats.signature(x, sources, key, layout, backend, inplace)
    if (repeat := _repeats.recall(signature)) is None:
        return None
    if inplace:
        return x if repeat(_repeats.members(x), sources) else None
    return cast(_Tensors, _checks.repack(x, _repeats.launch(repeat, _repeats.members(x), sources)))


def _rotate(
    x: _Tensors,
    xs: tuple[torch.Tensor, ...],
    sources: tuple[Any, ...],
    tables: int,
    has_axes: bool,
    key: str,
    layout: str,
    backend: str,
    inplace: bool,
) -> _Tensors:
    choice("backend", backend, _dispatch.BACKENDS)
    flag("inplace", inplace)
    sources = _host.all_to_device(sources, xs[0].device)
    if _dtensor.among((*xs, *sources)):
        outs = _dtensor.rotate(xs, sources, tables, has_axes, key, layout, backend, inplace)
    else:
        outs = _entry.rotate(xs, sources, key, layout, backend, inplace)
    if not torch.compiler.is_compiling():
        signature = _repeats.signature(xs, sources, key, layout, backend, inplace)
        if signature is not None and _ops.uses_kernel(xs, sources, key, backend):
            launcher = _ops.launch().prepared(xs, xs if inplace else outs, sources, key, layout)
            _repeats.remember(signature, _inplace.repeater(launcher, xs, sources) if inplace else launcher)
    return x if inplace else cast(_Tensors, _checks.repack(x, outs))
