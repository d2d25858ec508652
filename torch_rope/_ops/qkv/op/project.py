"""The QKV product and its split as one op. Its backward pass is the split's, and then torch's own products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs import _layouts, _members
from shared_specs._backends import Obstacle
from shared_specs._ops import gemm as gemm_rules
from shared_specs._ops import packing as packing_rules
from shared_specs._ops import qkv as qkv_rules
from shared_specs._rotation import decode
from torch_rope._ops.heads import packing
from torch_rope._ops.heads.op import Finish, OnHeads, Unfinished, Weights
from torch_rope._ops.qkv.op.split import Split
from torch_rope._ops.rotate.op import Rotate, Rotated, rotation_obstacle
from torch_rope._runtime import backends, compat, dispatch
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Tensors
from torch_rope._runtime.sources import Sources

_LEAST_DEPTH_TO_KEEP = 2048  # Below it, storing q and k twice costs as much as a pass of their own.


class Factors(NamedTuple):
    x: torch.Tensor
    weight: Tensors  # one that has the members' windows, or one for each member
    bias: Tensors  # as many, or none
    gain: Weights
    sources: Sources


@dataclass(frozen=True)
class Project(OnHeads[Factors]):
    name, takes = "qkv_project", Factors
    splits_heads: bool  # whether a mesh may
    keeps: bool  # whether the kernel also stores, from before their steps, the members whose gradient needs that

    @property
    def residuals(self) -> int:  # type: ignore[override]
        return sum(member.needs_source for member in self.members) if self.keeps else 0

    @property
    def _is_packed(self) -> bool:
        return self.members[0].window is not None

    def labels(self, given: Factors) -> Labels:
        dims = _layouts.labels(self.layout)
        heads = "h" if self.splits_heads else "."
        sources = given.sources.labels(self.layout, self.key)
        operands = {"x": dims.replace("h", ""), "weight": heads + ".", "bias": heads, "sources": sources}
        return operands, [dims.replace("h", heads)] * len(self.members)

    def uses_kernel(self, given: Factors, backend: str) -> bool:
        if backend == "auto":
            sizes = math.prod(given.x.shape[:-1]), given.x.shape[-1], sum([len(each) for each in given.weight])
            # An export serves every length, and so cannot choose by it.
            tokens, depth, columns = compat.examples(sizes) if torch.compiler.is_exporting() else sizes
            if not backends.is_hopper(given.x.device) or (self.keeps and depth < _LEAST_DEPTH_TO_KEEP):
                return False
            if not gemm_rules.repays(tokens, depth, columns, backends.processors(given.x.device), self.keeps):
                return False
        return super().uses_kernel(given, backend)

    def obstacle(self, given: Factors) -> Obstacle | None:
        found = qkv_rules.fusion_obstacle(given.x, self.members, decode(self.key))
        return (
            found
            or rotation_obstacle([given.x], given.sources, self.key)
            or backends.capability_obstacle(given.x.device, 9)
        )

    def _products(self, given: Factors) -> Any:
        """The packed one, or each member's heads."""
        biases: Weights = given.bias or [None] * len(given.weight)
        products = [torch.nn.functional.linear(given.x, *each) for each in zip(given.weight, biases, strict=True)]
        if self._is_packed:
            return products[0]
        return [packing.as_heads(x, each.width, self.layout) for x, each in zip(products, self.members, strict=True)]

    def portable(self, given: Factors) -> Tensors:
        return self.fallback(given, backends.PORTABLE)

    def fallback(self, given: Factors, backend: str) -> Tensors:
        members, x = self.members, self._products(given)
        if self._is_packed:
            split = Split(self.key, self.layout, members, self.splits_heads)
            return _members.in_order(members, dispatch.run(split, Unfinished(x, given.gain, given.sources), backend))
        xs = _members.with_steps(members, x)
        if not xs:
            outs: Tensors = []
        elif _members.at_most_rotate(members):
            outs = dispatch.run(Rotate(self.key, self.layout), Rotated(xs, given.sources), backend)
        else:
            op = Finish(self.key, self.layout, _members.with_steps(members, members))
            outs = dispatch.run(op, Unfinished(xs, _members.with_steps(members, given.gain), given.sources), backend)
        return _members.in_order(members, [*outs, *_members.without_steps(members, x)])

    def outputs(self, given: Factors) -> list[torch.Tensor]:
        weights = [*given.weight] * len(self.members) if self._is_packed else given.weight
        shapes = [
            packing.heads_shape(member, (*given.x.shape[:-1], weight.shape[0]), self.layout)
            for member, weight in zip(self.members, weights, strict=True)
        ]
        shapes += [shape for shape, each in zip(shapes, self.members, strict=True) if self.keeps and each.needs_source]
        return [packing.empty_heads(given.x, shape, self.layout) for shape in shapes]

    def _by_member(self, residuals: Tensors) -> Sequence[torch.Tensor | None]:
        rest = iter(residuals)
        return [next(rest, None) if member.needs_source else None for member in self.members]

    def kernel(self, plan: Plan, given: Factors, outs: Tensors) -> None:
        from torch_rope._ops.qkv import kernel

        outs, raws = outs[: len(self.members)], self._by_member(outs[len(self.members) :])
        kernel.launch(plan, self.members, given, outs, raws, decode(self.key), self.layout)

    def _with_windows(self, given: Factors) -> OnHeads[Any]:
        """For one packed gradient, with the counts of heads that this rank holds."""
        if self._is_packed:
            return self
        width: Any = self.members[0].width
        counts = [int(compat.constant(weight.shape[0])) // width for weight in given.weight]
        return OnHeads(self.key, self.layout, packing_rules.packed_members(self.members, counts, width))

    def backward(self, back: Backward[Factors]) -> Gradients:
        given, raw = back.saved, self._by_member(back.residuals)
        if not self.keeps and any(member.needs_source for member in self.members):  # It was traced without gradients.
            raw = self._products(given)
        packed, *gains = self._with_windows(given).gradients(back.grads, raw, given.gain, given.sources)
        x = given.x.flatten(0, -2)
        parts = packed.flatten(0, -2).split([len(each) for each in given.weight], 1)

        def x_gradient() -> torch.Tensor:
            total = parts[0] @ given.weight[0]
            for part, weight in zip(parts[1:], given.weight[1:], strict=True):
                total.addmm_(part, weight)
            return total.view(given.x.shape)

        gradients: dict[str, Any] = {
            "x": x_gradient,
            "weight": lambda: [part.T @ x for part in parts],
            "bias": lambda: [part.sum(0) for part in parts],
        }
        return {"gain": gains} | {name: find() for name, find in gradients.items() if name in back.needed}
