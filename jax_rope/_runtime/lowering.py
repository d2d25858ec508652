"""The primitive, and its lowering: the first point at which the platform and the mesh are known."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType

from jax_rope._runtime import backends, compat, sharding, slices
from jax_rope._runtime.op import Op, apart, grouped, labels_of
from shared_specs._backends import Obstacle, choose_and_warn

# It takes the leaves of an Op's operands, and the parameters `op`, `tree`, `backend` and `uses_backward`.
op_p = Primitive("rope_op")
# A cached rule cannot see what made its operands, and an uncached one would lower a kernel again for every layer.
_cached_p = Primitive("rope_op_cached")


def jit_showing_slices(function: Callable[..., list[jax.Array]]) -> Callable[..., list[jax.Array]]:
    """`jit` for a function of two trees of arrays, then of settings, and last of the backend.

    Lowering sees what made an operand only if the `jit` is inlined. That also makes an eager `grad` run it one
    operation at a time, so it is not inlined where no slice would be found.
    """
    static = range(2, function.__code__.co_argcount)
    whole, inlined = (jax.jit(function, static_argnums=static, inline=each) for each in (False, compat.INLINE))

    @functools.wraps(function)
    def call(*arguments: Any) -> list[jax.Array]:
        if arguments[-1] in ("auto", backends.KERNEL) and any(isinstance(x, jax.core.Tracer) for x in arguments[0]):
            meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments[:2]))
            if not any(mesh.explicit_axes for mesh in meshes):
                return inlined(*arguments)
        return whole(*arguments)

    return call


@functools.partial(jax.jit, static_argnames=("op", "tree", "backend"))
def _compiled(*leaves: jax.Array, op: Op, tree: Any, backend: str) -> Any:
    return op_p.bind(*leaves, op=op, tree=tree, backend=backend, uses_backward=False)


def _eager(*leaves: jax.Array, uses_backward: bool, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*leaves, **params)


def _is_local(ctx: Any) -> bool:
    return compat.device_count(ctx) == 1 or AxisType.Manual in ctx.avals_in[0].sharding.mesh.axis_types


def _may_launch_locally(ctx: Any, backend: str) -> bool:
    if backend == backends.PORTABLE or not _is_local(ctx) or backends.mesh_obstacle(ctx.avals_in[0]):
        return False
    return not all(map(backends.device_obstacle, compat.platforms(ctx)))


def _find_slices(ctx: Any, *values: Any, op: Op, tree: Any, backend: str, uses_backward: bool) -> Any:
    given = tree.unflatten(ctx.avals_in)
    sliceable = op.sliceable(given) if _may_launch_locally(ctx, backend) else ()
    names = [name for name, operand in given._asdict().items() for _ in jax.tree.leaves(operand)]
    found = (
        slices.source(each) if name in sliceable else (each, None) for name, each in zip(names, values, strict=True)
    )
    values, cuts = zip(*found, strict=True)
    avals = [
        aval.update(shape=tuple(value.type.shape)) if cut else aval
        for aval, value, cut in zip(ctx.avals_in, values, cuts, strict=True)
    ]
    bind = functools.partial(_cached_p.bind, outs=tuple(ctx.avals_out), cuts=cuts, op=op, tree=tree, backend=backend)
    return mlir.lower_fun(bind, multiple_results=True)(ctx.replace(avals_in=avals), *values)


def _uses_kernel(ctx: Any, obstacle: Obstacle | None, backend: str) -> bool:
    if obstacle is None and not _is_local(ctx) and compat.is_export(ctx):
        obstacle = Obstacle("the kernel cannot be exported for several devices outside shard_map")
    return choose_and_warn(backend, backends.KERNEL, backends.PORTABLE, obstacle) == backends.KERNEL


def _lower(platform: str, ctx: Any, *values: Any, outs: Any, cuts: Any, op: Op, tree: Any, backend: str) -> Any:
    # An obstacle may turn on a head's width, which its array's last dimension can exceed.
    avals = [
        aval.update(shape=(*aval.shape[:-1], len(cut.channels))) if cut and cut.channels else aval
        for aval, cut in zip(ctx.avals_in, cuts, strict=True)
    ]
    calls, is_local = apart(op, tree.unflatten(avals)), _is_local(ctx)
    chosen = [_uses_kernel(ctx, backends.obstacle(op, each, platform), backend) for each in calls]
    # The compiler may shard members differently, and then each needs its own share of the other operands.
    keys = [(has_kernel, 0 if is_local else index) for index, has_kernel in enumerate(chosen)]

    def run(key: tuple[bool, int], given: Any) -> Any:
        if not key[0]:
            return backends.on_portable(op, given)
        if is_local:
            return backends.on_kernel(op, given)
        local = functools.partial(backends.on_kernel, op)
        return sharding.on_compiler_shards(local, given, *labels_of(op, given), alike=op.unwritten)

    def on_leaves(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(grouped(op, tree.unflatten(slices.through(cuts, leaves)), keys, run))

    # Only the shapes matter on one device, and constants would not match the operands' mesh types.
    if is_local and (any(chosen) or ctx.avals_in[0].manual_axis_type.varying):
        ins, outs = ([jax.core.ShapedArray(x.shape, x.dtype) for x in avals] for avals in (ctx.avals_in, outs))
        ctx = ctx.replace(avals_in=ins, avals_out=outs)
    return mlir.lower_fun(on_leaves, multiple_results=True)(ctx, *values)


op_p.multiple_results = _cached_p.multiple_results = True
op_p.def_impl(_eager)
mlir.register_lowering(op_p, _find_slices, cacheable=False)
compat.require_devices_during_lowering(op_p)
_cached_p.def_abstract_eval(lambda *_, outs, **__: outs)
for _platform in (None, "cpu", "tpu", "cuda"):
    _rule = functools.partial(_lower, _platform or "another accelerator")
    mlir.register_lowering(_cached_p, _rule, platform=_platform, inline=False)
