"""The split of keys and values as one op, and its backward pass as another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._rotation import decode
from torch_rope._ops.rotate.op import rotation_obstacle
from torch_rope._ops.rotate.portable import rotate
from torch_rope._runtime import operators
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Op, Tensors
from torch_rope._runtime.sources import Sources


class Joined(NamedTuple):
    kv: torch.Tensor
    k_rope: torch.Tensor
    sources: Sources


class _Split(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor
    sources: Sources


@dataclass(frozen=True)
class SplitKv(Op[Joined]):
    name, saves = "mla_split_kv", ("sources",)
    key: str
    layout: str
    v_dim: int

    def operands(self, tensors: Sequence[Any]) -> Joined:
        return Joined(tensors[0], tensors[1], Sources.of(tensors[2:], self.key))

    def labels(self, given: Joined) -> Labels:
        dims, sources = _layouts.labels(self.layout), given.sources.labels(self.layout, self.key)
        return {"kv": dims, "k_rope": dims.replace("h", "."), "sources": sources}, [dims, dims]

    def portable(self, given: Joined) -> Tensors:
        kv, k_rope, sources = given
        plain, value = kv.split([kv.shape[-1] - self.v_dim, self.v_dim], -1)
        # Narrowed after it is repeated, so that its gradient is summed in float32.
        wide = k_rope.to(torch.promote_types(k_rope.dtype, torch.float32))
        shared = rotate([wide], sources, self.key, self.layout)[0].expand(*kv.shape[:-1], -1).to(kv.dtype)
        return torch.cat([plain, shared], -1).contiguous(), value.clone(memory_format=torch.contiguous_format)

    def obstacle(self, given: Joined) -> Obstacle | None:
        return rotation_obstacle([given.kv], given.sources, self.key)

    def outputs(self, given: Joined) -> list[torch.Tensor]:
        widths = (given.kv.shape[-1] - self.v_dim + given.k_rope.shape[-1], self.v_dim)
        return [given.kv.new_empty(*given.kv.shape[:-1], width) for width in widths]

    def kernel(self, plan: Plan, given: Joined, outs: Tensors) -> None:
        from torch_rope._ops.mla_kv import kernel

        tensors = {"kv": given.kv, "k_rope": given.k_rope, "keys": outs[0], "values": outs[1]}
        kernel.launch(plan, given.sources, decode(self.key), self.layout, joins=False, **tensors)

    def backward(self, back: Backward[Joined]) -> Gradients:
        op, (keys, values) = _JoinKv(decode(self.key).transposed.key, self.layout, self.v_dim), back.grads
        kv, k_rope = operators.kernel(op, _Split(keys, values, back.saved.sources))
        return {"kv": kv, "k_rope": k_rope}


@dataclass(frozen=True)
class _JoinKv(Op[_Split]):
    """From the gradients of key and value. `key` is the transposed rotation's."""

    name = "mla_split_kv_backward"
    key: str
    layout: str
    v_dim: int

    def operands(self, tensors: Sequence[Any]) -> _Split:
        return _Split(tensors[0], tensors[1], Sources.of(tensors[2:], self.key))

    def outputs(self, given: _Split) -> list[torch.Tensor]:
        keys, rotary_dim = given.keys, 2 * decode(self.key).pairs
        shared = _layouts.resized(keys.shape, self.layout, 1, rotary_dim)
        return [keys.new_empty(*keys.shape[:-1], keys.shape[-1] - rotary_dim + self.v_dim), keys.new_empty(shared)]

    def kernel(self, plan: Plan, given: _Split, outs: Tensors) -> None:
        from torch_rope._ops.mla_kv import kernel

        tensors = {"keys": given.keys, "values": given.values, "kv": outs[0], "k_rope": outs[1]}
        kernel.launch(plan, given.sources, decode(self.key), self.layout, joins=True, **tensors)
