"""MLA's query as an op. Its backward pass is a rotation and torch's own products."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._members import Member, Members, Window
from shared_specs._rotation import decode
from torch_rope._ops.anchor import op as anchor
from torch_rope._ops.anchor.op import Anchor, Single
from torch_rope._ops.heads import packing
from torch_rope._ops.mxfp8.op import Quantize
from torch_rope._ops.product import choice
from torch_rope._ops.rotate.op import Rotate, Rotated, rotation_obstacle, tables_need_gradients
from torch_rope._runtime import backends, dispatch
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Op, Tensors
from torch_rope._runtime.sources import Sources


class Factors(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    sources: Sources


@dataclass(frozen=True)
class _Query(Op[Factors]):
    takes = Factors
    key: str
    layout: str
    width: int

    def _labels(self, given: Factors) -> Labels:
        dims, sources = _layouts.labels(self.layout), given.sources.labels(self.layout, self.key)
        return {"x": dims.replace("h", ""), "weight": "h.", "sources": sources}, [dims]

    def _shape(self, given: Factors) -> tuple[int, ...]:
        return _layouts.query_shape(given.x.shape, self.layout, given.weight.shape[0] // self.width, self.width)

    def _unfused(self, given: Factors, backend: str) -> torch.Tensor:
        query = packing.as_heads(torch.nn.functional.linear(given.x, given.weight), self.width, self.layout)
        rotated = Rotated([query], given.sources)
        return dispatch.run(Rotate(self.key, self.layout), rotated, backend)[0]

    def _backward(self, back: Backward[Factors], backend: str) -> Gradients:
        x, weight, sources = back.saved
        (grad,) = dispatch.run(Rotate(self.key, self.layout).transposed(), Rotated(back.grads, sources), backend)
        flat = grad.movedim(self.layout.index("h"), -2).flatten(-2)
        products = {"x": lambda: flat @ weight, "weight": lambda: flat.flatten(0, -2).T @ x.flatten(0, -2)}
        return {name: product() for name, product in products.items() if name in back.needed}


@dataclass(frozen=True)
class ProjectQ(_Query):
    name = "mla_project_q"
    which: str  # the directions to quantise, or "" for none
    scale_layout: str = "plain"

    @property
    def _quantize(self) -> Quantize:
        return Quantize(self.which, _layouts.token_axis(self.layout), self.scale_layout)

    def labels(self, given: Factors) -> Labels:
        operands, (query,) = self._labels(given)
        return operands, self._quantize.result_labels(query) if self.which else [query]

    def portable(self, given: Factors) -> Tensors:
        return self.fallback(given, backends.PORTABLE)

    def fallback(self, given: Factors, backend: str) -> Tensors:
        query = self._unfused(given, backend)
        return dispatch.run(self._quantize, Single(query), backend) if self.which else [query.contiguous()]

    def _as_member(self, given: Factors) -> tuple[choice.Factors, Members]:
        """The query, as the product takes it."""
        factors = choice.Factors(given.x, [given.weight], [], [None], given.sources)
        return factors, (Member(Window(0, 1, 1), self.width, rotates=True),)

    def uses_kernel(self, given: Factors, backend: str) -> bool:
        fuses = choice.fuses(*self._as_member(given), decode(self.key), backend, is_quantised=bool(self.which))
        if self.which and backends.capability_obstacle(given.x.device, 9):
            return False
        return fuses and super().uses_kernel(given, backend)

    def obstacle(self, given: Factors) -> Obstacle | None:
        return rotation_obstacle([given.x], given.sources, self.key)

    def outputs(self, given: Factors) -> list[torch.Tensor]:
        shape = self._shape(given)
        return self._quantize.empty(given.x, shape) if self.which else [given.x.new_empty(shape)]

    def kernel(self, plan: Plan, given: Factors, outs: Tensors) -> None:
        from torch_rope._ops.rotate import kernel

        (factors, members), rotation = self._as_member(given), decode(self.key)
        if self.which:
            self._quantize.zero_padding(plan, outs)
        if choice.plan_fused(
            plan, members, factors, [outs], rotation, self.layout, self.which, self.scale_layout == "blocked"
        ):
            return
        product = packing.as_heads(choice.plan_vendors(plan, factors), self.width, self.layout)
        query = plan.scratch(*product.shape, dtype=product.dtype) if self.which else outs[0]
        kernel.launch(plan, [product], [query], given.sources, rotation, self.layout)
        if self.which:
            self._quantize.kernel(plan, Single(query), outs)

    def backward(self, back: Backward[Factors]) -> Gradients:
        return self._backward(back, backends.KERNEL)


@dataclass(frozen=True)
class QueryAnchor(_Query):
    """The anchor of a query that was stored only in MXFP8."""

    name = "mla_project_q_anchor"
    backend: str

    def labels(self, given: Factors) -> Labels:
        return self._labels(given)

    def uses_kernel(self, given: Factors, backend: str) -> bool:
        return Anchor().uses_kernel(given, backend) and not tables_need_gradients(given.sources)

    def portable(self, given: Factors) -> Tensors:
        return [anchor.zeros_like(self._unfused(given, backends.PORTABLE).contiguous())]

    def outputs(self, given: Factors) -> list[torch.Tensor]:
        return [anchor.empty(given.x, self._shape(given))]

    def kernel(self, plan: Plan, given: Factors, outs: Tensors) -> None:
        anchor.fill(plan, outs[0])

    def backward(self, back: Backward[Factors]) -> Gradients:
        return self._backward(back, self.backend)
