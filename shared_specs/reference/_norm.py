"""QK-norm, then the rotation."""

from typing import Any

import numpy as np

from shared_specs import _checks
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import Options
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from shared_specs.reference._rotation import apply


def rms_norm_apply(
    x: Any,
    weight: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    across_heads: bool = False,
    layout: str = "bshd",
) -> Any:
    """Rotates `x / sqrt(mean(x**2) + eps) * weight`, with `1 + weight` if zero-centred and no gain for None.

    The mean is over each head, or with `across_heads` over all of a token's.
    """
    members = _checks.unpack(x, (np.ndarray,), "a NumPy array")
    rotate_rules.rotation_key(spec, False)
    rotate_rules.check_members(_checks.by_name(members), spec.rotary_dim, layout)
    weights = qk_norm_rules.weights_by_name(weight, len(members))
    _checks.check_arrays((np.ndarray,), "a NumPy array", **qk_norm_rules.present(weights))
    options = Options.checked(eps, zero_centered, across_heads)
    qk_norm_rules.check_weights(weights, members, layout, across_heads)
    normalised = [normalise(*each, options, layout) for each in zip(members, weights.values(), strict=True)]
    return apply(_checks.repack(x, normalised), spec, positions, layout=layout)


def normalise(x: Any, weight: Any, options: Options, layout: str) -> Any:
    wide = x.astype(np.float64)
    square = np.mean(wide**2, qk_norm_rules.axes(layout, options.across_heads), keepdims=True)
    unit = wide / np.sqrt(square + options.eps)
    if weight is None:
        return unit
    gain = weight.astype(np.float64).reshape(qk_norm_rules.gain_shape(wide.shape, layout, options.across_heads))
    return unit * (gain + options.zero_centered)
