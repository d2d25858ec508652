"""MLA's keys and values, from the output of their up-projection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._ops import mla_kv as mla_kv_rules
from shared_specs._rotation import decode
from shared_specs._spec import RopeSpec
from torch_rope._ops.rotate import portable as _native
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import arguments as _arguments
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import compat as _compat
from torch_rope._runtime import entry as _entry
from torch_rope._runtime import host as _host
from torch_rope._runtime import op as _fusion
from torch_rope._runtime import sharding as _dtensor


def split_kv(
    kv: torch.Tensor,
    k_rope: torch.Tensor,
    spec: RopeSpec,
    positions: Any,
    *,
    v_dim: int,
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits `kv` into key and value, and appends the rotated `k_rope` to every head of the key.

    Args:
        kv: In `layout`. The last `v_dim` channels of a head are its value, and the others begin its key.
        k_rope: The same tokens and dtype, with one head of `spec.rotary_dim` channels.
        spec: With `placement="trailing"`.

    Returns:
        The key and the value, both contiguous.
    """
    _arguments.check_tensors(kv=kv, k_rope=k_rope)
    key = mla_kv_rules.mla_key(spec)
    v_dim = mla_kv_rules.check_split(kv, k_rope, spec.rotary_dim, _compat.constant(v_dim), layout)
    (positions,) = _host.all_to_device(_arguments.with_positions(k_rope, spec, positions, layout)[1], kv.device)

    def run(tensors: Tensors, positions: torch.Tensor) -> Tensors:
        return _entry.fused(SplitKv, (key, layout, v_dim), (*tensors, positions), backend)

    dims = _layouts.labels(layout)
    keys, values = _dtensor.on_shards(run, (kv, k_rope), [dims, dims.replace("h", ".")], [dims, dims], positions, spec)
    return keys, values


@dataclass(frozen=True)
class SplitKv(_fusion.Step):
    """Takes `kv`, `k_rope` and the sources."""

    name = "mla_split_kv"
    key: str
    layout: str
    v_dim: int

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        kv, k_rope, *sources = tensors
        plain, value = kv.split([kv.shape[-1] - self.v_dim, self.v_dim], -1)
        # Narrowed after it is repeated, so that its gradient is summed in float32.
        wide = k_rope.to(torch.promote_types(k_rope.dtype, torch.float32))
        shared = _native.rotate([wide], sources, self.key, self.layout)[0].expand(*kv.shape[:-1], -1).to(kv.dtype)
        return torch.cat([plain, shared], -1).contiguous(), value.clone(memory_format=torch.contiguous_format)

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        return _dispatch.tensor_obstacle(tensors[:2], tensors[2:], self.key)

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        kv, k_rope = tensors[:2]
        widths = (kv.shape[-1] - self.v_dim + k_rope.shape[-1], self.v_dim)
        return [kv.new_empty(*kv.shape[:-1], width) for width in widths]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        from torch_rope._ops.mla_kv import kernel as split
        from torch_rope._runtime import launch

        launch.run(split.plan, tensors[:2], outs, tensors[2:], self.key, self.layout, isinstance(self, _JoinKv))

    def unsaved(self) -> int:
        return 2

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> _fusion.Grads:
        return _JoinKv(decode(self.key).transposed.key, self.layout, self.v_dim)(*grads, *saved)


class _JoinKv(SplitKv):
    """The backward pass, which takes the gradients of key and value."""

    name = "mla_split_kv_backward"

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        keys, rotary_dim = tensors[0], 2 * decode(self.key).pairs
        shared = _layouts.resized(keys.shape, self.layout, 1, rotary_dim)
        return [keys.new_empty(*keys.shape[:-1], keys.shape[-1] - rotary_dim + self.v_dim), keys.new_empty(shared)]
