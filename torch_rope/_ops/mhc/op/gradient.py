"""The two passes over the streams that a backward pass takes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs._ops.mhc_operands import ProjectionGradient
from torch_rope._ops.mhc.op import base
from torch_rope._runtime import operators
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Gradients, Op, Tensors


class NormGradient(NamedTuple):
    x: torch.Tensor
    gather: torch.Tensor
    gain: torch.Tensor
    grad: torch.Tensor  # of the layer's input


@dataclass(frozen=True)
class NormBackward(Op[NormGradient]):
    """Gives the gradient of `gather`, and two factors for each token: `scale` and `slope`.

    The gradient of the gathered streams is never stored. It is `scale * gain * grad - slope * gathered`.
    """

    name, takes = "mhc_norm_backward", NormGradient
    eps: float

    def outputs(self, given: NormGradient) -> list[torch.Tensor]:
        return [base.like(given.gather), given.gather.new_empty((*given.gather.shape[:-1], 2))]

    def kernel(self, plan: Plan, given: NormGradient, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import gather

        gather.norm_backward(plan, base.dense(plan, given), outs, self.eps)


class Found(NamedTuple):
    """The gradients, by the names of a `Seam`."""

    x: Any = None
    weight: Any = None
    gain: Any = None
    h_res: Any = None
    h_post: Any = None
    branch: Any = None


@dataclass(frozen=True)
class _ProjectBackward(Op[ProjectionGradient]):
    name, takes = "mhc_project_backward", ProjectionGradient
    weight_grad: bool = True

    def wanted(self, given: ProjectionGradient) -> dict[str, torch.Tensor]:
        """The operands that get a gradient."""
        weight = given.weight if self.weight_grad else None
        every = Found(given.x, weight, given.gain, given.earlier_res, given.earlier_post, given.branch)
        return {name: tensor for name, tensor in every._asdict().items() if tensor is not None}

    def outputs(self, given: ProjectionGradient) -> list[torch.Tensor]:
        return [base.like(tensor) for tensor in self.wanted(given).values()]

    def kernel(self, plan: Plan, given: ProjectionGradient, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import project_backward

        found = Found(**dict(zip(self.wanted(given), outs, strict=True)))
        project_backward.run(plan, base.dense(plan, given), found)


def project_backward(given: ProjectionGradient, needed: frozenset[str]) -> Gradients:
    op = _ProjectBackward("weight" in needed)
    return dict(zip(op.wanted(given), operators.kernel(op, given), strict=True))
