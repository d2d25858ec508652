"""From the streams to their statistics, and from those to the three mappings.

A token's statistics are its projection, and then its mean square.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shared_specs import _mhc
from shared_specs._backends import Obstacle
from torch_rope._ops.mhc.op import base
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import op as _fusion


@dataclass(frozen=True)
class Sinkhorn(_fusion.Step):
    name = "mhc_sinkhorn"
    key: str

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        spec = _mhc.decode(self.key)
        matrix = base.widened(*tensors)[0].softmax(-1) + spec.sinkhorn_eps
        for step in range(2 * spec.iterations - 1):
            matrix = matrix / (matrix.sum(step % 2 - 2, keepdim=True) + spec.sinkhorn_eps)
        return [matrix.to(tensors[0].dtype)]

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        return base.obstacle(tensors, tensors[0].shape[-1], self.key)

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [base.like(tensors[0])]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import sinkhorn

        base.run(sinkhorn.plan, tensors, outs, self.key)

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        return self(*saved, *grads)  # With a second tensor, the kernel runs backward.


@dataclass(frozen=True)
class Project(_fusion.Step):
    """Takes `x` and the weight."""

    name = "mhc_project"

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        x, weight = base.widened(tensors[0].flatten(-2), tensors[1])
        return [torch.cat([x @ weight.T, x.square().mean(-1, keepdim=True)], -1)]

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        if tensors[1].numel() >= 2**31:
            return Obstacle("the kernel needs a weight of under 2**31 elements")
        return base.obstacle(tensors, tensors[0].shape[-2])

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [tensors[0].new_empty((*tensors[0].shape[:-2], tensors[1].shape[0] + 1), dtype=torch.float32)]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import project

        x, weight = tensors[0].reshape(-1, 1, tensors[1].shape[1]), tensors[1]
        partials = project.partials(x, len(weight), _dispatch.processors(x.device))
        base.run(project.plan, [x, weight], [partials])
        base.add_up([partials], outs)

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        return ProjectBackward(needed[1])(*saved, *grads)


@dataclass(frozen=True)
class ProjectBackward(_fusion.Step):
    """Takes `x`, the weight and the statistics' gradient.

    If the gradients of the mixed and the gathered streams follow, with `h_pre` and `h_res`, it adds their shares too.
    """

    name = "mhc_project_backward"
    weight_grad: bool = True

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [base.like(tensor) for tensor in tensors[: 1 + self.weight_grad]]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import project

        weight, processors = tensors[1], _dispatch.processors(tensors[0].device)
        streams = tensors[0].reshape(-1, *tensors[0].shape[-2:])
        x = streams if len(tensors) > 3 else streams.reshape(-1, 1, weight.shape[1])
        apart = x.shape[1] > 4  # Then the weight's gradient does not fit in the registers beside that of x.
        if apart or not self.weight_grad:
            runs = project.backward_runs(x, len(weight), processors)
            base.run(project.plan_backward, [x, *tensors[1:]], outs[:1], runs, True, False)
            if not self.weight_grad:
                return
            x, tensors = streams.reshape(-1, 1, weight.shape[1]), tensors[:3]
        partials = weight.new_empty(
            (project.backward_runs(x, len(weight), processors), *weight.shape), dtype=torch.float32
        )
        base.run(project.plan_backward, [x, *tensors[1:]], [outs[0], partials], len(partials), not apart, True)
        base.add_up([partials], outs[1:])


def root_mean_square(statistics: torch.Tensor) -> torch.Tensor:
    """With a gradient of zero for an all-zero token."""
    square = statistics[..., -1:]
    return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt())


@dataclass(frozen=True)
class Mappings(_fusion.Step):
    """Takes the statistics, `alpha` and `bias`. Unless it `normalises`, `h_res` is left as logits."""

    name = "mhc_mappings"
    key: str
    streams: int
    normalises: bool = True

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        (statistics, alpha, bias), spec, n = base.widened(*tensors), _mhc.decode(self.key), self.streams
        inside = spec.eps_inside_root
        root = (statistics[..., -1:] + spec.norm_eps).sqrt() if inside else root_mean_square(statistics) + spec.norm_eps
        groups = zip(*(each.split([n, n, n * n], -1) for each in (statistics[..., :-1] / root, bias)), strict=True)
        pre, post, res = (alpha[group] * unit + offset for group, (unit, offset) in enumerate(groups))
        res = res.unflatten(-1, (n, n))
        res = Sinkhorn(self.key).portable(res)[0] if self.normalises else res
        return pre.sigmoid() + spec.pre_eps, post.sigmoid() * spec.post_scale, res if spec.transposed else res.mT

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        return base.obstacle(tensors, self.streams, self.key)

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [tensors[0].new_empty(*tensors[0].shape[:-1], *[self.streams] * count) for count in (1, 1, 2)]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import mappings

        base.run(mappings.plan, tensors, outs, self.key, self.streams, self.normalises)

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        return MappingsBackward(self.key, self.streams, self.normalises)(*saved, *grads)


class MappingsBackward(Mappings):
    """Also takes the mappings' gradients."""

    name = "mhc_mappings_backward"

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [base.like(tensor) for tensor in tensors[:3]]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import mappings

        partials = mappings.partials(tensors[0], self.streams)
        super().launch(tensors, [outs[0], *partials])
        base.add_up(partials, outs[1:])
