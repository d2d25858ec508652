"""The two halves of `hyper_connect`, on either side of its layer.

The mixed streams belong to the first half, but only the second computes them. The first returns their anchor: zeros
that take no memory, through which their gradient comes back. So one kernel can write the whole gradient of the streams.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from shared_specs._backends import Obstacle
from torch_rope._ops.anchor import op as anchor
from torch_rope._ops.mhc.op import base
from torch_rope._ops.mhc.op.coefficients import (
    Mappings,
    Project,
    Projected,
    ProjectionGradient,
    Statistics,
    project_backward,
)
from torch_rope._ops.mhc.op.mixing import Aggregate, Combine, Gathered, Mixed, one_pass, weighted
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Op, Tensors, flatten


class Opening(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    alpha: torch.Tensor
    bias: torch.Tensor


@dataclass(frozen=True)
class Open(Op[Opening]):
    """Gives the layer's input, `h_post` and the anchor, and as residuals `h_res`, `h_pre` and the statistics."""

    name, takes, residuals = "mhc_open", Opening, 3
    key: str
    streams: int

    @property
    def _mappings(self) -> Mappings:
        return Mappings(self.key, self.streams)

    def labels(self, given: Opening) -> Labels:
        return base.labels(given.x.ndim - 2, 1, 1, 2, 2, 1, 1, x=2)

    def portable(self, given: Opening) -> Tensors:
        x, weight, alpha, bias = given
        (statistics,) = Project().portable(Projected(x, weight))
        h_pre, h_post, h_res = self._mappings.portable(Statistics(statistics, alpha, bias))
        (gathered,), zeros = (
            Aggregate().portable(Gathered(x, h_pre)),
            anchor.zeros_like(weighted(*base.widened(x, h_res))),
        )
        return gathered, h_post, zeros.to(x.dtype), h_res.detach(), h_pre.detach(), statistics.detach()

    def obstacle(self, given: Opening) -> Obstacle | None:
        return Project().obstacle(Projected(given.x, given.weight)) or base.obstacle(given, self.streams, self.key)

    def outputs(self, given: Opening) -> list[torch.Tensor]:
        x, weight, alpha, bias = given
        (statistics,) = Project().outputs(Projected(x, weight))
        h_pre, h_post, h_res = self._mappings.outputs(Statistics(statistics, alpha, bias))
        return [*Aggregate().outputs(Gathered(x, h_pre)), h_post, anchor.empty(x, x.shape), h_res, h_pre, statistics]

    def kernel(self, plan: Plan, given: Opening, outs: Tensors) -> None:
        (x, weight, alpha, bias), (gathered, h_post, zeros, h_res, h_pre, statistics) = base.dense(plan, given), outs
        Project().kernel(plan, Projected(x, weight), [statistics])
        self._mappings.kernel(plan, Statistics(statistics, alpha, bias), [h_pre, h_post, h_res])
        Aggregate().kernel(plan, Gathered(x, h_pre), [gathered])
        anchor.fill(plan, zeros)

    def backward(self, back: Backward[Opening]) -> Gradients:
        (x, weight, alpha, bias), (h_res, h_pre, statistics) = back.saved, back.residuals
        x, line, post_grad, mixed = (each.contiguous() for each in (x, *back.grads))
        pre_grad, res_grad = one_pass("line_dots other_dots", x=x, line=line, other=mixed)
        grads = self._mappings.backward(
            Backward(Statistics(statistics, alpha, bias), (), (pre_grad, post_grad, res_grad), back.needed)
        )
        given = ProjectionGradient(x, weight, flatten(grads["statistics"])[0], mixed, line, h_pre, h_res)
        return {**project_backward(given, back.needed), "alpha": grads["alpha"], "bias": grads["bias"]}


class Closing(NamedTuple):
    """`x` and `h_res` are detached, since their gradients go by the anchor."""

    anchor: torch.Tensor
    x: torch.Tensor
    h_res: torch.Tensor
    h_post: torch.Tensor
    branch: torch.Tensor

    @property
    def mixed(self) -> Mixed:
        return Mixed(self.x, self.h_res, self.h_post, self.branch)


@dataclass(frozen=True)
class Close(Op[Closing]):
    name, takes, saves = "mhc_close", Closing, ("h_post", "branch")

    def labels(self, given: Closing) -> Labels:
        return base.labels(given.x.ndim - 2, 2, anchor=2, x=2, h_res=2, h_post=1, branch=1)

    def portable(self, given: Closing) -> Tensors:
        return [Combine().portable(given.mixed)[0] + given.anchor]

    def obstacle(self, given: Closing) -> Obstacle | None:
        return Combine().obstacle(given.mixed)

    def outputs(self, given: Closing) -> list[torch.Tensor]:
        return Combine().outputs(given.mixed)

    def kernel(self, plan: Plan, given: Closing, outs: Tensors) -> None:
        Combine().kernel(plan, given.mixed, outs)

    def backward(self, back: Backward[Closing]) -> Gradients:
        grad = back.grads[0].contiguous()
        h_post, branch = one_pass("line_dots gathered", x=grad, gather=back.saved.h_post, line=back.saved.branch)
        return {"anchor": grad, "h_post": h_post, "branch": branch}
