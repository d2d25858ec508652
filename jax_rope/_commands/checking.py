"""JAX's side of the `check` command."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rope
from jax_rope._runtime import backends
from shared_specs._testing.trial import Framework


def _both_ways(call: Callable[..., Any], arrays: list[Any], count: int, grads: list[Any], compiled: bool) -> Any:
    def differentiated(arrays: list[Any], grads: list[Any]) -> Any:
        if not count:
            return call(*arrays), ()
        outs, back = jax.vjp(lambda *variables: call(*variables, *arrays[count:]), *arrays[:count])
        return outs, back([grad.astype(out.dtype) for grad, out in zip(grads, outs, strict=True)])

    return (jax.jit(differentiated) if compiled else differentiated)(arrays, grads)


def framework() -> Framework:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the GPU.
    device = jax.local_devices()[0]
    if is_cpu := device.platform == "cpu":
        jax.config.update("jax_disable_most_optimizations", True)
    return Framework(
        package=jax_rope,
        xp=jnp,
        portable=backends.PORTABLE,
        gpu=device.device_kind if device.platform == "gpu" else None,
        versions={"jax": jax.__version__},
        compiler="jax.jit, without most optimisations" if is_cpu else "jax.jit",
        dearer="eager",
        array=lambda values, dtype: jax.device_put(values.astype(jnp.dtype(dtype))),
        numpy=lambda array: np.asarray(array).astype(np.float64),
        both_ways=_both_ways,
        for_timing=lambda call, caches: jax.jit(call, donate_argnums=tuple(range(caches))),
        finish=jax.block_until_ready,
    )
