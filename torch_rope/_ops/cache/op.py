"""The write and the shift as ops. MLA's write is the same op: its latent is the value, and `k_rope` the key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs._backends import Obstacle
from shared_specs._ops import cache as cache_rules
from shared_specs._ops.cache import LATENT, Pool
from shared_specs._qk_norm import Options
from shared_specs._rotation import decode
from torch_rope._ops.cache import portable
from torch_rope._ops.rotate.op import rotation_obstacle
from torch_rope._runtime import backends, mutation
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Labels, Op, Tensors, flatten
from torch_rope._runtime.sources import Sources


class Unwritten(NamedTuple):
    k_cache: torch.Tensor
    v_cache: torch.Tensor | None
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    slots: torch.Tensor
    q_weight: torch.Tensor | None
    k_weight: torch.Tensor | None
    v_weight: torch.Tensor | None
    k_scale: torch.Tensor | None
    v_scale: torch.Tensor | None
    sources: Sources


class Unshifted(NamedTuple):
    k_cache: torch.Tensor
    slots: torch.Tensor
    source: torch.Tensor | None  # the slots to read, if they are others
    sources: Sources


def absent(given: Unwritten) -> tuple[int, ...]:
    return tuple([at for at, operand in enumerate(given) if operand is None])


def _heads_only(layout: str) -> str:
    """Labels. Every copy of a cache needs every token."""
    return "".join([letter if letter == "h" else "." for letter in layout])


def _cache_obstacle(caches: Tensors) -> Obstacle | None:
    """Earlier GPUs cannot convert to 8 bits in one step."""
    return backends.capability_obstacle(caches[0].device, 9) if 1 in [cache.itemsize for cache in caches] else None


@dataclass(frozen=True)
class Write(Op[Unwritten]):
    name = "cache.write"
    key: str
    layout: str
    cache_layout: str
    returned: int  # q alone, or k too
    inplace: bool
    norm: tuple[Any, ...]  # its `Options`, if there is one
    scales: tuple[float, float]  # for a cache whose scale is no tensor
    absent: tuple[int, ...]  # the operands that are None
    padding_slot: int  # -1 if only negative slots are padding

    @property
    def overwrites(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("k_cache", "v_cache", "q", "k")[: 2 + self.returned * self.inplace]

    @property
    def _options(self) -> Options | None:
        return Options(*self.norm) if self.norm else None

    @property
    def _across_heads(self) -> bool:
        return self._options is not None and self._options.across_heads

    def operands(self, tensors: Sequence[Any]) -> Unwritten:
        rest = iter(tensors)
        named = [None if at in self.absent else next(rest) for at in range(len(Unwritten._fields) - 1)]
        return Unwritten._make([*named, Sources.of(list(rest), self.key)])

    @property
    def aliases(self) -> Mapping[str, str]:  # type: ignore[override]
        of_latent = {"k_cache": "cache", "k": "k_rope", "v": "latent", "v_weight": "weight"}
        return of_latent | {"k_scale": "scale", "v_scale": "scale"} if self.cache_layout == LATENT else {}

    def labels(self, given: Unwritten) -> Labels:
        """If there is one key head, every rank has it, and some heads of q."""
        dims = "." * len(self.layout) if self._across_heads else _heads_only(self.layout)
        labels: dict[str, Any] = {"sources": given.sources.labels(self.layout, self.key)}
        if self._across_heads or Pool.of(given.k_cache.shape, self.cache_layout).heads == 1:
            return labels | {"q": dims}, [dims, "." * len(dims)][: self.returned]
        labels |= {"k_cache": _heads_only(f".{self.cache_layout}"), "v_cache": _heads_only(f".{self.cache_layout}")}
        for name, scale in (("k_scale", given.k_scale), ("v_scale", given.v_scale)):
            labels[name] = "h" if scale is not None and scale.shape[0] > 1 else "."
        return labels | {"q": dims, "k": dims, "v": dims}, [dims] * self.returned

    def portable(self, given: Unwritten) -> Tensors:
        settings = self.key, self.layout, self.cache_layout, self._options, self.scales, self.padding_slot
        outs = portable.write(given, *settings)
        if not self.inplace:
            return outs[: self.returned]
        mutation.write((given.q, given.k)[: self.returned], outs[: self.returned])
        return []

    def obstacle(self, given: Unwritten) -> Obstacle | None:
        xs = given.q, given.k, given.v
        found = rotation_obstacle(xs, given.sources, self.key) or _cache_obstacle(flatten(given[:2]))
        return found or cache_rules.obstacle(xs, self.layout, self._across_heads)

    def outputs(self, given: Unwritten) -> list[torch.Tensor]:
        return [] if self.inplace else [torch.empty_like(x) for x in (given.q, given.k)[: self.returned]]

    def kernel(self, plan: Plan, given: Unwritten, outs: Tensors) -> None:
        from torch_rope._ops.cache import kernel

        outs = (given.q, given.k)[: self.returned] if self.inplace else outs
        settings = self.layout, self.cache_layout, self._options, self.scales, self.padding_slot
        kernel.write(plan, given, outs, decode(self.key), *settings)


@dataclass(frozen=True)
class Shift(Op[Unshifted]):
    name, overwrites = "cache.shift", ("k_cache",)
    key: str  # of the rotation that wrote the keys
    layout: str
    cache_layout: str
    width: int
    has_source: bool

    def operands(self, tensors: Sequence[Any]) -> Unshifted:
        source = tensors[2] if self.has_source else None
        return Unshifted(tensors[0], tensors[1], source, Sources.of(tensors[2 + self.has_source :], self.key))

    def labels(self, given: Unshifted) -> Labels:
        return {
            "k_cache": _heads_only(f".{self.cache_layout}"),
            "sources": given.sources.labels(self.layout, self.key),
        }, []

    def portable(self, given: Unshifted) -> Tensors:
        portable.shift(given, decode(self.key).again.key, self.layout, self.cache_layout, self.width)
        return []

    def obstacle(self, given: Unshifted) -> Obstacle | None:
        return rotation_obstacle([], given.sources, self.key) or _cache_obstacle([given.k_cache])

    def outputs(self, given: Unshifted) -> list[torch.Tensor]:
        return []

    def kernel(self, plan: Plan, given: Unshifted, outs: Tensors) -> None:
        from torch_rope._ops.cache import kernel

        kernel.shift(plan, given, decode(self.key).again, self.layout, self.cache_layout, self.width)
