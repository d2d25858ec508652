"""The arithmetic of a head's steps, and of their gradient. The caller makes every index, load and store."""

import operator
from typing import Any, Protocol

import jax

from shared_specs._members import Member
from shared_specs._qk_norm import Options

Parts = list[jax.Array]  # heads in float32, in the pieces that a kernel's registers hold


class Holder(Protocol):
    """What depends on where a kernel holds the channels of its heads."""

    def mean(self, a: Parts, b: Parts) -> Any:
        """Of `a * b` over each head, or for a norm across heads over each token."""

    def scaled(self, parts: Parts, by: Any) -> Parts:
        """By something like a `mean`."""

    def rotated(self, parts: Parts, cos_sin: Any) -> Parts: ...


def forward(holder: Holder, member: Member, x: Parts, weight: Parts | None, cos_sin: Any, factors: Any = None) -> Parts:
    """`weight` and `factors` have the parts of `x`. What only a missing step would need may be anything."""
    if member.norm is not None:
        x = _gained(holder.scaled(x, _inverse_root(holder, x, member.norm)), weight, member.norm)
    if member.rotates:
        x = holder.rotated(x, cos_sin)
    return _by_factors(member, x, factors)


def backward(
    holder: Holder, member: Member, grad: Parts, x: Parts, weight: Parts | None, cos_sin: Any, factors: Any = None
) -> tuple[Parts, Parts]:
    """The gradient of `x`, and the terms whose sum is that of `weight`. The rotation is the transposed one."""
    terms: Parts = []
    grad = _by_factors(member, grad, factors)
    if member.rotates:
        grad = holder.rotated(grad, cos_sin)
    if member.norm is not None:
        scale = _inverse_root(holder, x, member.norm)
        unit = holder.scaled(x, scale)
        gained = _gained(grad, weight, member.norm)
        terms = times(grad, unit)
        along_unit = holder.scaled(unit, holder.mean(gained, unit))
        grad = holder.scaled(list(map(operator.sub, gained, along_unit)), scale)
    return grad, terms


def times(a: Parts, b: Parts) -> Parts:
    return list(map(operator.mul, a, b))


def _by_factors(member: Member, x: Parts, factors: Parts) -> Parts:
    x = times(x, factors) if member.has_factor else x
    return x if member.scale == 1 else [part * member.scale for part in x]


def _gained(x: Parts, weight: Parts | None, norm: Options) -> Parts:
    if weight is None:
        return x
    return times(x, [part + 1 for part in weight] if norm.zero_centered else weight)


def _inverse_root(holder: Holder, x: Parts, norm: Options) -> Any:
    return jax.tree.map(lambda mean: jax.lax.rsqrt(mean + norm.eps), holder.mean(x, x))
