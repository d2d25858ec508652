"""`Enter` and `Combine` for `hyper_connect`, whose caller never sees the carry. That saves the backward pass a write.

The mixed streams belong to the first half, but only the second computes them. The first returns their anchor: zeros
that take no memory, through which their gradient comes back. So one kernel can write the whole gradient of the streams.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs._backends import Obstacle
from shared_specs._ops.mhc_operands import ProjectionGradient, Seam
from torch_rope._ops.anchor import op as anchor
from torch_rope._ops.mhc.op import base
from torch_rope._ops.mhc.op.gradient import project_backward
from torch_rope._ops.mhc.op.mixing import Combine, Mixed, OnePass, Pass, one_pass, weighted
from torch_rope._ops.mhc.op.seam import Enter
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Op, Tensors


@dataclass(frozen=True)
class Open(Op[Seam]):
    """Gives the layer's input, `h_post` and the anchor, and as residuals `h_res`, `h_pre` and the statistics."""

    name, takes, residuals = "mhc_open", Seam, 3
    key: str
    streams: int

    @property
    def _enter(self) -> Enter:
        return Enter(self.key, self.streams, eps=0.0)

    def labels(self, given: Seam) -> Labels:
        return base.labels(given, given.x.ndim - 2, "line", "h_post", "anchor", "h_res", "h_pre", "statistics")

    def portable(self, given: Seam) -> Tensors:
        line, h_pre, h_post, h_res, statistics, _ = self._enter.portable(given)
        zeros = anchor.zeros_like(weighted(*base.widened(given.x, h_res)))
        return line, h_post, zeros.to(given.x.dtype), h_res.detach(), h_pre.detach(), statistics.detach()

    def obstacle(self, given: Seam) -> Obstacle | None:
        return self._enter.obstacle(given)

    def outputs(self, given: Seam) -> list[torch.Tensor]:
        line, h_pre, h_post, h_res, statistics = self._enter.outputs(given)
        return [line, h_post, anchor.empty(given.x, given.x.shape), h_res, h_pre, statistics]

    def kernel(self, plan: Plan, given: Seam, outs: Tensors) -> None:
        line, h_post, zeros, h_res, h_pre, statistics = outs
        self._enter.kernel(plan, given, [line, h_pre, h_post, h_res, statistics])
        anchor.fill(plan, zeros)

    def backward(self, back: Backward[Seam]) -> Gradients:
        given, (h_res, h_pre, statistics) = back.saved, back.residuals
        x, line, post_grad, mixed = (each.contiguous() for each in (given.x, *back.grads))
        pre_grad, res_grad = one_pass("line_dots other_dots", x=x, line=line, other=mixed)
        grads = pre_grad, post_grad, res_grad
        statistics_grad, alpha, bias = self._enter.mappings.gradients(statistics, given.alpha, given.bias, grads)
        terms = ProjectionGradient(x, given.weight, statistics_grad, mixed, line, h_pre, h_res)
        return {**project_backward(terms, back.needed), "alpha": alpha, "bias": bias}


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
class Close(OnePass):
    name, takes, saves = "mhc_close", Closing, ("h_post", "branch")

    def labels(self, given: Closing) -> Labels:
        return base.labels(given, given.x.ndim - 2, "mixed")

    def portable(self, given: Closing) -> Tensors:
        return [Combine().portable(given.mixed)[0] + given.anchor]

    def as_pass(self, given: Closing) -> tuple[Pass, Any]:
        return Combine().as_pass(given.mixed)

    def backward(self, back: Backward[Closing]) -> Gradients:
        grad = back.grads[0].contiguous()
        h_post, branch = one_pass("line_dots gathered", x=grad, gather=back.saved.h_post, line=back.saved.branch)
        return {"anchor": grad, "h_post": h_post, "branch": branch}
