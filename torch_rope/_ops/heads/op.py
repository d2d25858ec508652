"""The members' steps as one op, and their backward pass as another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs import _members
from shared_specs._backends import Obstacle
from shared_specs._members import Members
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._rotation import decode
from torch_rope._ops.heads import packing, portable
from torch_rope._ops.rotate.op import rotation_obstacle
from torch_rope._runtime import operators
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Given, Gradients, Labels, Op, Tensors, flatten
from torch_rope._runtime.sources import Sources

Weights = Sequence[torch.Tensor | None]  # one for each member


class Unfinished(NamedTuple):
    x: Any  # a tensor for each member, or the one packed tensor that has their windows
    weight: Weights
    sources: Sources


class WithGradients(NamedTuple):
    grad: Tensors
    x: Any  # as in `Unfinished`. For a packed gradient, what no member `needs_source` from may be None.
    weight: Weights
    sources: Sources


@dataclass(frozen=True)
class OnHeads(Op[Given]):
    key: str
    layout: str
    members: Members

    def gradients(self, grads: Tensors, x: Any, weights: Weights, sources: Sources) -> Tensors:
        """Those of the packed tensor or of each member, and then those of the weights."""
        op = FinishBackward(decode(self.key).transposed.key, self.layout, self.members)
        return operators.kernel(op, WithGradients(grads, x, weights, sources))


class Finish(OnHeads[Unfinished]):
    """Every member has a tensor of its own, and takes a step."""

    name, takes = "finish", Unfinished

    def labels(self, given: Unfinished) -> Labels:
        dims = qk_norm_rules.labels(self.layout, _members.across_heads(self.members))
        return {"x": dims, "sources": given.sources.labels(self.layout, self.key)}, [dims] * len(self.members)

    def portable(self, given: Unfinished) -> Tensors:
        return portable.finish(self.members, *given, self.key, self.layout)

    def obstacle(self, given: Unfinished) -> Obstacle | None:
        return self._obstacle(given, [x.shape for x in given.x])

    def _obstacle(self, given: Unfinished, shapes: Sequence[Sequence[int]]) -> Obstacle | None:
        holds_whole_heads = not _members.at_most_rotate(self.members)
        found = qk_norm_rules.obstacle(self.members, shapes, self.layout) if holds_whole_heads else None
        return found or rotation_obstacle(flatten(given.x), given.sources, self.key)

    def outputs(self, given: Unfinished) -> list[torch.Tensor]:
        return [torch.empty_like(x) for x in given.x]

    def kernel(self, plan: Plan, given: Unfinished, outs: Tensors) -> None:
        from torch_rope._ops.heads import kernel

        kernel.forward(plan, self.members, given, outs, decode(self.key), self.layout)

    def backward(self, back: Backward[Unfinished]) -> Gradients:
        grads = self.gradients(back.grads, *back.saved)
        return {"x": grads[: len(self.members)], "weight": grads[len(self.members) :]}


class FinishBackward(OnHeads[WithGradients]):
    """`key` is the transposed rotation's. Members that have windows get one packed gradient."""

    name, takes = "finish_backward", WithGradients

    def outputs(self, given: WithGradients) -> list[torch.Tensor]:
        weight_grads = [weight.new_empty(weight.shape) for weight in flatten(given.weight)]
        if self.members[0].window is None:
            return [*map(torch.empty_like, given.x), *weight_grads]
        first = given.grad[0]
        return [first.new_empty(packing.packed_shape(self.members, first, self.layout)), *weight_grads]

    def kernel(self, plan: Plan, given: WithGradients, outs: Tensors) -> None:
        from torch_rope._ops.heads import kernel

        count = len(outs) - len(flatten(given.weight))
        x_grad = outs[:count] if self.members[0].window is None else outs[0]
        kernel.backward(plan, self.members, given, x_grad, outs[count:], decode(self.key), self.layout)
