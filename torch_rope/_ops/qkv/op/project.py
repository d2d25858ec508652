"""The QKV product and its split as one op. Its backward pass is the split's, and then torch's own products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shared_specs import _layouts, _members
from shared_specs._backends import Obstacle
from shared_specs._members import Member, Members
from shared_specs._ops import packing as packing_rules
from shared_specs._rotation import decode
from torch_rope._ops.heads import packing
from torch_rope._ops.heads.op import Finish, OnHeads, Unfinished, Weights
from torch_rope._ops.product import choice
from torch_rope._ops.product.choice import Factors
from torch_rope._ops.qkv.op.split import Split
from torch_rope._ops.rotate.op import Rotate, Rotated, rotation_obstacle
from torch_rope._runtime import backends, compat, dispatch
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Tensors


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

    @property
    def block(self) -> int:
        """The rows of a weight that a mesh must not split."""
        first: Any = self.members[0]
        return int(first.group_channels if self._is_packed else first.width)

    def labels(self, given: Factors) -> Labels:
        dims = _layouts.labels(self.layout)
        heads = "h" if self.splits_heads else "."
        sources = given.sources.labels(self.layout, self.key)
        operands = {"x": dims.replace("h", ""), "weight": heads + ".", "bias": heads, "sources": sources}
        return operands, [dims.replace("h", heads)] * len(self.members)

    def uses_kernel(self, given: Factors, backend: str) -> bool:
        fuses = choice.fuses(given, self._with_windows(given), decode(self.key), backend)
        return fuses and super().uses_kernel(given, backend)

    def obstacle(self, given: Factors) -> Obstacle | None:
        return rotation_obstacle([given.x], given.sources, self.key)

    def _with_windows(self, given: Factors) -> Members:
        """In the weights side by side, with the counts of heads that this rank holds."""
        if self._is_packed:
            return self.members
        width: Any = self.members[0].width
        counts = [int(compat.constant(weight.shape[0])) // width for weight in given.weight]
        return packing_rules.packed_members(self.members, counts, width)

    def _products(self, given: Factors) -> Tensors:
        biases: Weights = given.bias or [None] * len(given.weight)
        x = given.x.contiguous()  # Otherwise torch rounds the product before it adds the bias.
        return [torch.nn.functional.linear(x, *each) for each in zip(given.weight, biases, strict=True)]

    def portable(self, given: Factors) -> Tensors:
        return self.fallback(given, backends.PORTABLE)

    def fallback(self, given: Factors, backend: str) -> Tensors:
        members, products = self.members, self._products(given)
        if self._is_packed:
            split = Split(self.key, self.layout, members, self.splits_heads)
            outs = dispatch.run(split, Unfinished(products[0], given.gain, given.sources), backend)
            return _members.in_order(members, outs)
        x = [packing.as_heads(each, members[0].width, self.layout) for each in products]
        xs = _members.with_steps(members, x)
        if not xs:
            outs = []
        elif _members.at_most_rotate(members):
            outs = dispatch.run(Rotate(self.key, self.layout), Rotated(xs, given.sources), backend)
        else:
            op = Finish(self.key, self.layout, _members.with_steps(members, members))
            outs = dispatch.run(op, Unfinished(xs, _members.with_steps(members, given.gain), given.sources), backend)
        return _members.in_order(members, [*outs, *_members.without_steps(members, x)])

    def outputs(self, given: Factors) -> list[torch.Tensor]:
        flat = *given.x.shape[:-1], sum([weight.shape[0] for weight in given.weight])
        shapes = [packing.heads_shape(member, flat, self.layout) for member in self._with_windows(given)]
        shapes += [shape for shape, each in zip(shapes, self.members, strict=True) if self.keeps and each.needs_source]
        return [packing.empty_heads(given.x, shape, self.layout) for shape in shapes]

    def _by_member(self, residuals: Tensors) -> Sequence[torch.Tensor | None]:
        rest = iter(residuals)
        return [next(rest, None) if member.needs_source else None for member in self.members]

    def kernel(self, plan: Plan, given: Factors, outs: Tensors) -> None:
        from torch_rope._ops.heads import kernel

        members, rotation = self._with_windows(given), decode(self.key)
        raws = self._by_member(outs[len(members) :])
        if choice.plan_fused(plan, members, given, list(zip(outs, raws, strict=False)), rotation, self.layout):
            return
        kept = [Member(each.window, each.width) for each, raw in zip(members, raws, strict=True) if raw is not None]
        members = tuple(each.changed(is_copied=not each.has_steps or each.is_copied) for each in (*members, *kept))
        unfinished = Unfinished(choice.plan_vendors(plan, given), [*given.gain, *[None] * len(kept)], given.sources)
        kernel.forward(plan, members, unfinished, outs, rotation, self.layout)

    def backward(self, back: Backward[Factors]) -> Gradients:
        given = back.saved
        raw: Any = self._by_member(back.residuals)
        if not self.keeps and any(member.needs_source for member in self.members):  # It was traced without gradients.
            raw = torch.cat(list(self._products(given)), -1)
        on_heads: OnHeads[Any] = OnHeads(self.key, self.layout, self._with_windows(given))
        packed, *gains = on_heads.gradients(back.grads, raw, given.gain, given.sources)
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
