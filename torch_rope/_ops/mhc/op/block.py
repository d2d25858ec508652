"""The two halves of `hyper_connect`, on either side of its layer.

The mixed streams belong to the first half, but only the second computes them. The first returns their anchor: zeros
that take no memory, through which their gradient comes back. So one kernel can write the whole gradient of the streams.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shared_specs._backends import Obstacle
from torch_rope._ops.mhc.op import base
from torch_rope._ops.mhc.op.coefficients import Mappings, MappingsBackward, Project, ProjectBackward
from torch_rope._ops.mhc.op.mixing import Aggregate, Combine, Pass, weighted
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import op as _fusion
from torch_rope._runtime.op import Anchor


@dataclass(frozen=True)
class Open(_fusion.Step):
    """Takes `x`, the weight, `alpha` and `bias`.

    Gives the layer's input, `h_post` and the anchor, and as residuals `h_res`, `h_pre` and the statistics.
    """

    name = "mhc_open"
    residuals = 3
    key: str
    streams: int

    @property
    def _mappings(self) -> Mappings:
        return Mappings(self.key, self.streams)

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        x, weight, *parameters = tensors
        (statistics,) = Project().portable(x, weight)
        h_pre, h_post, h_res = self._mappings.portable(statistics, *parameters)
        anchor = Anchor().portable(weighted(*base.widened(x, h_res)))[0].to(x.dtype)
        return *Aggregate().portable(x, h_pre), h_post, anchor, h_res.detach(), h_pre.detach(), statistics.detach()

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        return Project().obstacle(*tensors[:2]) or self._mappings.obstacle(*tensors[2:])

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        x, (statistics,) = tensors[0], Project().outputs(*tensors[:2])
        h_pre, h_post, h_res = self._mappings.outputs(statistics)
        return [*Aggregate().outputs(x, h_pre), h_post, *Anchor().outputs(x), h_res, h_pre, statistics]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        x, (gathered, h_post, anchor, h_res, h_pre, statistics) = tensors[0].contiguous(), outs
        Project().launch([x, tensors[1]], [statistics])
        self._mappings.launch([statistics, *tensors[2:]], [h_pre, h_post, h_res])
        Aggregate().launch([x, h_pre], [gathered])
        Anchor().launch([x], [anchor])

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        x, weight, alpha, bias, h_res, h_pre, statistics = saved
        x, line, post_grad, mixed = (each.contiguous() for each in (x, *grads))
        pre_grad, res_grad = Pass("x line other", "line_dots other_dots")(x, line, mixed)
        by_mappings = MappingsBackward(self.key, self.streams)(statistics, alpha, bias, pre_grad, post_grad, res_grad)
        grads = ProjectBackward(needed[1])(x, weight, by_mappings[0], mixed, line, h_pre, h_res)
        return grads[0], grads[1] if needed[1] else None, *by_mappings[1:]


@dataclass(frozen=True)
class Close(_fusion.Step):
    """Takes the anchor, and then what `Combine` does, with `x` and `h_res` detached."""

    name = "mhc_close"

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        return [Combine().portable(*tensors[1:])[0] + tensors[0]]

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        return Combine().obstacle(*tensors[1:])

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return Combine().outputs(*tensors[1:])

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        Combine().launch(tensors[1:], outs)

    def unsaved(self) -> int:
        return 3

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        grad = grads[0].contiguous()
        return grad, None, None, *Pass("x gather line", "line_dots gathered")(grad, *saved)
