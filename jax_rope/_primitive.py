"""The rotation as a JAX primitive.

It is linear in x, so its derivative is itself and its transpose is another rotation: no activation is saved.
The backend is chosen during lowering, the first point at which the platform and the mesh are known.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType

from jax_rope import _compat, _dispatch, _maths, _native, _sharding
from jax_rope._maths import Frequencies, Positions
from shared_specs._backends import Obstacle, choose_and_warn
from shared_specs._rotation import Rotation

_rotate_p = Primitive("rope_rotate")


def rotate(x: jax.Array, positions: Positions, rotation: Rotation, backend: str) -> jax.Array:
    if backend == _dispatch.INTERPRET:
        _dispatch.require_interpretable(x, rotation)
        return _interpreted(x, positions, rotation)

    def bind(x: jax.Array, positions: Positions) -> jax.Array:
        out: jax.Array = _rotate_p.bind(x, *positions.parts, rotation=rotation, backend=backend)
        return out

    return _sharding.with_matching_types(bind, x, positions)


def _kernel(
    x: jax.Array, positions: Positions, table: Frequencies, rotation: Rotation, interpret: bool = False
) -> jax.Array:
    from jax_rope._kernels import rotate as kernel  # Slow to import, and impossible on an old JAX.

    return kernel.rotate(x, positions, table, rotation, interpret=interpret)


# The interpreter has side effects, which the primitive cannot hold.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _interpreted(x: jax.Array, positions: Positions, rotation: Rotation) -> jax.Array:
    return _kernel(x, positions, _maths.frequencies(rotation, positions, x.dtype), rotation, interpret=True)


_interpreted.defvjp(
    lambda x, positions, rotation: (_interpreted(x, positions, rotation), positions),
    lambda rotation, positions, grad: (_interpreted(grad, positions, rotation.transposed), None),
)


@functools.partial(jax.jit, static_argnames=("rotation", "backend"))
def _compiled(*operands: jax.Array, rotation: Rotation, backend: str) -> Any:
    return _rotate_p.bind(*operands, rotation=rotation, backend=backend)


def _eager(*operands: jax.Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    x, positions = primals[0], Positions(*primals[1:])
    return rotate(x, positions, **params), rotate(ad.instantiate_zeros(tangents[0]), positions, **params)


def _transpose(grad: Any, _: Any, *parts: Any, rotation: Rotation, backend: str) -> list[Any]:
    return [rotate(ad.instantiate_zeros(grad), Positions(*parts), rotation.transposed, backend), *[None] * len(parts)]


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[Any, int | None]:
    x, *parts = operands
    if all(dim is None for dim in dims):
        return rotate(x, Positions(*parts), **params), None

    def at_front(operand: Any, dim: int | None) -> Any:
        return batching.bdim_at_front(operand, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)

    if all(dim is None for dim in dims[1:]):
        parts = [part[:, None] for part in parts]
    else:
        parts = [jnp.swapaxes(at_front(part, dim), 0, 1) for part, dim in zip(parts, dims[1:], strict=True)]
    return rotate(at_front(x, dims[0]), Positions(*parts), **params), 0


def _lower(ctx: Any, *operands: Any, platform: str, rotation: Rotation, backend: str) -> Any:
    aval = ctx.avals_in[0]
    local = _compat.device_count(ctx) == 1 or AxisType.Manual in aval.sharding.mesh.axis_types
    obstacle = _dispatch.obstacle(aval, rotation, platform)
    if obstacle is None and not local and _compat.is_export(ctx):
        obstacle = Obstacle("the kernel cannot be exported for several devices outside shard_map")
    use_kernel = choose_and_warn(backend, _dispatch.KERNEL, _dispatch.PORTABLE, obstacle) == _dispatch.KERNEL

    def run(x: jax.Array, *parts: jax.Array) -> jax.Array:
        positions = Positions(*parts)
        table = _maths.frequencies(rotation, positions, x.dtype)
        if not use_kernel:
            return _native.rotate(x, positions, table, rotation)
        kernel = functools.partial(_kernel, rotation=rotation)
        return kernel(x, positions, table) if local else _sharding.on_each_shard(kernel, x, positions, table)

    if local and (use_kernel or aval.manual_axis_type.varying):
        # Only the shapes matter on one device, and constants would not match the operands' mesh types.
        bare = [jax.core.ShapedArray(operand.shape, operand.dtype) for operand in ctx.avals_in]
        ctx = ctx.replace(avals_in=bare, avals_out=bare[:1])
    return mlir.lower_fun(run, multiple_results=False)(ctx, *operands)


_rotate_p.def_impl(_eager)
_rotate_p.def_abstract_eval(lambda x, *_, **__: x)
ad.primitive_jvps[_rotate_p] = _jvp
ad.primitive_transposes[_rotate_p] = _transpose
batching.fancy_primitive_batchers[_rotate_p] = _batch
mlir.register_lowering(_rotate_p, functools.partial(_lower, platform="another accelerator"))
for _platform in ("cpu", "tpu", "cuda"):
    mlir.register_lowering(_rotate_p, functools.partial(_lower, platform=_platform), platform=_platform)
_compat.require_devices_during_lowering(_rotate_p)
