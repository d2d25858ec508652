"""The write and the shift as ops. MLA's write is the same op: its latent is the value, and `k_rope` the key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs import _layouts, _members
from shared_specs._backends import Obstacle
from shared_specs._members import Members
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops.cache import LATENT, Pool
from shared_specs._rotation import decode
from torch_rope._ops.cache import portable
from torch_rope._ops.heads.op import Weights
from torch_rope._ops.rotate.op import rotation_obstacle
from torch_rope._runtime import backends, mutation
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Labels, Op, Tensors, flatten
from torch_rope._runtime.sources import Sources

_ALIASES = {"weight[0]": "norm.q_weight", "weight[1]": "norm.k_weight", "scale[1]": "k_scale", "scale[2]": "v_scale"}
_ALIASES |= {"factor": "q_factor"}
_MLA_ALIASES = {"k_cache": "cache", "k": "k_rope", "v": "latent", "weight[2]": "weight"}
_MLA_ALIASES |= {"scale[1]": "scale", "scale[2]": "scale"}


class Unwritten(NamedTuple):
    k_cache: torch.Tensor
    v_cache: torch.Tensor | None
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    slots: torch.Tensor
    weight: Weights
    scale: Sequence[torch.Tensor | None]  # for each member
    sources: Sources

    @property
    def x(self) -> Tensors:
        return self.q, self.k, self.v


class Unshifted(NamedTuple):
    k_cache: torch.Tensor
    slots: torch.Tensor
    source: torch.Tensor | None  # the slots to read, if they are others
    sources: Sources


def _cache_obstacle(caches: Tensors) -> Obstacle | None:
    """Earlier GPUs cannot convert to 8 bits in one step."""
    return backends.capability_obstacle(caches[0].device, 9) if 1 in [cache.itemsize for cache in caches] else None


@dataclass(frozen=True)
class Write(Op[Unwritten]):
    name, takes = "cache_write", Unwritten
    key: str
    layout: str
    members: Members
    cache_layout: str
    scales: tuple[float, ...]  # for each member, unless its scale is a tensor
    padding_slot: int  # -1 if only negative slots are padding
    inplace: bool

    @property
    def overwrites(self) -> tuple[str, ...]:  # type: ignore[override]
        return "k_cache", "v_cache", *(self._returned(["q", "k", "v"]) if self.inplace else ())

    @property
    def aliases(self) -> Mapping[str, str]:  # type: ignore[override]
        return _MLA_ALIASES if self.cache_layout == LATENT else _ALIASES

    def _returned(self, values: Sequence[Any]) -> list[Any]:
        return [value for member, value in zip(self.members, values, strict=True) if member.is_returned]

    def labels(self, given: Unwritten) -> Labels:
        """If there is one key head, every rank has it, and some heads of q."""
        across_heads = _members.across_heads(self.members)
        whole = "." * len(self.layout)
        dims = whole if across_heads else _layouts.head_labels(self.layout)
        labels: dict[str, Any] = {"q": dims, "sources": given.sources.labels(self.layout, self.key)}
        if across_heads or Pool.of(given.k_cache.shape, self.cache_layout).heads == 1:
            return labels, self._returned([dims, whole, whole])
        cache = _layouts.head_labels(f".{self.cache_layout}")
        scales = ["h" if scale.shape[0] > 1 else "." for scale in flatten(given.scale)]
        labels |= {"k_cache": cache, "v_cache": cache, "k": dims, "v": dims, "scale": scales}
        return labels, self._returned([dims] * 3)

    def portable(self, given: Unwritten) -> Tensors:
        outs = self._returned(portable.write(self, given))
        if not self.inplace:
            return outs
        mutation.write(self._returned(given.x), outs)
        return []

    def obstacle(self, given: Unwritten) -> Obstacle | None:
        return (
            rotation_obstacle(given.x, given.sources, self.key)
            or _cache_obstacle(flatten([given.k_cache, given.v_cache]))
            or qk_norm_rules.obstacle(self.members, [x.shape for x in given.x], self.layout)
        )

    def outputs(self, given: Unwritten) -> list[torch.Tensor]:
        return [] if self.inplace else [torch.empty_like(x) for x in self._returned(given.x)]

    def kernel(self, plan: Plan, given: Unwritten, outs: Tensors) -> None:
        from torch_rope._ops.cache.kernel import write

        write.launch(plan, self, given, self._returned(given.x) if self.inplace else outs)


@dataclass(frozen=True)
class Shift(Op[Unshifted]):
    name, takes = "cache_shift", Unshifted
    overwrites = ("k_cache",)
    key: str  # of the rotation that wrote the keys
    layout: str
    cache_layout: str
    width: int

    def labels(self, given: Unshifted) -> Labels:
        cache = _layouts.head_labels(f".{self.cache_layout}")
        return {"k_cache": cache, "sources": given.sources.labels(self.layout, self.key)}, []

    def portable(self, given: Unshifted) -> Tensors:
        portable.shift(given, decode(self.key).again.key, self.layout, self.cache_layout, self.width)
        return []

    def obstacle(self, given: Unshifted) -> Obstacle | None:
        return rotation_obstacle([], given.sources, self.key) or _cache_obstacle([given.k_cache])

    def outputs(self, given: Unshifted) -> list[torch.Tensor]:
        return []

    def kernel(self, plan: Plan, given: Unshifted, outs: Tensors) -> None:
        from torch_rope._ops.cache.kernel import shift

        shift.launch(plan, given, decode(self.key).again, self.layout, self.cache_layout, self.width)
