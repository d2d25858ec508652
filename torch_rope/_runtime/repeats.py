"""A short way through the API for a call that differs from an earlier one only in its tensors' values.

In eager decoding the checks and dispatch take longer than the kernel, and their outcome is the same at every step.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from torch_rope._runtime import compat as _compat

_CAPACITY = 4096
_launchers: dict[Hashable, Callable[..., Any]] = {}
_lock = threading.Lock()


def members(x: Any) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, (tuple, list)) else (x,)


def signature(
    x: Any, sources: tuple[Any, ...], key: str, layout: Any, backend: Any, inplace: bool = False
) -> Hashable | None:
    """All that the checks, dispatch and the launch depend on. None if the call has to go the long way."""
    if type(layout) is not str or type(backend) is not str:
        return None
    if _compat.is_traced() or _compat.transforms_active():
        return None
    parts: list[Any] = [key, len(sources), layout, backend, inplace]
    tracking = torch.is_grad_enabled()
    for tensor in (*members(x), *sources):
        address = _compat.address(tensor)
        if not address or (tracking and tensor.requires_grad) or tensor.is_neg() or tensor.is_nested:
            return None
        parts += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % 16
    return tuple(parts)


def launch(launcher: Callable[..., Any], xs: tuple[Any, ...], sources: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    outs = tuple([torch.empty_like(member) for member in xs])
    launcher(xs, outs, sources)
    return outs


def recall(signature: Hashable | None) -> Callable[..., Any] | None:
    return _launchers.get(signature)


def remember(signature: Hashable, launcher: Callable[..., Any]) -> None:
    with _lock:
        if len(_launchers) >= _CAPACITY:
            del _launchers[next(iter(_launchers))]
        _launchers[signature] = launcher
