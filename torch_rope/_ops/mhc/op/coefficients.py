"""From the streams to their statistics, and from those to the three mappings.

A token's statistics are its projection, and then its mean square.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from shared_specs import _mhc
from shared_specs._backends import Obstacle
from shared_specs._ops.mhc_operands import Logits, Projected, ProjectionGradient
from torch_rope._ops.mhc.op import base
from torch_rope._ops.mhc.op.gradient import project_backward
from torch_rope._runtime import operators
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Op, Tensors, flatten


@dataclass(frozen=True)
class Sinkhorn(Op[Logits]):
    """Given a gradient, it is its own backward pass."""

    name, takes = "mhc_sinkhorn", Logits
    key: str

    def labels(self, given: Logits) -> Labels:
        return base.labels(given, given.logits.ndim - 2, "matrix")

    def portable(self, given: Logits) -> Tensors:
        spec = _mhc.decode(self.key)
        matrix = base.widened(given.logits)[0].softmax(-1) + spec.sinkhorn_eps
        for step in range(2 * spec.iterations - 1):
            matrix = matrix / (matrix.sum(step % 2 - 2, keepdim=True) + spec.sinkhorn_eps)
        return [matrix.to(given.logits.dtype)]

    def obstacle(self, given: Logits) -> Obstacle | None:
        return base.obstacle(given, given.logits.shape[-1], self.key)

    def outputs(self, given: Logits) -> list[torch.Tensor]:
        return [base.like(given.logits)]

    def kernel(self, plan: Plan, given: Logits, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import sinkhorn

        sinkhorn.launch(plan, *base.dense(plan, given), outs[0], _mhc.decode(self.key), given.grad is not None)

    def backward(self, back: Backward[Logits]) -> Gradients:
        return {"logits": operators.kernel(self, Logits(back.saved.logits, *back.grads))}


@dataclass(frozen=True)
class Project(Op[Projected]):
    name, takes = "mhc_project", Projected

    def labels(self, given: Projected) -> Labels:
        return base.labels(given, given.x.ndim - 2, "statistics")

    def portable(self, given: Projected) -> Tensors:
        x, weight = base.widened(given.x.flatten(-2), given.weight)
        return [torch.cat([x @ weight.T, x.square().mean(-1, keepdim=True)], -1)]

    def obstacle(self, given: Projected) -> Obstacle | None:
        if given.weight.numel() >= 2**31:
            return Obstacle("the kernel needs a weight of under 2**31 elements")
        return base.obstacle(given, given.x.shape[-2])

    def outputs(self, given: Projected) -> list[torch.Tensor]:
        return [given.x.new_empty((*given.x.shape[:-2], given.weight.shape[0] + 1), dtype=torch.float32)]

    def kernel(self, plan: Plan, given: Projected, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import project

        project.statistics(plan, *base.dense(plan, given), outs[0])

    def backward(self, back: Backward[Projected]) -> Gradients:
        return project_backward(ProjectionGradient(*back.saved, *back.grads), back.needed)


def root_mean_square(statistics: torch.Tensor) -> torch.Tensor:
    """With a gradient of zero for an all-zero token."""
    square = statistics[..., -1:]
    return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt())


class Statistics(NamedTuple):
    statistics: torch.Tensor
    alpha: torch.Tensor
    bias: torch.Tensor
    grads: Tensors = ()  # of the three mappings, for `_MappingsBackward`


@dataclass(frozen=True)
class Mappings(Op[Statistics]):
    """Unless it `normalises`, `h_res` is left as logits."""

    name, takes = "mhc_mappings", Statistics
    key: str
    streams: int
    normalises: bool = True

    def labels(self, given: Statistics) -> Labels:
        return base.labels(given, given.statistics.ndim - 1, "h_pre", "h_post", "h_res")

    def portable(self, given: Statistics) -> Tensors:
        (statistics, alpha, bias), spec, n = base.widened(*flatten(given)), _mhc.decode(self.key), self.streams
        inside = spec.eps_inside_root
        root = (statistics[..., -1:] + spec.norm_eps).sqrt() if inside else root_mean_square(statistics) + spec.norm_eps
        groups = zip(*(each.split([n, n, n * n], -1) for each in (statistics[..., :-1] / root, bias)), strict=True)
        pre, post, res = (alpha[group] * unit + offset for group, (unit, offset) in enumerate(groups))
        res = res.unflatten(-1, (n, n))
        res = Sinkhorn(self.key).portable(Logits(res))[0] if self.normalises else res
        return pre.sigmoid() + spec.pre_eps, post.sigmoid() * spec.post_scale, res if spec.transposed else res.mT

    def obstacle(self, given: Statistics) -> Obstacle | None:
        return base.obstacle(given, self.streams, self.key)

    def outputs(self, given: Statistics) -> list[torch.Tensor]:
        tokens = given.statistics.shape[:-1]
        return [given.statistics.new_empty(*tokens, *[self.streams] * count) for count in (1, 1, 2)]

    def kernel(self, plan: Plan, given: Statistics, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import mappings

        mappings.forward(plan, base.dense(plan, given), outs, _mhc.decode(self.key), self.streams, self.normalises)

    def backward(self, back: Backward[Statistics]) -> Gradients:
        return dict(zip(Statistics._fields, self.gradients(*back.saved[:3], back.grads), strict=False))

    def gradients(self, statistics: torch.Tensor, alpha: torch.Tensor, bias: torch.Tensor, grads: Tensors) -> Tensors:
        """Those of the three operands."""
        op = _MappingsBackward(self.key, self.streams, self.normalises)
        return operators.kernel(op, Statistics(statistics, alpha, bias, grads))


class _MappingsBackward(Mappings):
    name = "mhc_mappings_backward"

    def outputs(self, given: Statistics) -> list[torch.Tensor]:
        return [base.like(given.statistics), base.like(given.alpha), base.like(given.bias)]

    def kernel(self, plan: Plan, given: Statistics, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import mappings

        mappings.backward(plan, base.dense(plan, given), outs, _mhc.decode(self.key), self.streams, self.normalises)
