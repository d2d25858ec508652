"""The split of a packed QKV, and its backward pass. Arrays end in `[groups, a group's heads, width]`.

A packed array whose windows count channels has heads of one channel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope._device.angles import Angles
from jax_rope._device.reduce import widened
from jax_rope._ops.heads.op import narrowed
from jax_rope._ops.heads.portable import finish
from jax_rope._ops.rotate.op import head_obstacle
from jax_rope._runtime import dispatch
from jax_rope._runtime.op import Gradients, Labels, Op
from jax_rope._runtime.sources import Sources
from shared_specs._backends import Obstacle
from shared_specs._members import Members
from shared_specs._ops import packing as packing_rules
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._rotation import Rotation


class Packed(NamedTuple):
    packed: Any
    weights: tuple[jax.Array | None, ...]
    sources: Sources


class _WithGradients(NamedTuple):
    grads: tuple[jax.Array, ...]
    packed: Any  # None if no member needs it
    weights: tuple[jax.Array | None, ...]
    sources: Sources


def counts(members: Sequence[Any]) -> list[int]:
    """A group's heads of each member."""
    return [member.window.size for member in members]


def cut(members: Members, packed: jax.Array) -> Sequence[jax.Array]:
    groups = jax.lax.collapse(packed, packed.ndim - 2)
    return packing_rules.cut(members, groups, lambda x, sizes: jax.lax.split(x, sizes, x.ndim - 1))


def as_heads(grouped: jax.Array) -> jax.Array:
    return jax.lax.collapse(grouped, -3, -1)


@dataclass(frozen=True)
class Split(Op):
    rotation: Rotation
    layout: str  # with the heads last
    members: Members

    @property
    def saves(self) -> tuple[str, ...]:
        return Packed._fields if self._needs_source or self.rotation.tables else ("weights", "sources")

    @property
    def _needs_source(self) -> bool:
        return any(member.needs_source for member in self.members)

    def portable(self, given: Packed) -> list[jax.Array]:
        return [
            finish(member, as_heads(x), weight, given.sources, self.rotation, self.layout).reshape(x.shape)
            for member, x, weight in zip(self.members, cut(self.members, given.packed), given.weights, strict=True)
        ]

    def kernel(self, given: Packed, interpret: bool) -> Any:
        from jax_rope._ops.qkv import kernel

        angles = Angles.of(self.rotation, given.sources)
        return kernel.forward(self.members, given.packed, given.weights, angles, self.layout, interpret)

    def obstacle(self, given: Any) -> Obstacle | None:
        members: Any = self.members
        # Adjacent pairs must lie on whole words, so an odd width of any member counts.
        found = [head_obstacle(member.width, self.rotation) for member in members]
        shapes = [(member.window.size, member.width) for member in members]
        return next(filter(None, found), None) or qk_norm_rules.obstacle(self.members, shapes, "hd")

    def labels(self, given: Any) -> Labels:
        dims = self.layout.replace("d", "..")
        each_member = [dims] * len(self.members)
        labels = {"grads": each_member, "packed": dims, "weights": ["."] * len(self.members)}
        return labels | {"sources": given.sources.labels(dims)}, each_member

    def backward(self, saved: Packed, results: None, grads: list[jax.Array], backend: str) -> Gradients:
        packed = saved.packed if self._needs_source else None
        given = _WithGradients(tuple(grads), packed, saved.weights, saved.sources)
        packed, weights = dispatch.bind(_SplitBackward(self.rotation, self.layout, self.members), given, backend)
        return {"packed": packed, "weights": narrowed(weights, saved.weights)}


class _SplitBackward(Split):
    """The gradients of the packed array and of the weights, from those of the members."""

    def portable(self, given: Any) -> Any:
        def forward(packed: jax.Array, weights: Any) -> list[jax.Array]:
            return Split.portable(self, Packed(packed, weights, given.sources))

        # A split that saved no array is linear, and any of that shape will do.
        first: Any = self.members[0]
        shape = *given.grads[0].shape[:-2], first.window.total, first.unit
        packed = jnp.broadcast_to(given.grads[0][..., :1, :1], shape) if given.packed is None else given.packed
        return jax.vjp(forward, packed, jax.tree.map(widened, given.weights))[1](list(given.grads))

    def kernel(self, given: Any, interpret: bool) -> Any:
        from jax_rope._ops.qkv import kernel

        angles = Angles.of(self.rotation.transposed, given.sources)
        return kernel.backward(self.members, given.grads, given.packed, given.weights, angles, self.layout, interpret)

    def labels(self, given: Any) -> Labels:
        labels, (dims, *_) = super().labels(given)
        return labels, (dims, tuple(None if weight is None else "." for weight in given.weights))
