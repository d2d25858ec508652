"""Negative zeros, whose sum with any value is that value. They take no memory, and pass their gradient on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from shared_specs import _layouts
from torch_rope._runtime import compat
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Op, Tensors, is_tracked


class Single(NamedTuple):
    x: torch.Tensor


def zeros_like(x: torch.Tensor) -> torch.Tensor:
    """The portable form."""
    finite = torch.where(x.isfinite(), x, 0)
    return -(finite.detach() - finite)


def empty(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return like.new_empty_strided(shape, [0] * len(shape))


def fill(plan: Plan, anchor: torch.Tensor) -> None:
    plan.call(torch.Tensor.fill_, anchor[(slice(1),) * anchor.ndim], -0.0)


@dataclass(frozen=True)
class Anchor(Op[Any]):
    name, takes = "anchor", Single
    saves: ClassVar[tuple[str, ...] | None] = ()

    def labels(self, given: Any) -> Labels:
        dims = _layouts.leading_labels(given.x.ndim)
        return {"x": dims}, [dims]

    def uses_kernel(self, given: Any, backend: str) -> bool:
        """Its kernel is plain torch, and serves every backend."""
        return not compat.transforms_active()

    def portable(self, given: Any) -> Tensors:
        return [zeros_like(given.x)]

    def outputs(self, given: Any) -> list[torch.Tensor]:
        return [empty(given.x, given.x.shape)]

    def kernel(self, plan: Plan, given: Any, outs: Tensors) -> None:
        fill(plan, outs[0])

    def backward(self, back: Backward[Any]) -> Gradients:
        return {"x": back.grads}


def is_needed(*tensors: torch.Tensor) -> bool:
    return compat.transforms_active() or is_tracked(tensors)
