"""`apply` and `explain`."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch

from shared_specs import _checks
from shared_specs._backends import Explanation, choose
from shared_specs._spec import RopeSpec
from shared_specs._values import choice, flag
from torch_rope import _dispatch, _dtensor, _entry, _host, _ops, _repeats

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
    signature = None
    if inplace is False and not torch.compiler.is_compiling():
        signature = _repeats.signature(x, spec, positions, layout, inverse, backend)
        if (repeated := _repeats.run(signature, x, positions)) is not None:
            return cast(_Tensors, _checks.repack(x, repeated))
    xs, key, positions = checked(x, spec, positions, layout, inverse, backend)
    flag("inplace", inplace)
    if not isinstance(positions, torch.Tensor):
        positions = _host.to_device(positions, xs[0].device)
    if any(hasattr(tensor, "device_mesh") for tensor in (*xs, positions)):
        outs = _dtensor.rotate(xs, positions, key, layout, backend, inplace, spec.axes is not None)
    else:
        outs = _entry.rotate(xs, positions, key, layout, backend, inplace)
    if signature is not None and _ops.uses_kernel(xs, key, backend):
        _repeats.remember(signature, _ops.launch().prepared(xs, outs, positions, key, layout))
    return x if inplace else cast(_Tensors, _checks.repack(x, outs))


def explain(x: Any, spec: RopeSpec, positions: Any, *, layout: str = "bshd", backend: str = "auto") -> Explanation:
    """The `.backend` that `apply` would use, and the `.reason`. Launches nothing."""
    xs, key, _ = checked(x, spec, positions, layout, False, backend)
    return choose(backend, _dispatch.KERNEL, _dispatch.PORTABLE, _dispatch.obstacle(xs, key, backend))


def checked(
    x: Any, spec: RopeSpec, positions: Any, layout: str, inverse: bool, backend: str
) -> tuple[tuple[torch.Tensor, ...], str, Any]:
    xs = _checks.unpack(x, (torch.Tensor,), "a torch.Tensor")
    key = _checks.rotation_key(spec, inverse)
    choice("backend", backend, _dispatch.BACKENDS)
    on_device = isinstance(positions, torch.Tensor)
    device = xs[0].device
    for index, tensor in enumerate((*xs, positions) if on_device else xs):
        if tensor.device != device or tensor.layout != torch.strided or tensor.is_nested:
            name = f"x[{index}]" if index < len(xs) else "positions"
            if tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device} and x on {device}; move them to one device")
            raise TypeError(f"{name} is sparse or nested; pass a dense tensor, in layout='thd' if it is packed")
    if not on_device:
        positions = _host.positions(positions, device)
    _checks.check_call(xs, spec, positions, layout)
    return xs, key, positions
