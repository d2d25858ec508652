"""`qkv.split` and `qkv.project`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._ops.qkv.op import choice
from jax_rope._ops.qkv.op.project import Factors, Project
from jax_rope._ops.qkv.op.split import Packed, Split
from jax_rope._runtime import arguments, products, sharding
from jax_rope._runtime.sources import Sources, Unaligned
from shared_specs import _members
from shared_specs._members import Members
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops.qkv import Packing
from shared_specs._qk_norm import QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables


@arguments.unwrapping
def split(
    packed: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    kv_heads: int,
    norm: QkNorm | None = None,
    order: str = "blocked",
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Cuts a packed projection into q, k and v, and normalises and rotates q and k, in one pass.

    The backward pass is one pass too, which writes the whole gradient of `packed`.

    Args:
        packed: In `layout` without its heads, such as `[batch, sequence, (heads + 2 * kv_heads) * width]`.
        spec, positions: As in `apply`.
        heads, kv_heads: How many heads of q, and of k or v, `packed` holds.
        norm: Applied to q and k before they rotate.
        order: `"blocked"` is all queries, all keys, then all values. `"grouped"` is Megatron's: for each key head,
            its queries, its key and its value.

    Returns:
        q, k and v in `layout`.
    """
    arguments.check_arrays(backend, packed=packed, **qk_norm_rules.present(qkv_rules.norm_weights(norm)))
    rotate_rules.rotation_key(spec, False)
    packing = qkv_rules.check_packed(packed, spec.rotary_dim, heads, kv_heads, order, layout)
    by = arguments.sources(qkv_rules.check_members(packed, packing, norm, layout), spec, positions, layout)
    return _split(packed, norm, by, packing, backend)


@arguments.unwrapping
def project(
    x: Any,
    weight: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    heads: int,
    kv_heads: int,
    bias: Any = None,
    norm: QkNorm | None = None,
    order: str = "blocked",
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`split` of `x @ weight.T + bias`, with the norm and the rotation in the product's own kernel.

    `"auto"` takes the framework's product and then `split` wherever those are faster, as for few tokens.

    Args:
        x: In `layout` without its heads, such as `[batch, sequence, K]`.
        weight: `[(heads + 2 * kv_heads) * width, K]` with its heads in `order`, or a tuple of the three for q, k and v.
        bias: Likewise, or None. Weights and biases have the dtype of `x`.
    """
    weights, biases = qkv_rules.factors_by_name(weight, bias)
    arguments.check_arrays(backend, x=x, **weights, **qk_norm_rules.present(biases | qkv_rules.norm_weights(norm)))
    rotate_rules.rotation_key(spec, False)
    product, packing = qkv_rules.check_factors(x, weights, biases, spec.rotary_dim, heads, kv_heads, order, layout)
    by = arguments.sources(qkv_rules.check_members(product, packing, norm, layout), spec, positions, layout)
    if len(weights) == 3:  # A mesh may then split each weight, as long as they all split alike.
        groups = math.gcd(packing.queries, packing.keys)
        packing = Packing(packing.queries // groups, packing.keys // groups, packing.width)
    may_fuse = products.may_fuse(x, backend)
    return _project(x, tuple(weights.values()), tuple(biases.values()), norm, by, packing, backend, may_fuse)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _split(packed: Any, norm: QkNorm | None, by: Unaligned, packing: Packing, backend: str) -> Any:
    layout, sources = _heads_last(by)
    op = Split(by.rotation, layout, packing.members(norm))
    grouped = _in_groups(packed, -1, packed.shape[-1] // packing.channels, packing.width, op.members)
    given = Packed(grouped, _members.weights_of_attention(norm), sources)
    return _in_layout(choice.split(op, given, backend), by.layout)


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _project(
    x: Any,
    weights: Any,
    biases: Any,
    norm: QkNorm | None,
    by: Unaligned,
    packing: Packing,
    backend: str,
    may_fuse: bool,
) -> Any:
    layout, sources = _heads_last(by)
    op = Project(by.rotation, layout, packing.members(norm))
    groups = sum(map(len, weights)) // packing.channels
    weights, biases = jax.tree.map(lambda x: _in_groups(x, 0, groups, packing.width, op.members), (weights, biases))
    given = Factors(x, weights, biases, _members.weights_of_attention(norm), sources)
    return _in_layout(choice.project(op, given, backend, may_fuse), by.layout)


def _heads_last(by: Unaligned) -> tuple[str, Sources]:
    """The Ops' layout, and the sources for it."""
    layout = by.layout.replace("hs", "sh")
    return layout, dataclasses.replace(by, layout=layout).aligned()


def _in_groups(array: jax.Array, dim: int, groups: int, width: int, members: Members) -> jax.Array:
    """With the channels along `dim` as `[groups, a group's heads, width]`. A mesh may split only the groups."""
    dim %= array.ndim
    spec = jax.typeof(array).sharding.spec
    if groups % sharding.explicit_shards(array, dim) or _members.across_heads(members):
        array = sharding.resharded(array, jax.P(*spec[:dim], None, *spec[dim + 1 :]))
    return array.reshape(
        *array.shape[:dim], groups, array.shape[dim] // (groups * width), width, *array.shape[dim + 1 :]
    )


def _in_layout(outs: Sequence[jax.Array], layout: str) -> tuple[jax.Array, ...]:
    return tuple(jnp.moveaxis(jax.lax.collapse(out, -3, -1), -2, layout.index("h")) for out in outs)
