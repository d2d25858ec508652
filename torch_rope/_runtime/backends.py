"""What keeps a call from the Triton kernels."""

import functools
import importlib.util
from collections.abc import Sequence

import torch

from shared_specs._backends import Obstacle
from shared_specs._rotation import decode
from torch_rope._device.tiling import MAX_ROTARY_DIM
from torch_rope._runtime import compat as _compat

KERNEL, PORTABLE = "triton", "torch"
BACKENDS = ("auto", KERNEL, PORTABLE)


@functools.cache
def device_obstacle(device: torch.device, named: bool) -> Obstacle | None:
    installed = importlib.util.find_spec("triton") is not None
    if device.type != "cuda":
        if device.type == "cpu" and named and installed:
            from torch_rope._device.intrinsics import INTERPRETED

            if INTERPRETED:
                return None
        hint = (
            " (set TRITON_INTERPRET=1 before Python starts to test it there)" if device.type == "cpu" and named else ""
        )
        reason = f"the kernel needs an NVIDIA GPU, and x is on {device.type}{hint}"
        return Obstacle(reason, expected=device.type in ("cpu", "meta", "xla"))
    if torch.version.hip:
        return Obstacle("the kernel needs an NVIDIA GPU, and this is ROCm")
    if not installed:
        return Obstacle("triton is not installed")
    return capability_obstacle(device, 8)


@functools.cache
def capability_obstacle(device: torch.device, major: int) -> Obstacle | None:
    # Fake tensors can name a GPU on a machine that has none.
    if device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] < major:
        return Obstacle(f"the kernel needs compute capability {major}.0 or later")
    return None


@functools.cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def tables_need_gradients(sources: Sequence[torch.Tensor], key: str) -> bool:
    """Under a transform there is no telling, since a tangent can hide inside any wrapper."""
    tables = sources[: decode(key).tables]
    if tables and _compat.transforms_active() and not _compat.only_functionalizing():
        return True
    return torch.is_grad_enabled() and any(table.requires_grad for table in tables)


def obstacle(xs: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], key: str, backend: str) -> Obstacle | None:
    return device_obstacle(xs[0].device, backend == KERNEL) or tensor_obstacle(xs, sources, key)


def tensor_obstacle(xs: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], key: str) -> Obstacle | None:
    if torch.float64 in [x.dtype for x in xs]:
        return Obstacle("the kernel does not compute in float64")
    if 2 * decode(key).pairs > MAX_ROTARY_DIM:
        return Obstacle(f"the kernel takes a rotary_dim of at most {MAX_ROTARY_DIM}")
    if tables_need_gradients(sources, key):
        return Obstacle("the kernel cannot differentiate a table, which requires grad or is under a transform")
    return None
