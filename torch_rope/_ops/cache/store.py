"""Storing rows in a cache with plain PyTorch, which has no masked scatter. Other rows are never written."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs._ops import cache as cache_rules
from shared_specs._ops.cache import Pool
from torch_rope._runtime import assigned_writes, compat, overlap
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Op, Tensors


class Rows(NamedTuple):
    cache: torch.Tensor
    slots: torch.Tensor  # int64, one for each token. Those outside the cache store nothing.
    bits: torch.Tensor  # `[tokens, heads, width]`, as integers of the cache's size


def index(slots: torch.Tensor, cache: torch.Tensor, cache_layout: str) -> tuple[Any, ...]:
    """Picks the rows of `slots`. One outside the cache picks the nearest."""
    pool = Pool.of(cache.shape, cache_layout)
    slots = slots.clamp(0, pool.slots - 1)
    return cache_rules.index(cache_layout, slots // pool.page_size, slots % pool.page_size)


@dataclass(frozen=True)
class Store(Op[Rows]):
    """Its kernel is plain torch too, but needs real memory."""

    name, takes = "cache_store", Rows
    overwrites = ("cache",)
    cache_layout: str

    def uses_kernel(self, given: Rows, backend: str) -> bool:
        return given.cache.is_cpu or given.cache.is_cuda

    def outputs(self, given: Rows) -> list[torch.Tensor]:
        return []

    def kernel(self, plan: Plan, given: Rows, outs: Tensors) -> None:
        plan.call(self._store_chosen if plan.device.type == "cpu" else self._store_atomically, given)

    def portable(self, given: Rows) -> Tensors:
        """For tracers and other devices. An export holds only torch's operators, so it has to wait for the slots."""
        is_real = compat.has_addresses(given)
        if is_real and given.cache.is_cuda:
            self._store_atomically(given)
        elif is_real or compat.is_recording_export():
            self._store_chosen(given)
        else:
            assigned_writes.record(self, given)
        return []

    def _shaped(self, given: Rows) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The slots, the bits as `index` picks them, and which tokens have a slot."""
        cache, slots, bits = given
        stored = (slots >= 0) & (slots < Pool.of(cache.shape, self.cache_layout).slots)
        return slots, bits if "h" in self.cache_layout else bits[:, 0], stored

    def _store_chosen(self, given: Rows) -> None:
        slots, bits, stored = self._shaped(given)
        given.cache[index(slots[stored], given.cache, self.cache_layout)] = bits[stored].view(given.cache.dtype)

    def _store_atomically(self, given: Rows) -> None:
        """An atomic minimum and then a maximum with the same value leave that value. Padding's change nothing."""
        cache, bits = given.cache, given.bits
        slots, _, stored = self._shaped(given)
        pool = Pool.of(cache.shape, self.cache_layout)
        steps = dict(zip("p" + self.cache_layout, cache.stride(), strict=True))
        slots = slots.clamp(0, pool.slots - 1)
        starts = slots // pool.page_size * steps["p"] + slots % pool.page_size * steps["n"]
        heads = torch.arange(pool.heads, device=cache.device) * steps.get("h", 0)
        channels = torch.arange(pool.width, device=cache.device) * steps["d"]
        at = (starts[:, None, None] + heads[:, None] + channels).flatten()
        memory = cache.view(bits.dtype).as_strided([overlap.span(cache.shape, cache.stride())], [1])
        limits = torch.iinfo(bits.dtype)
        for reduction, neutral in (("amin", limits.max), ("amax", limits.min)):
            memory.scatter_reduce_(0, at, torch.where(stored[:, None, None], bits, neutral).flatten(), reduction)
