"""The split of a packed QKV as one op."""

from dataclasses import dataclass

import torch

from shared_specs import _layouts, _members
from shared_specs._backends import Obstacle
from torch_rope._ops.heads import packing
from torch_rope._ops.heads.op import Finish, Unfinished
from torch_rope._runtime.op import Backward, Gradients, Labels, Tensors


@dataclass(frozen=True)
class Split(Finish):
    """Its results are the members that take a step, and then views of the others."""

    name = "qkv_split"
    splits_heads: bool  # whether a mesh may, by giving each rank whole groups

    @property
    def saves(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return None if any(member.needs_source for member in self.members) else ("sources",)

    def labels(self, given: Unfinished) -> Labels:
        dims = _layouts.labels(self.layout)
        heads = "h" if self.splits_heads else "."
        operands = {"x": dims.replace("h", "")[:-1] + heads, "sources": given.sources.labels(self.layout, self.key)}
        return operands, [dims.replace("h", heads)] * len(self.members)

    def uses_kernel(self, given: Unfinished, backend: str) -> bool:
        """Views need none."""
        return any(member.has_steps for member in self.members) and super().uses_kernel(given, backend)

    def portable(self, given: Unfinished) -> Tensors:
        outs = super().portable(given._replace(x=packing.cut(self.members, given.x, self.layout)))
        return *_members.with_steps(self.members, outs), *_members.without_steps(self.members, outs)

    def _shapes(self, packed: torch.Tensor) -> list[tuple[int, ...]]:
        return [packing.heads_shape(member, packed.shape, self.layout) for member in self.members]

    def obstacle(self, given: Unfinished) -> Obstacle | None:
        return self._obstacle(given, self._shapes(given.x))

    def outputs(self, given: Unfinished) -> list[torch.Tensor]:
        shapes = _members.with_steps(self.members, self._shapes(given.x))
        return [packing.empty_heads(given.x, shape, self.layout) for shape in shapes]

    def views(self, given: Unfinished) -> Tensors:
        return [packing.view(member, given.x, self.layout) for member in self.members if not member.has_steps]

    def backward(self, back: Backward[Unfinished]) -> Gradients:
        grads = list(back.grads)
        if len(grads) < len(self.members):  # Autograd adds the gradients of the views.
            shape = packing.packed_shape(_members.with_steps(self.members, self.members), grads[0], self.layout)
            for member in _members.without_steps(self.members, self.members):
                grads.append(grads[0].new_zeros(packing.heads_shape(member, shape, self.layout)))
        packed, *weights = self.gradients(_members.in_order(self.members, grads), *back.saved)
        return {"x": packed, "weight": weights}
