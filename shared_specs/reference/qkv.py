"""From a layer's input, or its packed QKV, to q, k and v."""

import functools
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
from shared_specs.reference._norm import rms_norm_apply
from shared_specs.reference._rotation import apply, sources

__all__ = ["join", "project", "split"]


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
) -> tuple[Any, Any, Any]:
    """Cuts `packed` into the heads of q, k and v. Then q and k take the `norm`, if there is one, and rotate."""
    weights = qkv_rules.norm_weights(norm)
    _checks.check_arrays((np.ndarray,), "a NumPy array", packed=packed, **qk_norm_rules.present(weights))
    rotate_rules.rotation_key(spec, False)
    packing = qkv_rules.check_packed(packed, spec.rotary_dim, heads, kv_heads, order, layout)
    sources(qkv_rules.check_members(packed, packing, norm, layout), spec, positions, layout)

    if order == "blocked":
        owners = "q" * heads + "k" * kv_heads + "v" * kv_heads
    else:
        owners = ("q" * (heads // kv_heads) + "kv") * kv_heads
    every = packed.astype(np.float64).reshape(*packed.shape[:-1], len(owners), packing.width)
    q, k, v = (np.moveaxis(every[..., [owner == name for owner in owners], :], -2, layout.index("h")) for name in "qkv")
    if norm is None:
        q, k = apply((q, k), spec, positions, layout=layout)
    else:
        q, k = rms_norm_apply((q, k), [*weights.values()], spec, positions, layout=layout, **norm._options._asdict())
    return q, k, v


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
) -> tuple[Any, Any, Any]:
    """`split` of `x @ weight.T + bias`. Three weights, or biases, stand for their concatenation."""
    weights, biases = qkv_rules.factors_by_name(weight, bias)
    _checks.check_arrays((np.ndarray,), "a NumPy array", x=x, **weights, **qk_norm_rules.present(biases))
    rotate_rules.rotation_key(spec, False)
    qkv_rules.check_factors(x, weights, biases, spec.rotary_dim, heads, kv_heads, order, layout)
    pairs = zip(weights.values(), biases.values(), strict=True)
    products = [
        x.astype(np.float64) @ each.astype(np.float64).T + (0 if added is None else added) for each, added in pairs
    ]
    return split(
        np.concatenate(products, -1),
        spec,
        positions,
        heads=heads,
        kv_heads=kv_heads,
        norm=norm,
        order=order,
        layout=layout,
    )


def join(
    streams: Sequence[Sequence[Any]],
    spec: Sequence[RopeSpec | Tables | None],
    positions: Sequence[Any] | None = None,
    *,
    norm: Sequence[QkNorm],
    layout: str = "bshd",
) -> tuple[Any, Any, Any]:
    """Each stream's q and k take its norm, and rotate unless its spec is None. Then the streams are concatenated."""
    check_arrays = functools.partial(_checks.check_arrays, (np.ndarray,), "a NumPy array")
    found = join_rules.checked(streams, spec, positions, norm, layout, check_arrays, lambda _, shape: np.zeros(shape))
    join_rules.check_rotations(found, layout, sources)
    q, k, v = join_rules.in_steps(found, rms_norm_apply, np.concatenate, layout)
    return q, k, v.astype(np.float64)
