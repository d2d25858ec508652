"""Every private JAX API that the package uses outside its kernels."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from shared_specs._backends import UnsupportedError

try:
    from jax._src.dispatch import prim_requires_devices_during_lowering as _needs_devices
    from jax._src.sharding_impls import GSPMDSharding
    from jaxlib.xla_client import HloSharding, OpSharding

    CAN_PARTITION = True
except ImportError:
    _needs_devices = set()
    CAN_PARTITION = False


def require_devices_during_lowering(primitive: Any) -> None:
    """`custom_partitioning` works inside a lowering rule only for primitives that ask for this."""
    _needs_devices.add(primitive)


def split_like(sharding: Any, ndim: int, dims: Sequence[int | None]) -> Any:
    """The sharding of an array whose dimension i is split as dimension `dims[i]` is in `sharding`, or else whole.

    `sharding` is the compiler's own, for `ndim` dimensions. It may use part of a mesh axis, which no spec can say.
    """
    given, devices = sharding._to_xla_hlo_sharding(ndim), sharding._device_assignment
    if not given.is_tiled():
        return GSPMDSharding(devices, HloSharding.replicate())
    grid = np.reshape(given.tile_assignment_devices(), given.tile_assignment_dimensions())
    kept = [dim for dim in dims if dim is not None]
    shape = [1 if dim is None else grid.shape[dim] for dim in dims]
    grid = np.moveaxis(grid, kept, range(len(kept))).reshape(*shape, -1)
    return GSPMDSharding(devices, HloSharding.subgroup_with_device_ordering(grid, [OpSharding.Type.REPLICATED]))


def shard_groups(sharding: Any, ndim: int) -> tuple[Mesh, list[list[int]]]:
    """A flat mesh of the devices of a `split_like` sharding, and the groups of them that hold each shard once."""
    given, devices = sharding._to_xla_hlo_sharding(ndim), sharding._device_assignment
    order = given.tile_assignment_devices() if given.is_tiled() else range(len(devices))
    shards = np.prod(given.tile_assignment_dimensions()[:ndim]) if given.is_tiled() else 1
    return Mesh(np.array(devices), ("devices",)), np.reshape(order, (shards, -1)).T.tolist()


def device_count(ctx: Any) -> int | None:
    """The number of devices that a program is being lowered for; None inside `shard_map`."""
    return getattr(ctx.module_context.axis_context, "num_devices", None)


def is_export(ctx: Any) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def interpreter_params() -> Any:
    """jax 0.10 has the Mosaic GPU interpreter, but does not export it."""
    for name in ("jax.experimental.pallas.mosaic_gpu", "jax._src.pallas.mosaic_gpu.interpret.params"):
        if params := getattr(importlib.import_module(name), "InterpretGPUParams", None):
            return params()
    raise UnsupportedError("this version of jax has no Mosaic GPU interpreter. Use backend='xla'.")
