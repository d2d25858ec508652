"""What keeps a call from the Pallas kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_rope._device import tiling
from jax_rope._runtime import compat as _compat
from shared_specs._backends import Obstacle, UnsupportedError
from shared_specs._rotation import Rotation

KERNEL, PORTABLE, INTERPRET = "pallas", "xla", "interpret"
BACKENDS = ("auto", KERNEL, PORTABLE, INTERPRET)


@functools.cache
def _gpus() -> list[Any]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:  # Lowering for a GPU needs none to be present.
        return []


def platform_of(x: Any) -> str:
    """Where a call on `x` would run. A traced array has no device yet, so it is taken to use the default one."""
    device = jax.config.jax_default_device or jax.local_devices()[0]
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        device = next(iter(x.sharding.addressable_devices))
    elif isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return "cuda" if device in _gpus() else str(device.platform)


def device_obstacle(platform: str) -> Obstacle | None:
    if platform != "cuda":
        return Obstacle(f"the kernel needs an NVIDIA GPU, and the platform is {platform}", platform in ("cpu", "tpu"))
    if jax.__version_info__ < (0, 11, 2):
        return Obstacle("the kernel needs jax 0.11.2 or later")
    if any(float(gpu.compute_capability) < 9 for gpu in _gpus()):
        return Obstacle("the kernel needs compute capability 9.0 or later")
    return None


def type_obstacle(arrays: Sequence[Any]) -> Obstacle | None:
    if any(array.dtype == np.float64 for array in arrays):
        return Obstacle("the kernel does not compute in float64")
    if any(jax.export.is_symbolic_dim(size) for array in arrays for size in array.shape):
        return Obstacle("the kernel needs static shapes")
    return None


def width_obstacle(*arrays: Any) -> Obstacle | None:
    if any(array.shape[-1] > tiling.MAX_WIDTH for array in arrays):
        return Obstacle(f"the kernel takes heads of at most {tiling.MAX_WIDTH} channels")
    return None


def array_obstacle(x: Any, tables: Sequence[Any], rotation: Rotation) -> Obstacle | None:
    if found := type_obstacle([x, *tables]) or width_obstacle(x):
        return found
    if not tiling.pairs_per_vector(rotation, x.shape[-1], x.dtype.itemsize, tiling.Tuning.of(rotation)):
        return Obstacle("the kernel loads an adjacent pair as one word, which needs an even head width")
    return None


def mesh_obstacle(x: Any) -> Obstacle | None:
    if len(set(x.sharding.mesh.axis_types)) > 1:
        return Obstacle("the kernel needs a mesh whose axes are all Auto, all Explicit or all Manual")
    if not _compat.CAN_PARTITION:
        return Obstacle("this version of jax does not let the kernel be partitioned")
    return None


def obstacle(x: Any, tables: Sequence[Any], rotation: Rotation, platform: str) -> Obstacle | None:
    """`x` is an abstract value."""
    return device_obstacle(platform) or array_obstacle(x, tables, rotation) or mesh_obstacle(x)


def refuse_to_interpret(found: Obstacle | None) -> None:
    if found:
        raise UnsupportedError(f"backend={INTERPRET!r} cannot run this call: {found.reason}. Use backend={PORTABLE!r}.")
