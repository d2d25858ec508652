"""The backends: what keeps an Op from its kernel, and running it on the one that was chosen."""

import functools
from typing import Any

import jax
import numpy as np

from jax_rope._runtime import compat, slices
from jax_rope._runtime.op import Op, apart, grouped
from jax_rope._runtime.sources import Positions, Rates
from shared_specs._backends import Obstacle, UnsupportedError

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
    if found := _version_obstacle():
        return found
    if any(float(gpu.compute_capability) < 9 for gpu in _gpus()):
        return Obstacle("the kernel needs compute capability 9.0 or later")
    return None


def _version_obstacle() -> Obstacle | None:
    """An older interpreter still runs most kernels, but cannot overwrite, and hangs in a product."""
    return Obstacle("the kernel needs jax 0.11.2 or later") if jax.__version_info__ < (0, 11, 2) else None


def has_hopper() -> bool:
    return bool(_gpus()) and wgmma_obstacle() is None


def wgmma_obstacle() -> Obstacle | None:
    if any(int(float(gpu.compute_capability)) != 9 for gpu in _gpus()):
        return Obstacle("the fused projection needs compute capability 9.0, and no later", expected=True)
    return _version_obstacle()


def processors() -> int:
    """Any count gives the same results. With no GPU to ask, it is an H100's."""
    return int(_gpus()[0].core_count) if _gpus() else 132


def _operand_obstacle(op: Op, given: Any) -> Obstacle | None:
    narrowed = (Positions, Rates)  # The kernel takes these in float32, whatever their dtype.
    leaves = jax.tree.leaves(given, is_leaf=lambda each: isinstance(each, narrowed))
    arrays = [leaf for leaf in leaves if not isinstance(leaf, narrowed)]
    if any(array.dtype == np.float64 for array in arrays):
        return Obstacle("the kernel does not compute in float64")
    if any(jax.export.is_symbolic_dim(size) for array in arrays for size in array.shape):
        return Obstacle("the kernel needs static shapes")
    return op.obstacle(given)


def mesh_obstacle(x: Any) -> Obstacle | None:
    if len(set(x.sharding.mesh.axis_types)) > 1:
        return Obstacle("the kernel needs a mesh whose axes are all Auto, all Explicit or all Manual")
    if not compat.CAN_PARTITION:
        return Obstacle("this version of jax does not let the kernel be partitioned")
    return None


def obstacle(op: Op, given: Any, platform: str) -> Obstacle | None:
    """The operands are abstract values."""
    return device_obstacle(platform) or _operand_obstacle(op, given) or mesh_obstacle(jax.tree.leaves(given)[0])


def refuse_to_interpret(op: Op, given: Any) -> None:
    if found := _operand_obstacle(op, given) or (_version_obstacle() if op.overwrites else None):
        raise UnsupportedError(f"backend={INTERPRET!r} cannot run this call: {found.reason}. Use backend={PORTABLE!r}.")


def on_portable(op: Op, given: Any) -> Any:
    return op.portable(jax.tree.map(slices.copied, given, is_leaf=lambda each: isinstance(each, slices.Sliced)))


def on_kernel(op: Op, given: Any, interpret: bool = False) -> Any:
    def run(has_elements: bool, given: Any) -> Any:
        if not has_elements:
            return on_portable(op, given)
        # The barriers are those that `launch.run` puts around every other array. Without the second, XLA has the
        # kernel write straight into a slice of a larger array, such as `scan`'s result, which lacks the old contents.
        refs = {name: jax.new_ref(jax.lax.optimization_barrier(getattr(given, name))) for name in op.overwrites}
        results = op.kernel(given._replace(**refs), interpret)
        written = {name: jax.lax.optimization_barrier(jax.freeze(ref)) for name, ref in refs.items()}
        return results._replace(**written) if refs else results

    return grouped(op, given, [all(leaf.size for leaf in jax.tree.leaves(each)) for each in apart(op, given)], run)
