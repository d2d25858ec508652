"""Values that the caller holds on the host."""

from typing import Any

import numpy as np
import torch

from shared_specs import _checks


def positions(values: Any, device: torch.device) -> Any:
    """Checked host positions, as an array."""
    if torch.compiler.is_dynamo_compiling():
        # Dynamo cannot branch on values, so here one out of range gives NaN, as it does in a tensor.
        return torch.from_numpy(np.asarray(values)).to(device)
    return _checks.host_positions(values)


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
