"""The rules of `rms_norm_apply`."""

from collections.abc import Sequence
from typing import Any

from shared_specs import _checks
from shared_specs._values import flag, normal


def norm_weights(weight: Any, members: Sequence[Any], array_types: tuple[type, ...], noun: str) -> tuple[Any, ...]:
    weights = _checks.unpack(weight, array_types, noun, "weight")
    if len(weights) != len(members):
        raise ValueError(f"weight has {len(weights)} members and x has {len(members)}; pass one for each member of x")
    for index, (each, member) in enumerate(zip(weights, members, strict=True)):
        name = "weight" if len(weights) == 1 else f"weight[{index}]"
        _checks.check_float(name, each)
        if tuple(each.shape) != (member.shape[-1],):
            raise ValueError(
                f"{name} has shape {tuple(each.shape)}, but heads of {member.shape[-1]} channels need "
                f"({member.shape[-1]},): each head is normalised by itself"
            )
    return weights


def norm_options(eps: Any, zero_centered: Any) -> tuple[float, bool]:
    return normal("eps", eps), flag("zero_centered", zero_centered)
