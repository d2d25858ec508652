"""MLA's query: its up-projection, rotation and quantisation, in one kernel or else after XLA's product."""

import functools
import math
from typing import Any, overload

import jax
import jax.numpy as jnp

from jax_rope._ops.mxfp8.api import Mxfp8, assembled
from jax_rope._ops.mxfp8.op import Quantize, Unquantised
from jax_rope._ops.projection.op import Factors, ProjectQ
from jax_rope._ops.rotate.op import Rotate, Unrotated
from jax_rope._runtime import arguments, dispatch, products, sharding
from jax_rope._runtime.sources import Unaligned, picked
from shared_specs import _layouts
from shared_specs._ops import mla_kv as mla_kv_rules
from shared_specs._ops import projection as projection_rules
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables


@overload
def project_q(
    x: Any,
    weight: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    quantize: None = None,
    scale_layout: str = "plain",
    layout: str = "bshd",
    backend: str = "auto",
) -> jax.Array: ...
@overload
def project_q(
    x: Any,
    weight: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    quantize: str,
    scale_layout: str = "plain",
    layout: str = "bshd",
    backend: str = "auto",
) -> Mxfp8: ...
@arguments.unwrapping
def project_q(
    x: Any,
    weight: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    quantize: str | None = None,
    scale_layout: str = "plain",
    layout: str = "bshd",
    backend: str = "auto",
) -> jax.Array | Mxfp8:
    """`x @ weight.T`, cut into heads, rotated and perhaps quantised.

    Args:
        x: In `layout` without its heads, such as `[batch, sequence, K]`.
        weight: `[heads * head_dim, K]`, with the dtype of `x`.
        spec: With `placement="trailing"`.
        quantize: None, `"rowwise"`, `"columnwise"` or `"both"`.
        scale_layout: `"plain"` or `"blocked"`, as in `mxfp8.quantize`.

    Returns:
        The query in `layout`, as an array or as an `Mxfp8`.
    """
    arguments.check_arrays(backend, x=x, weight=weight)
    mla_kv_rules.mla_key(spec)
    query = projection_rules.check_projection(x, weight, spec.rotary_dim, heads, quantize, layout, scale_layout)
    by = arguments.sources({"the resulting query": query}, spec, positions, layout)
    run = functools.partial(_run, x, weight, by, query.shape[-1], backend, products.may_fuse(x, backend))
    if quantize is None:
        return run(None)[0]
    op = Quantize(quantize, _layouts.token_axis(layout), by.rotation, layout, scale_layout)
    *parts, witness = run(op)
    return assembled(op, parts, witness, lambda: run(None)[0])


def _product(x: jax.Array, weight: jax.Array, layout: str) -> jax.Array:
    return jnp.moveaxis(jnp.einsum("...k,hdk->...hd", x, weight), -2, layout.index("h"))


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _run(
    x: Any, weight: Any, by: Unaligned, width: int, backend: str, may_fuse: bool, op: Quantize | None
) -> list[jax.Array]:
    """The query; or with an `op` its parts, and then its witness."""
    layout, fused = by.layout, ProjectQ(by.rotation, op)

    def fuses(given: Factors) -> bool:
        """The kernel takes the tokens in their order in x, so that a columnwise block must be a run of those."""
        in_order = op is None or op.which == "rowwise" or layout != "sbhd" or given.x.shape[-2] == 1
        channels = math.prod(given.weight.shape[:2])
        return may_fuse and layout != "bhsd" and in_order and products.fuses(fused, given, channels, backend)

    def in_steps(given: Factors) -> list[jax.Array]:
        query = _product(given.x, given.weight, layout)
        return dispatch.call(Rotate(by.rotation), Unrotated((query,), given.sources), backend)

    def local(given: Factors) -> list[jax.Array]:
        if op is None:
            return (
                products.fused(fused, fused, lambda given, _: in_steps(given), backend, given)
                if fuses(given)
                else in_steps(given)
            )
        token_axis, witness = op.axis - (layout == "bhsd"), _product(given.x, given.weight[:, :0], layout)
        witness += sum(table[:0].sum().astype(witness.dtype) for table in given.sources.tables)
        x, weight, sources = jax.lax.stop_gradient(given)
        sources = picked(sources).map(lambda part: op.blocked(part, op.axis + 1))
        if fuses(blocks := Factors(op.blocked(x, token_axis), weight, sources)):
            parts = dispatch.bind(fused, blocks, backend)
        else:
            query = _product(op.padded(x, token_axis), weight, layout)
            parts = dispatch.bind(op, Unquantised(op.blocked(query, op.axis), sources), backend)
        return [*op.unblocked(parts, x.shape[token_axis]), witness]

    sources, dims = by.aligned(), _layouts.labels(layout)
    operands = Factors(x, weight.reshape(weight.shape[0] // width, width, weight.shape[1]), sources)
    labels = dims.replace("h", ""), "h..", sources.labels(dims)
    parts, multiples = ([], {}) if op is None else (op.result_labels(dims, operands), op.multiples(dims))
    return sharding.on_typed_shards(local, operands, labels, [*parts, dims], multiples)
