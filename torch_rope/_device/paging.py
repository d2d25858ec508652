"""Where a token's row lies in a paged cache, and the scale of an 8-bit one."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from shared_specs import _layouts
from shared_specs._ops.cache import Pool
from torch_rope._device import indexing
from torch_rope._device.indexing import Strided, Tokens, Walk


class Slots(NamedTuple):
    """Its integers are `indexing.hidden`."""

    data: torch.Tensor
    outer_step: int
    inner_step: int
    page_size: int
    end: int
    padding_slot: int | None  # one that is padding, as all negative ones are


class Scale(NamedTuple):
    per_head: torch.Tensor | None
    step: int
    number: float  # if there is no tensor


def slots_of(walk: Walk, slots: torch.Tensor, pool: Pool, padding_slot: int = -1) -> Slots:
    steps = indexing.steps(_layouts.align_positions(slots, walk.layout, False)[0], walk.outer, walk.inner)
    outer, inner, page_size, end = map(indexing.hidden, (*steps, pool.page_size, pool.slots))
    return Slots(slots, outer, inner, page_size, end, None if padding_slot < 0 else indexing.hidden(padding_slot))


def strided(cache: torch.Tensor, cache_layout: str) -> Strided:
    """Its pages are what is outer, and their rows what is inner."""
    return indexing.strided(cache, 0, 1 + cache_layout.index("n"), 1 + cache_layout.find("h") or None)


def scale_of(scale: torch.Tensor | None, number: float) -> Scale:
    return Scale(scale, 0 if scale is None else indexing.steps(scale, 0)[0], number)


@triton.jit
def locate(slots: Slots, tokens: Tokens) -> tl.tuple:
    """The tokens' pages and rows, which are live if they are in the cache. Then which tokens are past its end."""
    outer, inner = indexing.revealed(slots.outer_step), indexing.revealed(slots.inner_step)
    given = tl.load(slots.data + indexing.offsets(tokens, outer, inner), tokens.live, other=0)
    slot = given.to(tl.uint64)
    is_inside = slot < indexing.revealed(slots.end)
    is_past = ~is_inside & (given >= 0)
    if slots.padding_slot is not None:
        is_real = slot != indexing.revealed(slots.padding_slot)
        is_inside, is_past = is_inside & is_real, is_past & is_real
    page_size = indexing.revealed(slots.page_size).to(tl.uint32)
    page, row = slot.to(tl.uint32) // page_size, slot.to(tl.uint32) % page_size
    return Tokens(page.to(tl.int64), row.to(tl.int64), tokens.live & is_inside), is_past


@triton.jit
def divisor(scale: Scale, head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """NaN for a scale that the host would have refused."""
    if scale.per_head is None:
        found = tl.full([], 1, tl.float32) * scale.number
    else:
        found = tl.load(scale.per_head + head * scale.step, head < HEADS, other=1).to(tl.float32)
        found = tl.where((found >= 2.0**-126) & (found < 2.0**127), found, float("nan"))
    return found
