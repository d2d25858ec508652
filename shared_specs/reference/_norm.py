"""QK-norm, then the rotation."""

from typing import Any

import numpy as np

from shared_specs import _checks, _layouts
from shared_specs._ops import factor as factor_rules
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._qk_norm import Options, QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from shared_specs.reference._rotation import apply, sources


def rms_norm_apply(
    x: Any,
    weight: Any,
    spec: RopeSpec | Tables | None,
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
    rotate_rules.rotation_key(spec, False, optional=True, per_head=True)
    sources(_checks.by_name(members), spec, positions, layout, per_head=True)
    weights = qk_norm_rules.weights_by_name(weight, len(members))
    _checks.check_ndarrays(**qk_norm_rules.present(weights))
    options = Options.checked(eps, zero_centered, across_heads)
    qk_norm_rules.check_weights(weights, members, layout, across_heads)
    normalised = [normalise(*each, options, layout) for each in zip(members, weights.values(), strict=True)]
    return _checks.repack(x, normalised if spec is None else apply(normalised, spec, positions, layout=layout))


def finish(
    q: Any, k: Any, v: Any, spec: Any, positions: Any, norm: QkNorm | None, q_factor: Any, layout: str
) -> tuple[Any, Any, Any]:
    """q and k take the `norm` and rotate, and q is then multiplied by its factor. The norm may also be for v."""
    number, by_token = factor_rules.checked(q_factor, {"q": q}, layout, lambda name, values, check: check(name, values))
    if by_token is not None:
        number = _layouts.align_positions(by_token.astype(np.float64), layout, False)[0, ..., None]
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    if norm is not None:
        q, k = normalise(q, norm.q_weight, norm._options, layout), normalise(k, norm.k_weight, norm._options, layout)
        v = normalise(v, None, Options(norm.eps, False, False), layout) if norm.values else v
    if spec is not None:
        q, k = apply((q, k), spec, positions, layout=layout)
    return q * number, k, v


def normalise(x: Any, weight: Any, options: Options, layout: str) -> Any:
    wide = x.astype(np.float64)
    square = np.mean(wide**2, qk_norm_rules.axes(layout, options.across_heads), keepdims=True)
    unit = wide / np.sqrt(square + options.eps)
    if weight is None:
        return unit
    gain = weight.astype(np.float64).reshape(qk_norm_rules.gain_shape(wide.shape, layout, options.across_heads))
    return unit * (gain + options.zero_centered)
