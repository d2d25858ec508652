"""The split of keys and values as one op, and its backward pass as another."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._rotation import decode
from torch_rope._ops.heads.portable import widened
from torch_rope._ops.rotate.op import rotation_obstacle
from torch_rope._ops.rotate.portable import rotate
from torch_rope._runtime import operators
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Backward, Gradients, Labels, Op, Tensors
from torch_rope._runtime.sources import Sources


class Unsplit(NamedTuple):
    kv: torch.Tensor
    k_rope: torch.Tensor
    sources: Sources


class KeysAndValues(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor
    sources: Sources


@dataclass(frozen=True)
class SplitKv(Op[Unsplit]):
    name, takes = "mla_split_kv", Unsplit
    saves = ("sources",)
    key: str
    layout: str
    v_dim: int

    def labels(self, given: Unsplit) -> Labels:
        dims, sources = _layouts.labels(self.layout), given.sources.labels(self.layout, self.key)
        return {"kv": dims, "k_rope": dims.replace("h", "."), "sources": sources}, [dims, dims]

    def portable(self, given: Unsplit) -> Tensors:
        kv, k_rope, sources = given
        plain, value = kv.split([kv.shape[-1] - self.v_dim, self.v_dim], -1)
        # Narrowed after it is repeated, so that its gradient is summed in float32.
        wide = widened(k_rope)
        shared = rotate([wide], sources, self.key, self.layout)[0].expand(*kv.shape[:-1], -1).to(kv.dtype)
        return torch.cat([plain, shared], -1).contiguous(), value.clone(memory_format=torch.contiguous_format)

    def obstacle(self, given: Unsplit) -> Obstacle | None:
        return rotation_obstacle([given.kv], given.sources, self.key)

    def outputs(self, given: Unsplit) -> list[torch.Tensor]:
        widths = (given.kv.shape[-1] - self.v_dim + given.k_rope.shape[-1], self.v_dim)
        return [given.kv.new_empty(*given.kv.shape[:-1], width) for width in widths]

    def kernel(self, plan: Plan, given: Unsplit, outs: Tensors) -> None:
        from torch_rope._ops.mla_kv import kernel

        tensors = {"kv": given.kv, "k_rope": given.k_rope, "keys": outs[0], "values": outs[1]}
        kernel.launch(plan, given.sources, decode(self.key), self.layout, is_backward=False, **tensors)

    def backward(self, back: Backward[Unsplit]) -> Gradients:
        op = SplitKvBackward(decode(self.key).transposed.key, self.layout, self.v_dim)
        keys, values = back.grads
        kv, k_rope = operators.kernel(op, KeysAndValues(keys, values, back.saved.sources))
        return {"kv": kv, "k_rope": k_rope}


@dataclass(frozen=True)
class SplitKvBackward(Op[KeysAndValues]):
    """From the gradients of key and value. `key` is the transposed rotation's."""

    name, takes = "mla_split_kv_backward", KeysAndValues
    key: str
    layout: str
    v_dim: int

    def outputs(self, given: KeysAndValues) -> list[torch.Tensor]:
        keys, rotary_dim = given.keys, 2 * decode(self.key).pairs
        shared = _layouts.resized(keys.shape, self.layout, 1, rotary_dim)
        return [keys.new_empty(*keys.shape[:-1], keys.shape[-1] - rotary_dim + self.v_dim), keys.new_empty(shared)]

    def kernel(self, plan: Plan, given: KeysAndValues, outs: Tensors) -> None:
        from torch_rope._ops.mla_kv import kernel

        tensors = {"keys": given.keys, "values": given.values, "kv": outs[0], "k_rope": outs[1]}
        kernel.launch(plan, given.sources, decode(self.key), self.layout, is_backward=True, **tensors)
