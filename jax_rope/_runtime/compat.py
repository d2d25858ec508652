"""Every private JAX API that the package uses outside its kernels."""

import importlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from shared_specs import UnsupportedError

try:
    from jax._src.dispatch import prim_requires_devices_during_lowering as _needs_devices
    from jax._src.sharding_impls import GSPMDSharding
    from jaxlib.xla_client import HloSharding, OpSharding

    CAN_PARTITION = True
except ImportError:
    _needs_devices = set()
    CAN_PARTITION = False

_axis_environment = getattr(importlib.import_module("jax._src.core"), "get_axis_env", lambda: None)
# For a `jit` that is inlined while tracing. Where the enum exists, True means while lowering.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def require_devices_during_lowering(primitive: Any) -> None:
    """`custom_partitioning` works inside a lowering rule only for primitives that ask for this."""
    _needs_devices.add(primitive)


def _grid(sharding: Any, ndim: int) -> Any:
    """The devices' numbers by their shard in each dimension, and then by replica. `sharding` is the compiler's own."""
    given = sharding._to_xla_hlo_sharding(ndim)
    if not given.is_tiled():
        return np.arange(len(sharding._device_assignment)).reshape(*[1] * ndim, -1)
    return np.reshape(given.tile_assignment_devices(), (*given.tile_assignment_dimensions()[:ndim], -1))


def split_like(sharding: Any, ndim: int, dims: Sequence[int | None]) -> Any:
    """The sharding of an array whose dimension i is split as dimension `dims[i]` is in `sharding`, or else whole.

    `sharding` may use part of a mesh axis, which no spec can say.
    """
    grid, devices = _grid(sharding, ndim), sharding._device_assignment
    kept = [dim for dim in dims if dim is not None]
    shape = [1 if dim is None else grid.shape[dim] for dim in dims]
    if set(shape) <= {1}:
        return GSPMDSharding(devices, HloSharding.replicate())
    grid = np.moveaxis(grid, kept, range(len(kept))).reshape(*shape, -1)
    return GSPMDSharding(devices, HloSharding.subgroup_with_device_ordering(grid, [OpSharding.Type.REPLICATED]))


def shard_counts(sharding: Any, ndim: int) -> tuple[int, ...]:
    return tuple(_grid(sharding, ndim).shape[:ndim])


def shard_groups(sharding: Any, ndim: int, dims: Sequence[int]) -> Any:
    """The groups of devices in `flat_mesh` whose shards differ only along `dims`."""
    grid = _grid(sharding, ndim)
    return np.moveaxis(grid, dims, range(len(dims))).reshape(np.prod([grid.shape[dim] for dim in dims]), -1).T.tolist()


def flat_mesh(sharding: Any, name: str) -> Mesh:
    return Mesh(np.array(sharding._device_assignment), (name,))


def mapped_mesh_axes() -> frozenset[str]:
    """The Explicit axes that split the dimensions of enclosing `vmap`s, which `shard_map` must not name."""
    return frozenset(getattr(_axis_environment(), "explicit_mesh_axis_names", ()))


def shard_map_takes(types: Sequence[Any]) -> bool:
    """XLA crashes on symbolic sizes inside one, and an old jax gathers an Explicit axis that `vmap` maps over one."""
    if any(jax.export.is_symbolic_dim(size) for each in types for size in each.shape):
        return False
    return jax.__version_info__ >= (0, 11, 2) or not mapped_mesh_axes()


def device_count(ctx: Any) -> int | None:
    """The number of devices that a program is being lowered for; None inside `shard_map`."""
    return getattr(ctx.module_context.axis_context, "num_devices", None)


def platforms(ctx: Any) -> Sequence[str]:
    return ctx.platforms or ctx.module_context.platforms


def is_export(ctx: Any) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def interpreter_params() -> Any:
    """jax 0.10 has the Mosaic GPU interpreter, but does not export it."""
    for name in ("jax.experimental.pallas.mosaic_gpu", "jax._src.pallas.mosaic_gpu.interpret.params"):
        if params := getattr(importlib.import_module(name), "InterpretGPUParams", None):
            return params()
    raise UnsupportedError("this version of jax has no Mosaic GPU interpreter. Use backend='xla'.")
