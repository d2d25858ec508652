"""From the streams, or from those of the layer before and its output, to a layer's input and the mappings."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from shared_specs import _mhc
from shared_specs._backends import Obstacle
from shared_specs._ops.mhc_operands import Projected, ProjectionGradient, Seam
from torch_rope._ops.mhc.op import base
from torch_rope._ops.mhc.op.coefficients import Mappings, Project, Statistics
from torch_rope._ops.mhc.op.gradient import NormBackward, NormGradient, project_backward
from torch_rope._ops.mhc.op.mixing import Combine, Mixed, one_pass, weighted
from torch_rope._runtime import operators
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Op, Tensors


@dataclass(frozen=True)
class Enter(Op[Seam]):
    """Gives the layer's input, the three mappings, the statistics and the streams."""

    name, takes = "mhc_enter", Seam
    saves_results: ClassVar[tuple[int, ...]] = (1, 4)
    key: str
    streams: int
    eps: float

    @property
    def mappings(self) -> Mappings:
        return Mappings(self.key, self.streams)

    def labels(self, given: Seam) -> Labels:
        return base.labels(given, given.x.ndim - 2, "line", "h_pre", "h_post", "h_res", "statistics", "streams")

    def portable(self, given: Seam) -> Tensors:
        (statistics,) = Project().portable(Projected(given.x, given.weight))
        h_pre, h_post, h_res = self.mappings.portable(Statistics(statistics, given.alpha, given.bias))
        x, gather = base.widened(given.x, h_pre if given.gather is None else given.gather)
        line = weighted(x, gather[..., None]).squeeze(-2)
        if given.gain is not None:
            line = line * torch.rsqrt(line.square().mean(-1, keepdim=True) + self.eps) * given.gain
        return line.to(given.x.dtype), h_pre, h_post, h_res, statistics, given.x.view_as(given.x)

    def obstacle(self, given: Seam) -> Obstacle | None:
        return Project().obstacle(Projected(given.x, given.weight)) or base.obstacle(given, self.streams, self.key)

    def outputs(self, given: Seam) -> list[torch.Tensor]:
        (statistics,) = Project().outputs(Projected(given.x, given.weight))
        line = given.x.new_empty((*given.x.shape[:-2], given.x.shape[-1]))
        return [line, *self.mappings.outputs(Statistics(statistics, given.alpha, given.bias)), statistics]

    def views(self, given: Seam) -> Tensors:
        """So that the streams' later gradient is added by our kernel, and not in a pass of its own."""
        return [given.x.view_as(given.x)]

    def kernel(self, plan: Plan, given: Seam, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import gather, project

        given = base.dense(plan, given)
        mixed = None if given.branch is None else outs[5]
        terms = project.Terms(given.x, given.weight, given.h_res, given.h_post, given.branch)
        partial_sums = project.partial_sums(plan, terms, mixed)
        streams = given if mixed is None else given._replace(x=mixed)
        gather.forward(plan, streams, partial_sums, outs, _mhc.decode(self.key), self.eps)

    def backward(self, back: Backward[Seam]) -> Gradients:
        given, (h_pre, statistics, *mixed) = back.saved, back.residuals
        line, pre_grad, post_grad, res_grad, _, *later = back.grads
        x, line = (mixed or [given.x])[0].contiguous(), line.contiguous()
        gather = h_pre if given.gather is None else given.gather
        if given.gain is None:
            (gather_grad,), factors = one_pass("line_dots", x=x, line=line), None
        else:
            gather_grad, factors = operators.kernel(NormBackward(self.eps), NormGradient(x, gather, given.gain, line))
        mapping_grads = pre_grad + gather_grad if given.gather is None else pre_grad, post_grad, res_grad
        statistics_grad, alpha, bias = self.mappings.gradients(statistics, given.alpha, given.bias, mapping_grads)

        streams_grad = later[0] if later else torch.zeros_like(x)  # In an export, autograd adds that of a view.
        terms = ProjectionGradient(x, given.weight, statistics_grad, streams_grad, line, gather).across(given, factors)
        return {**project_backward(terms, back.needed), "alpha": alpha, "bias": bias, "gather": gather_grad}


@dataclass(frozen=True)
class Advance(Enter):
    name = "mhc_advance"
    saves_results = (1, 4, 5)
    views = Op.views

    def portable(self, given: Seam) -> Tensors:
        (mixed,) = Combine().portable(Mixed(given.x, given.h_res, given.h_post, given.branch))
        return super().portable(given._replace(x=mixed))

    def outputs(self, given: Seam) -> list[torch.Tensor]:
        return [*super().outputs(given), base.like(given.x)]
