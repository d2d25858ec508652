"""`qkv.split` and `qkv.project`."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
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
from shared_specs._ops.packing import Packing
from shared_specs._qk_norm import QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables


@arguments.unwrapping
def split(
    packed: Any,
    spec: RopeSpec | Tables | None,
    positions: Any = None,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int | None = None,
    v_dim: int | None = None,
    gate: str | None = None,
    k_is_v: bool = False,
    norm: QkNorm | None = None,
    q_factor: Any = None,
    order: str = "blocked",
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[jax.Array, ...]:
    """Cuts a packed projection into q, k and v, and normalises and rotates q and k, in one pass.

    The backward pass is one pass too, which writes the whole gradient of `packed`.

    Args:
        packed: In `layout` without its heads, such as `[batch, sequence, (heads + 2 * kv_heads) * width]`.
        spec, positions: As in `apply`, or None for no rotation.
        heads, kv_heads: How many heads of q, and of k or v, `packed` holds.
        head_dim, v_dim: The width of a head of q and k, which is otherwise inferred, and that of v if it differs.
        gate: `"per_head"` if a gate follows each query, or `"per_group"` if a group's gates follow all its queries.
        k_is_v: `packed` has no values, and v is k as it is before its own steps.
        norm: Applied to q and k before they rotate.
        q_factor: Multiplies q after it rotates: a number, or an entry for each token. It has no gradient.
        order: `"blocked"` is all queries, all keys, then all values. `"grouped"` is Megatron's: for each key head,
            its queries, its key and its value.

    Returns:
        q, k and v in `layout`, and then any gate.
    """
    arguments.check_arrays(backend, packed=packed, **qk_norm_rules.present(qkv_rules.norm_weights(norm)))
    rotate_rules.rotation_key(spec, False, optional=True)
    sizes = qkv_rules.sizes(heads, kv_heads, head_dim, v_dim, gate, k_is_v, order)
    packing = qkv_rules.check_packed(packed, spec, sizes, layout)
    rotated = qkv_rules.check_members(packed, packing, norm, layout)
    steps, by = arguments.attention(rotated, spec, positions, norm, q_factor, layout)
    return _split(packed, norm, by, packing, steps, backend)


@arguments.unwrapping
def project(
    x: Any,
    weight: Any,
    spec: RopeSpec | Tables | None,
    positions: Any = None,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int | None = None,
    v_dim: int | None = None,
    gate: str | None = None,
    k_is_v: bool = False,
    bias: Any = None,
    norm: QkNorm | None = None,
    q_factor: Any = None,
    order: str = "blocked",
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[jax.Array, ...]:
    """`split` of `x @ weight.T + bias`, with the norm and the rotation in the product's own kernel.

    `"auto"` takes the framework's product and then `split` wherever those are faster, as for few tokens.
    So does `"pallas"` where the fused kernel cannot run: it is for Hopper GPUs, and 16-bit operands.

    Args:
        x: In `layout` without its heads, such as `[batch, sequence, K]`.
        weight: `[(heads + 2 * kv_heads) * width, K]` with its heads in `order`, or a tuple of the three for q, k and v.
            That of q then holds any gates, and with `k_is_v` there is none for v.
            One with three dimensions is Flax's `[K, heads, width]`, and its bias may be `[heads, width]`.
        bias: Likewise, or None. Weights and biases have the dtype of `x`.
    """
    weights, biases = qkv_rules.factors_by_name(weight, bias, k_is_v)
    arguments.check_arrays(backend, x=x, **weights, **qk_norm_rules.present(biases | qkv_rules.norm_weights(norm)))
    rotate_rules.rotation_key(spec, False, optional=True)
    sizes = qkv_rules.sizes(heads, kv_heads, head_dim, v_dim, gate, k_is_v, order)
    product, packing = qkv_rules.check_factors(x, *_as_linear(x, weights, biases), spec, sizes, layout)
    rotated = qkv_rules.check_members(product, packing, norm, layout)
    steps, by = arguments.attention(rotated, spec, positions, norm, q_factor, layout)
    factors = x, tuple(weights.values()), tuple(biases.values())
    if len(weights) == 3 and packing.is_plain:  # A mesh may then split each weight, as long as they all split alike.
        groups = math.gcd(packing.queries, packing.keys)
        packing = packing._replace(queries=packing.queries // groups, keys=packing.keys // groups)
    # Our product would need a transposed copy of Flax's weights.
    may_fuse = products.may_fuse(x, backend) and all(each.ndim == 2 for each in weights.values())
    return _project(*factors, norm, by, packing, steps, backend, may_fuse)


def _as_linear(x: Any, weights: Mapping[str, Any], biases: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """For the checks, with the shapes of `torch.nn.Linear` in place of Flax's."""
    matrices, vectors = dict(weights), dict(biases)
    for (name, weight), (bias_name, bias) in zip(weights.items(), biases.items(), strict=True):
        if weight.ndim != 3:
            continue
        if x.ndim and weight.shape[0] != x.shape[-1]:
            raise ValueError(f"{name} has shape {weight.shape}, but x {x.shape} needs ({x.shape[-1]}, heads, width)")
        matrices[name] = jax.ShapeDtypeStruct((math.prod(weight.shape[1:]), weight.shape[0]), weight.dtype)
        if bias is not None and bias.shape == weight.shape[1:]:
            vectors[bias_name] = jax.ShapeDtypeStruct((bias.size,), bias.dtype)
    return matrices, vectors


