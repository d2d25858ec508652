"""Gathering the streams into a layer's input, and mixing its output back in."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shared_specs._backends import Obstacle
from torch_rope._ops.mhc.op import base
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import op as _fusion


@dataclass(frozen=True)
class Pass(_fusion.Step):
    """One pass over the streams `x`. It takes the tensors that `given` names, and makes those that `wanted` names:

        mixed[i] = sum_j matrix[j, i] x[j] + spread[i] (line + bias)      other_dots[j, i] = <x[j], other[i]>
        gathered = sum_j gather[j] x[j]                                   line_dots[j] = <x[j], line + bias>

    `flipped` transposes `matrix` and `other_dots`. The dots are float32, and `gathered` has the dtype of any `line`.
    """

    name = "mhc_pass"
    given: str
    wanted: str
    flipped: bool = False

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        named, x = dict(zip(self.given.split(), tensors, strict=True)), tensors[0]
        kinds = {
            "mixed": (x.shape, x.dtype),
            "gathered": ((*x.shape[:-2], x.shape[-1]), named.get("line", x).dtype),
            "line_dots": (x.shape[:-1], torch.float32),
            "other_dots": ((*x.shape[:-1], x.shape[-2]), torch.float32),
        }
        return [x.new_empty(kinds[name][0], dtype=kinds[name][1]) for name in self.wanted.split()]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import streams

        base.run(streams.plan, tensors, outs, self.given, self.wanted, self.flipped)


def weighted(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`out[i] = sum_j weights[j, i] x[j]`, without a matrix product, whose precision is a global setting."""
    terms = (weights[..., j, :, None] * x[..., j, None, :] for j in range(x.shape[-2]))
    return functools.reduce(torch.add, terms)


class _OnePass(_fusion.Step):
    name = "mhc_one_pass"

    def _pass(self, tensors: Tensors) -> Pass:
        raise NotImplementedError

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        return base.obstacle(tensors, tensors[0].shape[-2])

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self._pass(tensors).outputs(*tensors)

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        self._pass(tensors).launch(tensors, outs)


@dataclass(frozen=True)
class Aggregate(_OnePass):
    """Takes `x` and `h_pre`."""

    name = "mhc_aggregate"

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        x, h_pre = base.widened(*tensors)
        return [weighted(x, h_pre[..., None]).squeeze(-2).to(tensors[0].dtype)]

    def _pass(self, tensors: Tensors) -> Pass:
        return Pass("x gather", "gathered")

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        x_grad, dots = Pass("x spread line", "mixed line_dots")(*saved, *grads)
        return x_grad, dots.to(saved[1].dtype)


@dataclass(frozen=True)
class Combine(_OnePass):
    """Takes `x`, `h_res`, `h_post`, the branch and perhaps its bias."""

    name = "mhc_combine"

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        x, h_res, h_post, *line = base.widened(*tensors)
        branch = functools.reduce(torch.add, line)
        return [(weighted(x, h_res) + h_post[..., None] * branch[..., None, :]).to(tensors[0].dtype)]

    def _pass(self, tensors: Tensors) -> Pass:
        return Pass("x matrix spread line" + " bias" * (len(tensors) - 4), "mixed")

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        given = "x other matrix gather line" + " bias" * (len(saved) - 4)
        found = Pass(given, "mixed other_dots line_dots gathered", flipped=True)(*grads, *saved)
        found = [*found, *(_TokenSum()(found[-1]) if len(saved) > 4 else ())]
        return [grad.to(tensor.dtype) for grad, tensor in zip(found, saved, strict=True)]


@dataclass(frozen=True)
class _TokenSum(_fusion.Step):
    name = "mhc_token_sum"

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [tensors[0].new_empty(tensors[0].shape[-1], dtype=torch.float32)]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        base.add_up([tensors[0].reshape(-1, len(outs[0]))], outs)
