"""The rotation as a JAX primitive.

It is linear in x, so its derivative is itself and its transpose is another rotation: no activation is saved.
Only the derivative with respect to a table needs x, and XLA computes it.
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
from jax_rope._maths import Frequencies
from jax_rope._sources import Positions, Sources
from shared_specs._backends import Obstacle, choose_and_warn
from shared_specs._rotation import Rotation

_rotate_p = Primitive("rope_rotate")


def rotate(x: jax.Array, sources: Sources, rotation: Rotation, backend: str) -> jax.Array:
    if backend == _dispatch.INTERPRET:
        _dispatch.require_interpretable(x, sources.tables, rotation)
        return _interpreted(x, sources, rotation)

    def bind(x: jax.Array, sources: Sources) -> jax.Array:
        out: jax.Array = _rotate_p.bind(x, *sources.leaves, rotation=rotation, backend=backend)
        return out

    return _sharding.with_matching_types(bind, x, sources)


def _kernel(
    x: jax.Array, sources: Sources, table: Frequencies, rotation: Rotation, interpret: bool = False
) -> jax.Array:
    from jax_rope._kernels import rotate as kernel  # Slow to import, and impossible on an old JAX.

    return kernel.rotate(x, sources, table, rotation, interpret=interpret)


# The interpreter has side effects, which the primitive cannot hold.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _interpreted(x: jax.Array, sources: Sources, rotation: Rotation) -> jax.Array:
    return _kernel(x, sources, _maths.frequencies(rotation, sources, x.dtype), rotation, interpret=True)


def _interpreted_forward(x: jax.Array, sources: Sources, rotation: Rotation) -> tuple[jax.Array, Any]:
    return _interpreted(x, sources, rotation), (x if sources.tables else None, sources)


def _interpreted_backward(rotation: Rotation, saved: Any, grad: jax.Array) -> tuple[jax.Array, Sources | None]:
    x, sources = saved
    x_grad = _interpreted(grad, sources, rotation.transposed)
    if not sources.tables:
        return x_grad, None
    _, back = jax.vjp(lambda tables: _native.part_from_tables(x, tables, sources, rotation), sources.tables)
    return x_grad, Sources(back(grad)[0], sources.positions and Positions(None))


_interpreted.defvjp(_interpreted_forward, _interpreted_backward)


@functools.partial(jax.jit, static_argnames=("rotation", "backend"))
def _compiled(*operands: jax.Array, rotation: Rotation, backend: str) -> Any:
    return _rotate_p.bind(*operands, rotation=rotation, backend=backend)


def _eager(*operands: jax.Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, rotation: Rotation, backend: str) -> tuple[Any, Any]:
    x, sources = primals[0], Sources.of(primals[1:], rotation)
    table_tangents, terms = tangents[1 : 1 + rotation.tables], []
    if not all(isinstance(tangent, ad.Zero) for tangent in table_tangents):
        _, term = jax.jvp(
            lambda tables: _native.part_from_tables(x, tables, sources, rotation),
            (sources.tables,),
            (tuple(map(ad.instantiate_zeros, table_tangents)),),
        )
        terms.append(term)
    if not (terms and isinstance(tangents[0], ad.Zero)):
        terms.append(rotate(ad.instantiate_zeros(tangents[0]), sources, rotation, backend))
    return rotate(x, sources, rotation, backend), functools.reduce(jnp.add, terms)


def _transpose(grad: Any, _: Any, *leaves: Any, rotation: Rotation, backend: str) -> list[Any]:
    sources = Sources.of(leaves, rotation)
    return [rotate(ad.instantiate_zeros(grad), sources, rotation.transposed, backend), *[None] * len(leaves)]


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, rotation: Rotation, backend: str
) -> tuple[Any, int | None]:
    x, sources = operands[0], Sources.of(operands[1:], rotation)
    if all(dim is None for dim in dims):
        return rotate(x, sources, rotation, backend), None

    def at_front(operand: Any, dim: int | None) -> Any:
        return batching.bdim_at_front(operand, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)

    def after_axes(pair: tuple[Any, int | None]) -> Any:
        return jnp.swapaxes(at_front(*pair), 0, 1)

    pairs = Sources.of(list(zip(operands[1:], dims[1:], strict=True)), rotation)
    if all(dim is None for dim in dims[1:]):
        sources = sources.map(lambda part: part[:, None])
    elif all(dim is None for _, dim in pairs.tables):
        sources = pairs.map(after_axes, lambda pair: pair[0])
    else:
        sources = _with_stacked_rows(pairs.map(after_axes, after_axes))
    return rotate(at_front(x, dims[0]), sources, rotation, backend), 0


def _with_stacked_rows(sources: Sources) -> Sources:
    """Stacks a batch of tables into one, and moves each member's rows to its own part."""
    if sources.positions is None:
        return sources
    rows, (axes, size, count, width) = sources.positions.whole, sources.tables[0].shape
    moved = rows + jax.lax.broadcasted_iota(jnp.int32, rows.shape, 1) * count
    tables = tuple(table.reshape(axes, size * count, width) for table in sources.tables)
    return Sources(tables, Positions(jnp.where((rows >= 0) & (rows < count), moved, -1)))


def _lower(ctx: Any, *operands: Any, platform: str, rotation: Rotation, backend: str) -> Any:
    aval = ctx.avals_in[0]
    local = _compat.device_count(ctx) == 1 or AxisType.Manual in aval.sharding.mesh.axis_types
    obstacle = _dispatch.obstacle(aval, ctx.avals_in[1 : 1 + rotation.tables], rotation, platform)
    if obstacle is None and not local and _compat.is_export(ctx):
        obstacle = Obstacle("the kernel cannot be exported for several devices outside shard_map")
    use_kernel = choose_and_warn(backend, _dispatch.KERNEL, _dispatch.PORTABLE, obstacle) == _dispatch.KERNEL

    def run(x: jax.Array, *leaves: jax.Array) -> jax.Array:
        sources = Sources.of(leaves, rotation)
        table = _maths.frequencies(rotation, sources, x.dtype)
        if not use_kernel:
            return _native.rotate(x, sources, table, rotation)
        kernel = functools.partial(_kernel, rotation=rotation)
        return kernel(x, sources, table) if local else _sharding.on_each_shard(kernel, x, sources, table)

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
