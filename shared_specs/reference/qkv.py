"""From a layer's input, or its packed QKV, to q, k and v."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shared_specs import _checks
from shared_specs._ops import join as join_rules
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from shared_specs.reference._norm import finish, rms_norm_apply
from shared_specs.reference._rotation import sources

__all__ = ["join", "project", "split"]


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
) -> tuple[Any, ...]:
    """Cuts `packed` into the heads of q, k, v and any gate, and takes the first three through their steps."""
    weights = qkv_rules.norm_weights(norm)
    _checks.check_ndarrays(packed=packed, **qk_norm_rules.present(weights))
    rotate_rules.rotation_key(spec, False, optional=True)
    sizes = qkv_rules.sizes(heads, kv_heads, head_dim, v_dim, gate, k_is_v, order)
    packing = qkv_rules.check_packed(packed, spec, sizes, layout)
    sources(qkv_rules.check_members(packed, packing, norm, layout), spec, positions, layout)

    groups = 1 if order == "blocked" else kv_heads
    queries, keys = heads // groups, kv_heads // groups
    first = {None: "q" * queries, "per_head": "qg" * queries, "per_group": "q" * queries + "g" * queries}[gate]
    owners = list((first + "k" * keys + ("" if k_is_v else "v" * keys)) * groups)
    by_channel = np.repeat(owners, [packing.v_width if owner == "v" else packing.width for owner in owners])

    def member(owner: str) -> Any:
        channels, count = packed.astype(np.float64)[..., by_channel == owner], owners.count(owner)
        return np.moveaxis(
            channels.reshape(*packed.shape[:-1], count, channels.shape[-1] // count), -2, layout.index("h")
        )

    found = finish(member("q"), member("k"), member("k" if k_is_v else "v"), spec, positions, norm, q_factor, layout)
    return found if gate is None else (*found, member("g"))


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
) -> tuple[Any, ...]:
    """`split` of `x @ weight.T + bias`. Separate weights, or biases, stand for their concatenation."""
    weights, biases = qkv_rules.factors_by_name(weight, bias, k_is_v)
    _checks.check_ndarrays(x=x, **weights, **qk_norm_rules.present(biases))
    rotate_rules.rotation_key(spec, False, optional=True)
    sizes = qkv_rules.sizes(heads, kv_heads, head_dim, v_dim, gate, k_is_v, order)
    qkv_rules.check_factors(x, weights, biases, spec, sizes, layout)
    pairs = zip(weights.values(), biases.values(), strict=True)
    products = [
        x.astype(np.float64) @ each.astype(np.float64).T + (0 if added is None else added) for each, added in pairs
    ]
    return split(np.concatenate(products, -1), spec, positions, norm=norm, q_factor=q_factor, layout=layout, **sizes)


def join(
    streams: Sequence[Sequence[Any]],
    spec: Sequence[RopeSpec | Tables | None],
    positions: Sequence[Any] | None = None,
    *,
    norm: Sequence[QkNorm],
    layout: str = "bshd",
) -> tuple[Any, Any, Any]:
    """Each stream's q and k take its norm, and rotate unless its spec is None. Then the streams are concatenated."""
    found = join_rules.checked(streams, spec, positions, norm, layout, _checks.check_ndarrays, _zeros)
    join_rules.check_rotations(found, layout, sources)
    q, k, v = join_rules.in_steps(found, rms_norm_apply, np.concatenate, layout)
    return q, k, v.astype(np.float64)


def _zeros(_: Any, shape: tuple[int, int]) -> Any:
    return np.zeros(shape)