def _by_rows(weight: jax.Array) -> jax.Array:
    """XLA folds the transpose into its product."""
    return weight if weight.ndim == 2 else jax.lax.collapse(weight, 1).T


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _split(packed: Any, norm: QkNorm | None, by: Unaligned, packing: Packing, steps: Members, backend: str) -> Any:
    layout, sources = _heads_last(by)
    members = packing.members(steps)
    grouped = _in_groups(packed, -1, packed.shape[-1] // packing.channels, members)
    given = Packed(grouped, _members.weights_of(range(len(members)), norm), sources)
    return _in_layout(choice.split(Split(by.rotation, layout, members), given, backend), by.layout)


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8))
def _project(
    x: Any,
    weights: Any,
    biases: Any,
    norm: QkNorm | None,
    by: Unaligned,
    packing: Packing,
    steps: Members,
    backend: str,
    may_fuse: bool,
) -> Any:
    layout, sources = _heads_last(by)
    weights, biases = jax.tree.map(_by_rows, weights), jax.tree.map(jnp.ravel, biases)
    # Separate weights share a launch only if each holds one member, in heads of one width.
    factors = [(weights, biases)] if packing.is_plain else [((a,), (b,)) for a, b in zip(weights, biases, strict=True)]
    found: dict[int, jax.Array] = {}
    for own, (which, members) in zip(factors, packing.sources(steps, len(factors)), strict=True):
        groups = sum(map(len, own[0])) // members[0].group_channels
        own = jax.tree.map(functools.partial(_in_groups, dim=0, groups=groups, members=members), own)
        given = Factors(x, own[0], own[1], _members.weights_of(which, norm), sources)
        outs = choice.project(Project(by.rotation, layout, members), given, backend, may_fuse)
        found.update(zip(which, outs, strict=True))
    return _in_layout([found[at] for at in sorted(found)], by.layout)


def _heads_last(by: Unaligned) -> tuple[str, Sources]:
    """The Ops' layout, and the sources for it."""
    layout = by.layout.replace("hs", "sh")
    return layout, dataclasses.replace(by, layout=layout).aligned()


def _in_groups(array: jax.Array, dim: int, groups: int, members: Members) -> jax.Array:
    """With the channels along `dim` as `[groups, a group's heads, width]`. A mesh may split only the groups."""
    dim, width = dim % array.ndim, members[0].unit
    spec = jax.typeof(array).sharding.spec
    if groups % sharding.explicit_shards(array, dim) or _members.across_heads(members):
        array = sharding.resharded(array, jax.P(*spec[:dim], None, *spec[dim + 1 :]))
    return array.reshape(
        *array.shape[:dim], groups, array.shape[dim] // (groups * width), width, *array.shape[dim + 1 :]
    )


def _in_layout(outs: Sequence[jax.Array], layout: str) -> tuple[jax.Array, ...]:
    return tuple(jnp.moveaxis(jax.lax.collapse(out, -3, -1), -2, layout.index("h")) for out in outs)
