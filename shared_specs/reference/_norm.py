"""QK-norm, then the rotation."""

from typing import Any

import numpy as np

from shared_specs import _checks
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._spec import RopeSpec
from shared_specs.reference._rotation import apply


def rms_norm_apply(
    x: Any,
    weight: Any,
    spec: RopeSpec,
    positions: Any,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    layout: str = "bshd",
) -> Any:
    """Rotates `x / sqrt(mean(x**2) + eps) * weight`, with the mean over each head, and `1 + weight` if zero-centred."""
    members = _checks.unpack(x, (np.ndarray,), "a NumPy array")
    rotate_rules.rotation_key(spec, False)
    rotate_rules.check_members(members, spec.rotary_dim, layout)
    weights = qk_norm_rules.norm_weights(weight, members, (np.ndarray,), "a NumPy array")
    eps, zero_centered = qk_norm_rules.norm_options(eps, zero_centered)
    normalised = []
    for member, gain in zip(members, weights, strict=True):
        wide = member.astype(np.float64)
        unit = wide / np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + eps)
        normalised.append(unit * (gain.astype(np.float64) + zero_centered))
    return apply(_checks.repack(x, normalised), spec, positions, layout=layout)
