"""Where a projection's rows go when a checkpoint moves to another pairing, placement or order."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shared_specs._ops import packing as packing_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._spec import RopeSpec
from shared_specs.reference._rotation import _partners
from shared_specs.reference.qkv import split


class Reordering(NamedTuple):
    """Indices, which any framework's arrays take: the new weight is `weight[rows]`.

    Attributes:
        rows: For a packed weight or bias.
        channels: For a norm's weight of one head.
    """

    rows: npt.NDArray[np.int64]
    channels: npt.NDArray[np.int64]


def reordering(
    spec: RopeSpec,
    new_spec: RopeSpec,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    v_dim: int | None = None,
    gate: str | None = None,
    order: str = "blocked",
    new_order: str = "blocked",
) -> Reordering:
    """What makes weights for `spec` and `order` give the same attention under `new_spec` and `new_order`.

    The specs may differ in pairing and placement. The other arguments are as in `qkv.split`.
    """
    for name, each in (("spec", spec), ("new_spec", new_spec)):
        if not isinstance(each, RopeSpec):
            raise TypeError(f"{name} must be a RopeSpec, got {type(each).__name__}")
    if dataclasses.replace(new_spec, pairing=spec.pairing, placement=spec.placement) != spec:
        raise ValueError("new_spec differs from spec in more than pairing and placement, which no reordering undoes")

    def places(order: str) -> Any:
        """The rows of q, k, v and any gate, each as `[1, heads, width]`."""
        sizes = qkv_rules.sizes(heads, kv_heads, head_dim, v_dim, gate, False, order)
        packing = packing_rules.checked("the weight has {} rows", None, spec.rotary_dim, **sizes)
        counted = np.arange(kv_heads // packing.keys * packing.channels, dtype=float)
        return [each.astype(np.int64) for each in split(counted[None], None, layout="thd", **sizes)]

    old, new = places(order), places(new_order)
    rows, channels = np.empty(sum(each.size for each in old), np.int64), np.empty(head_dim, np.int64)
    channels[_by_role(new_spec, head_dim)] = _by_role(spec, head_dim)
    for member, (source, target) in enumerate(zip(old, new, strict=True)):
        rows[target] = source[..., channels] if member < 2 else source
    return Reordering(rows, channels)


def _by_role(spec: RopeSpec, width: int) -> npt.NDArray[np.int64]:
    """A head's channels as the spec reads them: the first of each pair, the second of each, and the rest."""
    rotated = _partners(spec, spec.pairing.split("_to_")[0], width).ravel()
    return np.concatenate([rotated, np.setdiff1d(np.arange(width), rotated)])
