"""What the package's primitives share. Lowering is the first point at which the platform and the mesh are known."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType

from jax_rope import _compat, _dispatch
from shared_specs._backends import Obstacle, choose_and_warn


def register(primitive: Primitive, lower: Callable[..., Any]) -> None:
    """`lower` also takes the `platform`. An eager call is compiled, so it comes there too."""

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: tuple[tuple[str, Any], ...], *operands: jax.Array) -> Any:
        return primitive.bind(*operands, **dict(params))

    def eager(*operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *operands)

    primitive.def_impl(eager)
    mlir.register_lowering(primitive, functools.partial(lower, platform="another accelerator"))
    for platform in ("cpu", "tpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(lower, platform=platform), platform=platform)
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
