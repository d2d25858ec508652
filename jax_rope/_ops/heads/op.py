"""The members' steps as one Op, and their backward pass as another."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax

from jax_rope._device.angles import Angles
from jax_rope._device.reduce import widened
from jax_rope._ops.heads.portable import finish
from jax_rope._ops.rotate.op import head_obstacle
from jax_rope._runtime import dispatch
from jax_rope._runtime.op import Gradients, Labels, Op
from jax_rope._runtime.sources import Sources
from shared_specs._backends import Obstacle
from shared_specs._members import Member
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._rotation import Rotation


class Unfinished(NamedTuple):
    members: tuple[Any, ...]
    weights: tuple[jax.Array | None, ...]
    sources: Sources


class _WithGradients(NamedTuple):
    grads: tuple[jax.Array, ...]
    members: tuple[Any, ...]
    weights: tuple[jax.Array | None, ...]
    sources: Sources


def narrowed(grads: Any, weights: Any) -> Any:
    """A weight's gradient stays wide until all shards are added."""
    return jax.tree.map(lambda grad, weight: grad.astype(weight.dtype), tuple(grads), weights)


@dataclass(frozen=True)
class Finish(Op):
    """Every array takes the steps of `member`."""

    rotation: Rotation
    layout: str
    member: Member

    saves = Unfinished._fields
    per_member: ClassVar[tuple[str, ...]] = ("members", "weights")

    def portable(self, given: Unfinished) -> list[jax.Array]:
        pairs = zip(given.members, given.weights, strict=True)
        return [finish(self.member, x, weight, given.sources, self.rotation, self.layout) for x, weight in pairs]

    def kernel(self, given: Unfinished, interpret: bool) -> list[jax.Array]:
        from jax_rope._ops.heads import kernel

        angles = Angles.of(self.rotation, given.sources)
        return kernel.forward(self.member, given.members, given.weights, angles, self.layout, interpret)

    def obstacle(self, given: Any) -> Obstacle | None:
        return next(filter(None, (self._obstacle(x.shape) for x in given.members)), None)

    def _obstacle(self, shape: tuple[int, ...]) -> Obstacle | None:
        if self.member.across_heads and self.layout == "bhsd" and math.prod(shape[1:]) >= 2**31:
            return Obstacle("the kernel takes the norm across heads that lie less than 2**31 elements apart")
        return head_obstacle(shape[-1], self.rotation) or qk_norm_rules.obstacle((self.member,), [shape], self.layout)

    def labels(self, given: Any) -> Labels:
        dims = qk_norm_rules.labels(self.layout, self.member.across_heads)
        count = len(given.members)
        labels = {"grads": [dims] * count, "members": [dims] * count, "weights": ["."] * count}
        return labels | {"sources": given.sources.labels(dims)}, [dims] * count

    def sliceable(self, given: Any) -> tuple[str, ...]:
        return ("members",) if self.layout.endswith("hd") and not self.rotation.per_head else ()

    def backward(self, saved: Unfinished, results: None, grads: list[jax.Array], backend: str) -> Gradients:
        op = _FinishBackward(self.rotation, self.layout, self.member)
        members, weights = zip(*dispatch.bind(op, _WithGradients(tuple(grads), *saved), backend), strict=True)
        return {"members": members, "weights": narrowed(weights, saved.weights)}


class _FinishBackward(Finish):
    """For each member, the gradients of it and of its weight."""

    per_member = ("grads", "members", "weights")

    def portable(self, given: Any) -> Any:
        def forward(members: Any, weights: Any) -> list[jax.Array]:
            return Finish.portable(self, Unfinished(members, weights, given.sources))

        back = jax.vjp(forward, given.members, jax.tree.map(widened, given.weights))[1]
        return list(zip(*back(list(given.grads)), strict=True))

    def kernel(self, given: Any, interpret: bool) -> Any:
        from jax_rope._ops.heads import kernel

        angles = Angles.of(self.rotation.transposed, given.sources)
        return kernel.backward(self.member, given.grads, given.members, given.weights, angles, self.layout, interpret)

    def labels(self, given: Any) -> Labels:
        labels, members = super().labels(given)
        return labels, [
            (dims, None if weight is None else ".") for dims, weight in zip(members, given.weights, strict=True)
        ]
