"""The norm and the rotation as one op, and its backward pass as another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._rotation import decode
from torch_rope._ops.qk_norm import config
from torch_rope._ops.rotate.op import rotation_obstacle
from torch_rope._ops.rotate.portable import rotate
from torch_rope._runtime import operators
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Given, Gradients, Labels, Op, Tensors
from torch_rope._runtime.sources import Sources


class Normalised(NamedTuple):
    x: Tensors
    weight: Tensors
    sources: Sources


class _WithGradients(NamedTuple):
    grad: Tensors
    x: Tensors
    weight: Tensors
    sources: Sources


@dataclass(frozen=True)
class _Norm(Op[Given]):
    key: str
    layout: str
    count: int
    eps: float
    zero_centered: bool

    def _operands(self, tensors: Sequence[Any]) -> Normalised:
        x, weight = tensors[: self.count], tensors[self.count : 2 * self.count]
        return Normalised(x, weight, Sources.of(tensors[2 * self.count :], self.key))


class RmsNorm(_Norm[Normalised]):
    name = "rms_norm"

    def operands(self, tensors: Sequence[Any]) -> Normalised:
        return self._operands(tensors)

    def labels(self, given: Normalised) -> Labels:
        dims = _layouts.labels(self.layout)
        return {"x": dims, "sources": given.sources.labels(self.layout, self.key)}, [dims] * self.count

    def portable(self, given: Normalised) -> Tensors:
        normalised = []
        for x, weight in zip(given.x, given.weight, strict=True):
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            gain = weight.to(wide.dtype) + 1 if self.zero_centered else weight.to(wide.dtype)
            normalised.append(wide / torch.sqrt(wide.square().mean(-1, keepdim=True) + self.eps) * gain)
        rotated = rotate(normalised, given.sources, self.key, self.layout)
        return [out.to(x.dtype) for out, x in zip(rotated, given.x, strict=True)]

    def obstacle(self, given: Normalised) -> Obstacle | None:
        if max(x.shape[-1] for x in given.x) > config.MAX_WIDTH:
            return Obstacle(f"the kernel normalises heads of at most {config.MAX_WIDTH} channels")
        return rotation_obstacle(given.x, given.sources, self.key)

    def outputs(self, given: Normalised) -> list[torch.Tensor]:
        return [torch.empty_like(x) for x in given.x]

    def kernel(self, plan: Plan, given: Normalised, outs: Tensors) -> None:
        from torch_rope._ops.qk_norm import kernel

        kernel.forward(plan, given, outs, self)

    def backward(self, back: Backward[Normalised]) -> Gradients:
        op = _RmsNormBackward(decode(self.key).transposed.key, self.layout, self.count, self.eps, self.zero_centered)
        grads = operators.kernel(op, _WithGradients(back.grads, *back.saved))
        return {"x": grads[: self.count], "weight": grads[self.count :]}


class _RmsNormBackward(_Norm[_WithGradients]):
    """`key` is the transposed rotation's."""

    name = "rms_norm_backward"

    def operands(self, tensors: Sequence[Any]) -> _WithGradients:
        return _WithGradients(tensors[: self.count], *self._operands(tensors[self.count :]))

    def outputs(self, given: _WithGradients) -> list[torch.Tensor]:
        return [*map(torch.empty_like, given.x), *[weight.new_empty(weight.shape) for weight in given.weight]]

    def kernel(self, plan: Plan, given: _WithGradients, outs: Tensors) -> None:
        from torch_rope._ops.qk_norm import kernel

        kernel.backward(plan, given, outs[: self.count], outs[self.count :], self)
