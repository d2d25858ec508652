"""Values that the caller holds on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch


def checked(values: Any, check: Callable[[Any], Any], device: torch.device) -> Any:
    """Positions or rows as they are if they are a tensor, and otherwise as the array that `check` makes of them."""
    if isinstance(values, torch.Tensor):
        return values
    if torch.compiler.is_dynamo_compiling():
        # Dynamo cannot branch on values, so here one out of range gives NaN, as it does in a tensor.
        return torch.from_numpy(np.asarray(values)).to(device)
    return check(values)


def all_to_device(sources: Sequence[Any], device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple([source if isinstance(source, torch.Tensor) else to_device(source, device) for source in sources])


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
