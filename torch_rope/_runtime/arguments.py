"""From a call's arguments to checked tensors and `Sources`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shared_specs import RopeSpec, _checks, _members
from shared_specs._members import Members
from shared_specs._ops import factor as factor_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops import sources as source_rules
from shared_specs._tables import NAMES, Tables
from torch_rope._runtime import compat, repeats
from torch_rope._runtime.sources import Sources

_TYPES = (torch.Tensor,), "a torch.Tensor"


def members(x: Any) -> dict[str, torch.Tensor]:
    """The tensors of an argument that may be one, or a tuple or list of them, by name."""
    found = _checks.by_name(_checks.unpack(x, *_TYPES))
    _check_placement(found)
    return found


def check_tensors(**named: Any) -> None:
    _checks.check_arrays(*_TYPES, **named)
    _check_placement(named)


def as_for_linear(x: Any) -> Any:
    """A factor of a product, as autocast would hand it to `F.linear`. It leaves float64 and integers alone."""
    if not isinstance(x, torch.Tensor) or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    dtype = compat.autocast_dtype(x.device)
    return x if dtype is None else x.to(dtype)


def sources(
    xs: Mapping[str, Any],
    spec: RopeSpec | Tables | None,
    per_token: Any,
    layout: str,
    near: Mapping[str, torch.Tensor] | None = None,
    name: str = "positions",
) -> Sources:
    """The checked positions, or tables and rows, on the device.

    Args:
        xs: What rotates, under the names that the caller knows.
        near: If `xs` are only shapes, a tensor on their device, under its name.
        name: Of the argument that held `per_token`.
    """
    if spec is None:
        source_rules.check_unrotated(xs, per_token, layout)
        return Sources()
    near = near or xs
    found = checked_sources(xs, spec, per_token, layout, near, name)
    if found.per_token is None:
        return found
    on_device = beside(near[next(iter(near))], found.per_token)
    return Sources(*found[:3], **{"positions" if found.rows is None else "rows": on_device})


def attention(
    xs: Mapping[str, Any], spec: Any, positions: Any, norm: Any, q_factor: Any, layout: str, near: Mapping[str, Any]
) -> tuple[Members, Sources]:
    """The steps of q, k and v, and the `sources` with q's factor for each token."""
    found = sources(xs, spec, positions, layout, near)
    scale, factor = factor_rules.checked(q_factor, xs, layout, functools.partial(readable, near))
    if factor is not None:
        if isinstance(factor, torch.Tensor) and factor.requires_grad and torch.is_grad_enabled():
            raise ValueError(factor_rules.NO_GRADIENT)
        factor = beside(near[next(iter(near))], factor)
        found = Sources(*found[:-1], factor.expand(*factor.shape[:-1], rotate_rules.tokens(xs, layout)[1]))
    return _members.of_attention(norm, spec is not None, scale, factor is not None), found


def checked_sources(
    xs: Mapping[str, Any], spec: RopeSpec | Tables, per_token: Any, layout: str, near: Mapping[str, Any], name: str
) -> Sources:
    """The same, but values on the host stay there."""
    if isinstance(spec, Tables):
        check_tensors(**near, **source_rules.by_name(spec))
    read = functools.partial(readable, near)
    tables, per_token = source_rules.checked(xs, spec, per_token, layout, name, read, _on_host)
    return Sources(**dict(zip(NAMES[len(tables)], [*tables, per_token], strict=True)))


def _on_host(values: Any) -> Any:
    if not is_visible(values):
        return None
    repeats.note_values_read()
    return values.detach().numpy()


def is_visible(values: Any) -> bool:
    """Whether this is a tensor that the host can read without waiting."""
    on_host = isinstance(values, torch.Tensor) and values.is_cpu
    return on_host and not torch.compiler.is_compiling() and compat.has_memory([values])


def readable(near: Mapping[str, torch.Tensor], name: str, values: Any, check: Callable[[str, Any], Any]) -> Any:
    """Positions, rows or slots: a tensor as it is, and anything else as the array that `check` makes of it."""
    if isinstance(values, torch.Tensor):
        _check_placement({**near, name: values})
        return values
    if not torch.compiler.is_dynamo_compiling():
        return check(name, values)
    # Dynamo cannot branch on values, so here one out of range gives NaN, as it does in a tensor.
    if isinstance(values, (int, float)) and not isinstance(values, bool):
        found = torch.full((), values, dtype=torch.int64 if isinstance(values, int) else torch.float64)
    else:
        found = torch.from_numpy(np.asarray(values))
    found = found if found.numel() else found.long()  # NumPy takes an empty list for floats.
    return found.to(near[next(iter(near))].device)


def beside(x: torch.Tensor, values: Any) -> torch.Tensor:
    """What `readable` gave, as a tensor on the device of `x` that takes no gradient."""
    if not values.ndim:
        values = values[None]
    if not isinstance(values, torch.Tensor):
        return to_device(values, x.device)
    return values.detach() if values.requires_grad else values


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """Copies a NumPy array or a tuple of ints without waiting for the device."""
    if isinstance(values, tuple):
        host = torch.tensor(values, dtype=torch.int64, device="cpu")
    else:
        host = torch.from_numpy(np.array(values, values.dtype.newbyteorder("="), order="C"))
    if device.type != "cuda" or torch.compiler.is_compiling():
        return host.to(device)
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        raise ValueError("a CUDA graph cannot replay values from the host; pass them as a tensor on the device")
    return host.to(device, non_blocking=True)


def _check_placement(named: dict[str, torch.Tensor]) -> None:
    """Every tensor must be dense, and on the device of the first."""
    first = next(iter(named))
    for name, tensor in named.items():
        if tensor.device != named[first].device:
            place = f"{first.removesuffix('[0]')} on {named[first].device}"
            raise ValueError(f"{name} is on {tensor.device} and {place}; move them to one device")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} is sparse or nested; pass a dense tensor, in layout='thd' if it is packed")
