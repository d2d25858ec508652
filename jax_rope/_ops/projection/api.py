"""MLA's query: its up-projection by XLA, and then its rotation and quantisation in one pass."""

import functools
from collections.abc import Callable
from typing import Any, overload

import jax
import jax.numpy as jnp

from jax_rope._device import angles as _maths
from jax_rope._ops.mxfp8 import api as _mxfp8
from jax_rope._ops.mxfp8.api import Mxfp8, Quantize
from jax_rope._ops.rotate import op as _primitive
from jax_rope._runtime import arguments as _arguments
from jax_rope._runtime import sharding as _sharding
from jax_rope._runtime.dispatch import Arrays
from jax_rope._runtime.sources import Sources
from shared_specs import _layouts
from shared_specs._ops import mla_kv as mla_kv_rules
from shared_specs._ops import projection as projection_rules
from shared_specs._rotation import Rotation, decode
from shared_specs._spec import RopeSpec


@overload
def project_q(
    x: Any,
    weight: Any,
    spec: RopeSpec,
    positions: Any,
    *,
    heads: int,
    quantize: None = None,
    layout: str = "bshd",
    backend: str = "auto",
) -> jax.Array: ...
@overload
def project_q(
    x: Any,
    weight: Any,
    spec: RopeSpec,
    positions: Any,
    *,
    heads: int,
    quantize: str,
    layout: str = "bshd",
    backend: str = "auto",
) -> Mxfp8: ...
def project_q(
    x: Any,
    weight: Any,
    spec: RopeSpec,
    positions: Any,
    *,
    heads: int,
    quantize: str | None = None,
    layout: str = "bshd",
    backend: str = "auto",
) -> jax.Array | Mxfp8:
    """`x @ weight.T`, cut into heads, rotated and perhaps quantised.

    Args:
        x: In `layout` without its heads, such as `[batch, sequence, K]`.
        weight: `[heads * head_dim, K]`, with the dtype of `x`.
        spec: With `placement="trailing"`.
        quantize: None, `"rowwise"`, `"columnwise"` or `"both"`.

    Returns:
        The query in `layout`, as an array or as an `Mxfp8`.
    """
    _arguments.check_arrays(backend, x=x, weight=weight)
    rotation, positions = decode(mla_kv_rules.mla_key(spec)), _arguments.checked_positions(positions)
    width = projection_rules.check_projection(x, weight, spec, positions, heads, quantize, layout)
    run: Callable[..., Arrays] = functools.partial(
        _run, x, weight, _arguments.split(positions), rotation, layout, width, backend
    )
    if quantize is None:
        return run(None)[0]
    step = Quantize(quantize, _layouts.token_axis(layout), rotation, layout)
    *parts, witness = run(step)
    return _mxfp8.assembled(step, parts, witness, lambda: run(None)[0])


def _product(x: jax.Array, weight: jax.Array, layout: str) -> jax.Array:
    return jnp.moveaxis(jnp.einsum("...k,hdk->...hd", x, weight), -2, layout.index("h"))


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7))
def _run(
    x: Any,
    weight: Any,
    positions: Any,
    rotation: Rotation,
    layout: str,
    width: int,
    backend: str,
    step: Quantize | None,
) -> Arrays:
    """The query; or with a `step` its parts, and then its witness."""

    def local(x: jax.Array, weight: jax.Array, sources: Sources) -> Arrays:
        if step is None:
            return _primitive.rotate([_product(x, weight, layout)], sources, rotation, backend)
        token_axis, witness = step.axis - (layout == "bhsd"), _product(x, weight[:, :0], layout)
        query = _product(*jax.lax.stop_gradient((step.padded(x, token_axis), weight)), layout)
        sources = sources.map(lambda part: step.blocked(part, step.axis + 1))
        operands = step.blocked(query, step.axis), (sources, _maths.frequencies(rotation, sources, x.dtype))
        parts = step.bind(*_sharding.varying_alike(operands), backend=backend)
        return [*step.unblocked(parts, x.shape[token_axis]), witness]

    sources, dims = _arguments.sources(positions, (), rotation, layout), _layouts.labels(layout)
    operands = x, weight.reshape(weight.shape[0] // width, width, weight.shape[1]), sources
    labels = dims.replace("h", ""), "h..", _sharding.angle_labels(sources, None, dims)[0]
    count, multiples = (1, {}) if step is None else (step.count + 1, step.multiples(dims))
    return _sharding.on_typed_shards(local, operands, labels, [dims] * count, multiples)
