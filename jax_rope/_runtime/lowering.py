"""What the package's primitives share. Lowering is the first point at which the platform and the mesh are known."""

import functools
from collections.abc import Callable, Container
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType

from jax_rope._runtime import backends as _dispatch
from jax_rope._runtime import compat as _compat
from jax_rope._runtime import slices as _slices
from jax_rope._runtime.sharding import Arrays
from shared_specs._backends import Obstacle, choose_and_warn


def register(primitive: Primitive, lower: Callable[..., Any], sliceable: Callable[..., Container[int]]) -> None:
    """`lower` also takes the `platform`, and the operands' `windows`. An eager call is compiled, so it comes there too.

    `sliceable` takes the abstract operands and the parameters, and gives the operands that may come as `Sliced`.
    """

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: tuple[tuple[str, Any], ...], *operands: jax.Array) -> Any:
        return primitive.bind(*operands, **dict(params))

    def eager(*operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *operands)

    # A cached rule cannot see what made its operands, and an uncached one would lower a kernel again for every layer.
    cached = Primitive(f"{primitive.name}_cached")
    cached.multiple_results = True
    cached.def_abstract_eval(lambda *_, outs, **__: outs)

    def on(platform: str | None, ctx: Any, *values: Any, outs: Any, **params: Any) -> Any:
        return lower(ctx, *values, platform=platform or "another accelerator", **params)

    for platform in (None, "cpu", "tpu", "cuda"):
        mlir.register_lowering(cached, functools.partial(on, platform), platform=platform, inline=False)

    def find_slices(ctx: Any, *values: Any, **params: Any) -> Any:
        chosen = sliceable(*ctx.avals_in, **params) if _may_launch_locally(ctx, params["backend"]) else ()
        found = (_slices.source(value) if index in chosen else (value, None) for index, value in enumerate(values))
        values, windows = zip(*found, strict=True)
        avals = [
            aval.update(shape=tuple(value.type.shape)) if window else aval
            for aval, value, window in zip(ctx.avals_in, values, windows, strict=True)
        ]
        bind = functools.partial(cached.bind, outs=tuple(ctx.avals_out), windows=windows, **params)
        return mlir.lower_fun(bind, multiple_results=True)(ctx.replace(avals_in=avals), *values)

    primitive.def_impl(eager)
    mlir.register_lowering(primitive, find_slices, cacheable=False)
    _compat.require_devices_during_lowering(primitive)


def _may_launch_locally(ctx: Any, backend: str) -> bool:
    if backend == _dispatch.PORTABLE or not is_local(ctx) or _dispatch.mesh_obstacle(ctx.avals_in[0]):
        return False
    return not all(map(_dispatch.device_obstacle, _compat.platforms(ctx)))


def jit_showing_slices(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """`jit` for a function of three trees of arrays, then of settings, and last of the backend.

    Lowering sees what made an operand only if the `jit` is inlined. That also makes an eager `grad` run it one
    operation at a time, so it is not inlined where no slice would be found.
    """
    static = range(3, function.__code__.co_argcount)
    whole, inlined = (jax.jit(function, static_argnums=static, inline=each) for each in (False, _compat.INLINE))

    @functools.wraps(function)
    def call(*arguments: Any) -> Arrays:
        if arguments[-1] in ("auto", _dispatch.KERNEL) and any(isinstance(x, jax.core.Tracer) for x in arguments[0]):
            meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments[:3]))
            if not any(mesh.explicit_axes for mesh in meshes):
                return inlined(*arguments)
        return whole(*arguments)

    return call


def is_local(ctx: Any) -> bool:
    return _compat.device_count(ctx) == 1 or AxisType.Manual in ctx.avals_in[0].sharding.mesh.axis_types


def uses_kernel(ctx: Any, obstacle: Obstacle | None, backend: str) -> bool:
    if obstacle is None and not is_local(ctx) and _compat.is_export(ctx):
        obstacle = Obstacle("the kernel cannot be exported for several devices outside shard_map")
    return choose_and_warn(backend, _dispatch.KERNEL, _dispatch.PORTABLE, obstacle) == _dispatch.KERNEL


def bare(ctx: Any, has_kernel: bool) -> Any:
    """Only the shapes matter on one device, and constants would not match the operands' mesh types."""
    if not (is_local(ctx) and (has_kernel or ctx.avals_in[0].manual_axis_type.varying)):
        return ctx
    ins, outs = (
        [jax.core.ShapedArray(each.shape, each.dtype) for each in avals] for avals in (ctx.avals_in, ctx.avals_out)
    )
    return ctx.replace(avals_in=ins, avals_out=outs)
