"""Tensors to JAX and back over DLPack, and `apply` through the JAX kernel. Only this module loads JAX."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jax_rope._ops.rotate.api import rotate_checked
from jax_rope._runtime.backends import BACKENDS
from jax_rope._runtime.sources import Unaligned
from shared_specs import RopeSpec, Tables, _checks
from shared_specs._ops import rotate as rotate_rules
from shared_specs._rotation import Rotation, decode
from shared_specs._values import choice
from torch_rope._runtime import arguments, lifetime
from torch_rope._runtime.op import flatten, is_tracked

__all__ = ["apply", "to_jax", "to_torch"]

_WIDE = (torch.int64, torch.uint64, torch.float64, torch.complex128)

_ALIGNMENT = 256  # bytes; Mosaic GPU refuses less


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """The tensor as a JAX array, ordered after the work on torch's current stream.

    A dense, aligned tensor shares its memory, so do not write to it while JAX may still read it. Others are copied.
    """
    array, shared = _imported(tensor)
    if shared.is_cuda:
        (device,) = array.devices()
        lifetime.hold(shared, after=array, start_wait=lambda: functools.partial(_wait_for_jax, device))
    return array


def to_torch(array: jax.Array) -> torch.Tensor:
    """A tensor that shares the array's memory, ready for torch's current stream. Writing to it changes the array."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"array must be a concrete jax.Array, got {type(array).__name__}; call this outside jit")
    if len(array.devices()) > 1:
        raise ValueError(f"array is on {len(array.devices())} devices; convert each of its addressable_shards")
    tensor = torch.from_dlpack(array)
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device)
        lifetime.hold(array, after=tensor.untyped_storage(), start_wait=lambda: stream.record_event().synchronize)
    return tensor


def _imported(tensor: torch.Tensor) -> tuple[jax.Array, torch.Tensor]:
    """The array, and the tensor whose memory it uses."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, got {type(tensor).__name__}")
    if hasattr(tensor, "device_mesh") or tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"tensor is a {type(tensor).__name__} on {tensor.device}; pass a local CPU or CUDA tensor")
    if tensor.dtype in _WIDE and not jax.config.jax_enable_x64:
        raise TypeError(f"tensor has dtype {tensor.dtype}, which JAX would narrow; cast it, or set jax_enable_x64")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("a CUDA graph cannot capture JAX's work; use torch_rope.apply")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    by_stride = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    if (tensor.is_cuda and tensor.data_ptr() % _ALIGNMENT) or not tensor.permute(by_stride).is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    with torch.cuda.device_of(tensor):
        return jax.dlpack.from_dlpack(tensor), tensor


def _wait_for_jax(device: Any) -> None:
    """JAX runs a device's computations in order, so when a new one is done, so are all before it."""
    (jax.device_put(np.zeros((), np.int32), device) + 1).block_until_ready()


@torch.compiler.disable
def apply(
    x: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    layout: str = "bshd",
    inverse: bool = False,
    backend: str = "auto",
) -> Any:
    """`torch_rope.apply` computed by `jax_rope`, with autograd. `backend` is one of JAX's.

    Later work on the current stream waits for the result, so the inputs may be overwritten as soon as this returns.
    """
    choice("backend", backend, BACKENDS)
    key = rotate_rules.rotation_key(spec, inverse)
    xs = arguments.members(x)
    sources = flatten(arguments.sources(xs, spec, positions, layout))
    if is_tracked(sources):
        raise ValueError("a table requires grad, which the bridge does not give; detach it, or use torch_rope.apply")
    call = _Call(decode(key), layout, backend, isinstance(spec, RopeSpec) and spec._follows_length)
    return _checks.repack(x, [_ThroughJax.apply(member, call, *sources) for member in xs.values()])


class _Call(NamedTuple):
    rotation: Rotation
    layout: str
    backend: str
    follows_length: bool


class _ThroughJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, call: _Call, *sources: torch.Tensor) -> Any:
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(*map(torch.clone, sources))
        ctx.call, rotation = call, call.rotation
        with jax.enable_x64(any(each.dtype in _WIDE for each in (x, *sources))):
            # These outlive `to_torch`, which makes torch's stream wait for JAX, so their memory needs no holding.
            imported = [_imported(each) for each in (x, *sources)]
            member, *arrays = [array for array, _ in imported]
            per_token = arrays[-1] if len(arrays) > rotation.tables else None
            by = Unaligned(rotation, call.layout, tuple(arrays[: rotation.tables]), per_token)
            (out,) = rotate_checked(
                (member,), by.with_rates([member.dtype]) if call.follows_length else by, call.backend
            )
        return to_torch(out)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call, sources = ctx.call._replace(rotation=ctx.call.rotation.transposed), ctx.saved_tensors
        return _ThroughJax.apply(grad, call, *sources), None, *[None] * len(sources)
