"""The rules of `q_factor`."""

import numbers
from collections.abc import Mapping
from typing import Any

from shared_specs import _checks
from shared_specs._ops import rotate as rotate_rules
from shared_specs._values import constant, finite

NO_GRADIENT = "q_factor has no gradient, but one is wanted; detach it, or multiply q by it after this call"


def number_or_array(q_factor: Any) -> tuple[float, Any]:
    """The one that it is not is 1, or None."""
    if q_factor is None:
        return 1.0, None
    if isinstance(constant(q_factor), numbers.Real):
        return finite("q_factor", q_factor), None
    return 1.0, q_factor


def check_array(factor: Any, members: Mapping[str, Any], layout: str) -> None:
    """One with no dimensions serves every token."""
    _checks.check_float("q_factor", factor)
    if factor.ndim:
        batch, length = rotate_rules.tokens(members, layout)
        allowed = [(length,)] if layout == "thd" else [(length,), (1, length), (batch, length)]
        hint = "; pass a number, or an entry for each token, with no dimension for heads or axes"
        rotate_rules.check_shape("q_factor", tuple(factor.shape), allowed, members, layout, hint)
