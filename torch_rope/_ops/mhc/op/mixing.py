"""Gathering the streams into a layer's input, and mixing its output back in."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs._backends import Obstacle
from torch_rope._ops.anchor.op import Single
from torch_rope._ops.mhc.op import base
from torch_rope._runtime import operators
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Op, Tensors, flatten, owners


class _Terms(NamedTuple):
    x: torch.Tensor
    other: torch.Tensor | None = None
    matrix: torch.Tensor | None = None
    gather: torch.Tensor | None = None
    spread: torch.Tensor | None = None
    line: torch.Tensor | None = None
    bias: torch.Tensor | None = None


class _Sums(NamedTuple):
    mixed: Any = None
    gathered: Any = None
    line_dots: Any = None
    other_dots: Any = None


@dataclass(frozen=True)
class Pass(Op[_Terms]):
    """One pass over the streams `x`. From the terms that it is given, it makes the sums that `wanted` names:

        mixed[i] = sum_j matrix[j, i] x[j] + spread[i] (line + bias)      other_dots[j, i] = <x[j], other[i]>
        gathered = sum_j gather[j] x[j]                                   line_dots[j] = <x[j], line + bias>

    `flipped` transposes `matrix` and `other_dots`. The dots are float32, and `gathered` has the dtype of any `line`.
    """

    name, takes = "mhc_pass", _Terms
    wanted: str
    flipped: bool = False

    def outputs(self, given: _Terms) -> list[torch.Tensor]:
        x = given.x
        kinds = {
            "mixed": (x.shape, x.dtype),
            "gathered": ((*x.shape[:-2], x.shape[-1]), (x if given.line is None else given.line).dtype),
            "line_dots": (x.shape[:-1], torch.float32),
            "other_dots": ((*x.shape[:-1], x.shape[-2]), torch.float32),
        }
        return [x.new_empty(kinds[name][0], dtype=kinds[name][1]) for name in self.wanted.split()]

    def kernel(self, plan: Plan, given: _Terms, outs: Tensors) -> None:
        from torch_rope._ops.mhc.kernel import streams

        sums = _Sums(**dict(zip(self.wanted.split(), outs, strict=True)))
        streams.launch(plan, base.dense(plan, given), sums, self.flipped)


def one_pass(wanted: str, flipped: bool = False, **tensors: Any) -> Tensors:
    return operators.kernel(Pass(wanted, flipped), _Terms(**tensors))


def weighted(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`out[i] = sum_j weights[j, i] x[j]`, without a matrix product, whose precision is a global setting."""
    terms = (weights[..., j, :, None] * x[..., j, None, :] for j in range(x.shape[-2]))
    return functools.reduce(torch.add, terms)


class OnePass(Op[Any]):
    """An op whose kernel is that of a `Pass`."""

    def as_pass(self, given: Any) -> tuple[Pass, _Terms]:
        raise NotImplementedError

    def obstacle(self, given: Any) -> Obstacle | None:
        return base.obstacle(given, given.x.shape[-2])

    def outputs(self, given: Any) -> list[torch.Tensor]:
        op, terms = self.as_pass(given)
        return op.outputs(terms)

    def kernel(self, plan: Plan, given: Any, outs: Tensors) -> None:
        op, terms = self.as_pass(given)
        op.kernel(plan, terms, outs)


class Gathered(NamedTuple):
    x: torch.Tensor
    h_pre: torch.Tensor


@dataclass(frozen=True)
class Aggregate(OnePass):
    name, takes = "mhc_aggregate", Gathered

    def labels(self, given: Gathered) -> Labels:
        return base.labels(given, given.x.ndim - 2, "line")

    def portable(self, given: Gathered) -> Tensors:
        x, h_pre = base.widened(*given)
        return [weighted(x, h_pre[..., None]).squeeze(-2).to(given.x.dtype)]

    def as_pass(self, given: Gathered) -> tuple[Pass, _Terms]:
        return Pass("gathered"), _Terms(given.x, gather=given.h_pre)

    def backward(self, back: Backward[Gathered]) -> Gradients:
        x_grad, dots = one_pass("mixed line_dots", x=back.saved.x, spread=back.saved.h_pre, line=back.grads[0])
        return {"x": x_grad, "h_pre": dots.to(back.saved.h_pre.dtype)}


class Mixed(NamedTuple):
    x: torch.Tensor
    h_res: torch.Tensor
    h_post: torch.Tensor
    branch: torch.Tensor
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class Combine(OnePass):
    name, takes = "mhc_combine", Mixed

    def labels(self, given: Mixed) -> Labels:
        return base.labels(given, given.x.ndim - 2, "mixed")

    def portable(self, given: Mixed) -> Tensors:
        x, h_res, h_post, *line = base.widened(*flatten(given))
        branch = functools.reduce(torch.add, line)
        return [(weighted(x, h_res) + h_post[..., None] * branch[..., None, :]).to(given.x.dtype)]

    def as_pass(self, given: Mixed) -> tuple[Pass, _Terms]:
        terms = _Terms(given.x, matrix=given.h_res, spread=given.h_post, line=given.branch, bias=given.bias)
        return Pass("mixed"), terms

    def backward(self, back: Backward[Mixed]) -> Gradients:
        x, h_res, h_post, branch, bias = saved = back.saved
        terms = {"other": x, "matrix": h_res, "gather": h_post, "line": branch, "bias": bias}
        grads = one_pass("mixed other_dots line_dots gathered", flipped=True, x=back.grads[0], **terms)
        grads = grads if bias is None else [*grads, *operators.kernel(_TokenSum(), Single(grads[-1]))]
        return {
            name: grad.to(like.dtype) for name, grad, like in zip(owners(saved), grads, flatten(saved), strict=True)
        }


@dataclass(frozen=True)
class _TokenSum(Op[Single]):
    name, takes = "mhc_token_sum", Single

    def outputs(self, given: Single) -> list[torch.Tensor]:
        return [given.x.new_empty(given.x.shape[-1], dtype=torch.float32)]

    def kernel(self, plan: Plan, given: Single, outs: Tensors) -> None:
        from torch_rope._device import reduce

        reduce.add_up(plan, [base.dense(plan, given).x.view(-1, len(outs[0]))], outs)
