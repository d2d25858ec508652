"""Every private JAX API that the package uses outside its kernels."""

import importlib
from typing import Any

from shared_specs._backends import UnsupportedError

try:
    from jax._src.dispatch import prim_requires_devices_during_lowering as _needs_devices

    HAS_DEVICES_DURING_LOWERING = True
except ImportError:
    _needs_devices = set()
    HAS_DEVICES_DURING_LOWERING = False


def require_devices_during_lowering(primitive: Any) -> None:
    """`custom_partitioning` works inside a lowering rule only for primitives that ask for this."""
    _needs_devices.add(primitive)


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
