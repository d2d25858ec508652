"""What the package's primitives share. Lowering is the first point at which the platform and the mesh are known."""

import functools
from collections.abc import Callable, Container
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType

from jax_rope import _compat, _dispatch, _slices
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
    mlir.register_lowering(cached, lambda ctx, *values, outs, **params: lower(ctx, *values, **params))

    def find_slices(ctx: Any, *values: Any, platform: str, **params: Any) -> Any:
        looks = params["backend"] != _dispatch.PORTABLE and is_local(ctx) and not _dispatch.device_obstacle(platform)
        chosen = sliceable(*ctx.avals_in, **params) if looks else ()
        found = (_slices.source(value) if index in chosen else (value, None) for index, value in enumerate(values))
        values, windows = zip(*found, strict=True)
        avals = [
            aval.update(shape=tuple(value.type.shape)) if window else aval
            for aval, value, window in zip(ctx.avals_in, values, windows, strict=True)
        ]
        bind = functools.partial(cached.bind, outs=tuple(ctx.avals_out), platform=platform, windows=windows, **params)
        return mlir.lower_fun(bind, multiple_results=True)(ctx.replace(avals_in=avals), *values)

    primitive.def_impl(eager)
    for platform in (None, "cpu", "tpu", "cuda"):
        rule = functools.partial(find_slices, platform=platform or "another accelerator")
        mlir.register_lowering(primitive, rule, platform=platform, cacheable=False)
    _compat.require_devices_during_lowering(primitive)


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
