"""MLA's keys and values, from the output of their up-projection."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device import angles as _maths
from jax_rope._device.angles import Frequencies
from jax_rope._ops.rotate import op as _primitive
from jax_rope._ops.rotate import portable as _native
from jax_rope._runtime import arguments as _arguments
from jax_rope._runtime import backends as _dispatch
from jax_rope._runtime import dispatch as _fusion
from jax_rope._runtime import sharding as _sharding
from jax_rope._runtime.dispatch import Arrays
from jax_rope._runtime.sources import Sources
from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._ops import mla_kv as mla_kv_rules
from shared_specs._rotation import Rotation
from shared_specs._spec import RopeSpec


def split_kv(
    kv: Any, k_rope: Any, spec: RopeSpec, positions: Any, *, v_dim: int, layout: str = "bshd", backend: str = "auto"
) -> tuple[jax.Array, jax.Array]:
    """Splits `kv` into key and value, and appends the rotated `k_rope` to every head of the key.

    Args:
        kv: In `layout`. The last `v_dim` channels of a head are its value, and the others begin its key.
        k_rope: The same tokens and dtype, with one head of `spec.rotary_dim` channels.
        spec: With `placement="trailing"`.
    """
    _arguments.check_arrays(backend, kv=kv, k_rope=k_rope)
    mla_kv_rules.mla_key(spec)
    v_dim = mla_kv_rules.check_split(kv, k_rope, spec.rotary_dim, v_dim, layout)
    _, rotation, positions = _arguments.with_positions(k_rope, spec, positions, layout, False, backend)
    key, value = _run(kv, k_rope, positions, _SplitKv(rotation, layout, v_dim), backend)
    return key, value


@functools.partial(jax.jit, static_argnums=(3, 4))
def _run(kv: jax.Array, k_rope: jax.Array, positions: Any, step: "_SplitKv", backend: str) -> Arrays:
    sources = _arguments.sources(positions, (), step.rotation, step.layout)
    table = _maths.frequencies(step.rotation, sources, kv.dtype)
    return step(jnp.asarray(kv), jnp.asarray(k_rope), sources, table, backend=backend)


@dataclass(frozen=True)
class _SplitKv(_fusion.Step):
    rotation: Rotation
    layout: str
    v_dim: int

    def portable(self, kv: jax.Array, k_rope: jax.Array, sources: Sources, table: Frequencies) -> Arrays:
        plain, value = jnp.split(kv, [kv.shape[-1] - self.v_dim], -1)
        # Narrowed after it is repeated, so that its gradient is summed in float32.
        shared = _native.rotate_differentiably(_fusion.widened(k_rope), sources, table, self.rotation)
        shared = jnp.broadcast_to(shared, (*kv.shape[:-1], k_rope.shape[-1])).astype(kv.dtype)
        return jnp.concatenate([plain, shared], -1), value

    def kernel(self, kv: jax.Array, k_rope: jax.Array, sources: Sources, table: Frequencies, interpret: bool) -> Arrays:
        from jax_rope._ops.mla_kv import kernel as split

        if not self.v_dim:  # Mosaic takes no empty result.
            return self.portable(kv, k_rope, sources, table)
        return split.split(kv, k_rope, sources, table, self.rotation, self.v_dim, interpret)

    def obstacle(self, kv: Any, k_rope: Any, *_: Any) -> Obstacle | None:
        key = jax.ShapeDtypeStruct((kv.shape[-1] - self.v_dim + k_rope.shape[-1],), kv.dtype)
        return _dispatch.width_obstacle(kv) or _dispatch.array_obstacle(key, (), self.rotation)

    def labels(self, kv: Any, k_rope: Any, sources: Sources, table: Frequencies) -> tuple[Any, Sequence[str]]:
        dims = _layouts.labels(self.layout)
        return (dims, dims.replace("h", "."), *_sharding.angle_labels(sources, table, dims)), [dims, dims]

    def saved(self, operands: Sequence[Any], outs: Arrays) -> Any:
        return operands[2]

    def backward(self, saved: Any, grads: Arrays, backend: str) -> Sequence[Any]:
        plain = grads[0].shape[-1] - 2 * self.rotation.pairs
        summed = _fusion.widened(grads[0][..., plain:]).sum(self.layout.index("h"), keepdims=True)
        (shared,) = _primitive.rotate([summed], saved, self.rotation.transposed, backend)
        (kv,) = _JoinKv(self.layout, plain).bind(*grads, backend=backend)
        return kv, shared.astype(kv.dtype), None, None


@dataclass(frozen=True)
class _JoinKv(_fusion.Step):
    """The gradient of `kv`, from those of key and value."""

    layout: str
    plain: int

    def portable(self, keys: jax.Array, values: jax.Array) -> Arrays:
        return [jnp.concatenate([keys[..., : self.plain], values], -1)]

    def kernel(self, keys: jax.Array, values: jax.Array, interpret: bool) -> Arrays:
        from jax_rope._ops.mla_kv import kernel as split

        return split.join(keys, values, self.plain, interpret)

    def obstacle(self, *operands: Any) -> Obstacle | None:
        return _dispatch.width_obstacle(*operands)

    def labels(self, *operands: Any) -> tuple[Any, Sequence[str]]:
        dims = _layouts.labels(self.layout)
        return (dims, dims), [dims]
