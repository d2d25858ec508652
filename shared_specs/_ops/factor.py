"""The rules of `q_factor`."""

import numbers
from collections.abc import Mapping
from typing import Any

from shared_specs import _checks
from shared_specs._ops import rotate as rotate_rules
from shared_specs._values import constant, finite

NO_GRADIENT = "q_factor has no gradient, but one is wanted; detach it, or multiply q by it after this call"


def checked(q_factor: Any, members: Mapping[str, Any], layout: str, readable: _checks.Readable) -> tuple[float, Any]:
    """The number or 1, and the array or None. An array with no dimensions serves every token."""
    if q_factor is None:
        return 1.0, None
    if isinstance(constant(q_factor), numbers.Real):
        return finite("q_factor", q_factor), None
    _checks.check_float("q_factor", factor := readable("q_factor", q_factor, _checks.host_array))
    if factor.ndim:
        batch, length = rotate_rules.tokens(members, layout)
        allowed = [(length,)] if layout == "thd" else [(length,), (1, length), (batch, length)]
        hint = "; pass a number, or an entry for each token, with no dimension for heads or axes"
        rotate_rules.check_shape("q_factor", tuple(factor.shape), allowed, members, layout, hint)
    return 1.0, factor
