"""The rotation. It is linear, so its backward pass is another rotation and no activation is saved."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._rotation import decode, key_is_per_head
from torch_rope._ops.rotate import portable
from torch_rope._runtime import compat, dispatch, mutation, operators
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Labels, Op, Tensors, flatten, is_tracked
from torch_rope._runtime.sources import Sources

_MAX_ROTARY_DIM = 32768  # A block holds all the pairs of its heads in registers.


class Rotated(NamedTuple):
    x: Tensors
    sources: Sources


def rotation_obstacle(xs: Tensors, sources: Sources, key: str) -> Obstacle | None:
    """For every kernel that rotates."""
    if torch.float64 in [x.dtype for x in xs]:
        return Obstacle("the kernel does not compute in float64")
    if 2 * decode(key).pairs > _MAX_ROTARY_DIM:
        return Obstacle(f"the kernel takes a rotary_dim of at most {_MAX_ROTARY_DIM}")
    if tables_need_gradients(sources):
        return Obstacle("the kernel cannot differentiate a table, which requires grad or is under a transform")
    return None


def tables_need_gradients(sources: Sources) -> bool:
    """Under a transform there is no telling, since a tangent can hide inside any wrapper."""
    tables = sources.tables
    return bool(tables) and (compat.is_transformed() or is_tracked(tables))


@dataclass(frozen=True)
class Rotate(Op[Rotated]):
    name, takes = "rotate", Rotated
    linear = True
    saves = ("sources",)
    key: str
    layout: str

    def labels(self, given: Rotated) -> Labels:
        dims = _layouts.labels(self.layout).replace("h", "h" if key_is_per_head(self.key) else "*")
        return {"x": dims, "sources": given.sources.labels(self.layout, self.key)}, [dims] * len(given.x)

    def portable(self, given: Rotated) -> Tensors:
        return portable.rotate(given.x, given.sources, self.key, self.layout)

    def obstacle(self, given: Rotated) -> Obstacle | None:
        return rotation_obstacle(given.x, given.sources, self.key)

    def outputs(self, given: Rotated) -> list[torch.Tensor]:
        return [torch.empty_like(x) for x in given.x]

    def kernel(self, plan: Plan, given: Rotated, outs: Tensors) -> None:
        from torch_rope._ops.rotate import kernel

        kernel.launch(plan, given.x, outs, given.sources, decode(self.key), self.layout)

    def transposed(self) -> "Rotate":
        return Rotate(decode(self.key).transposed.key, self.layout)

    def vmap(self, size: int, given: Rotated, dims: Rotated) -> Tensors:
        """Folds the mapped dimension into the tokens. Under a transform, tables take the portable backend."""
        *xs, positions = (
            x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(flatten(given), (*dims.x, dims.sources.positions), strict=True)
        )
        has_axes = bool(decode(self.key).axes)
        head_dim = self.layout.index("h") + 1
        align = torch.vmap(lambda one: _layouts.align_positions(one, self.layout, has_axes), out_dims=1)
        positions = align(positions)
        xs = [x.movedim(head_dim, -2) for x in xs]
        positions = positions.squeeze(head_dim + 1).expand(-1, *xs[0].shape[:-2]).flatten(1).squeeze(0)
        flat = Rotated([x.flatten(0, -3) for x in xs], Sources(positions=positions))
        outs = operators.kernel(Rotate(self.key, "thd"), flat)
        return [out.reshape(x.shape).movedim(-2, head_dim) for out, x in zip(outs, xs, strict=True)]


class RotateInPlace(Rotate):
    """Writes the rotated channels, and touches no others."""

    name = "rotate_"
    overwrites = ("x",)

    def fallback(self, given: Rotated, backend: str) -> Tensors:
        rotation = decode(self.key)
        op = Rotate(self.key, self.layout)
        inner = targets = [x.narrow(-1, rotation.start(x.shape[-1]), 2 * rotation.pairs) for x in given.x]
        if tables_need_gradients(given.sources):
            inner = [x.clone() for x in inner]  # Those gradients need the values that are about to be overwritten.
        # In one call, `vmap` would give a mapped result even to a member that it does not map.
        calls = [[x] for x in inner] if compat.func_transforms() else [inner]
        mutation.write(targets, flatten([dispatch.run(op, Rotated(xs, given.sources), backend) for xs in calls]))
        return []

    def outputs(self, given: Rotated) -> list[torch.Tensor]:
        return []

    def kernel(self, plan: Plan, given: Rotated, outs: Tensors) -> None:
        super().kernel(plan, given, given.x)
