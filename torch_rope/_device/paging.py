"""Where a token's row lies in a paged cache, and the scale of an 8-bit one."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from shared_specs import _layouts
from shared_specs._ops.cache import Pool
from torch_rope._device import indexing, intrinsics
from torch_rope._device.indexing import Strided, Walk


class Slots(NamedTuple):
    """Its integers are `indexing.hidden`."""

    data: torch.Tensor
    outer_step: int
    inner_step: int
    page_size: int
    end: int
    padding_slot: int  # -1 if only negative slots are padding


class Scale(NamedTuple):
    per_head: torch.Tensor | None
    step: int
    number: float  # if there is no tensor


def slots_of(walk: Walk, slots: torch.Tensor, pool: Pool, padding_slot: int = -1) -> Slots:
    steps = indexing.steps(_layouts.align_positions(slots, walk.layout, False)[0], walk.outer, walk.inner)
    return Slots(slots, *map(indexing.hidden, (*steps, pool.page_size, pool.slots, padding_slot)))


def strided(cache: torch.Tensor, cache_layout: str) -> Strided:
    """Its pages are what is outer, and their rows what is inner."""
    return indexing.strided(cache, 0, 1 + cache_layout.index("n"), 1 + cache_layout.find("h") or None)


def scale_of(scale: torch.Tensor | None, number: float) -> Scale:
    return Scale(scale, 0 if scale is None else indexing.steps(scale, 0)[0], number)


@triton.jit
def locate(slots: tl.tuple, tokens: tl.tuple) -> tl.tuple:
    """The tokens' pages, rows and which have one, as `indexing.locate` gives tokens. Then which are past the end."""
    outer, inner = indexing.revealed(slots.outer_step), indexing.revealed(slots.inner_step)
    given = tl.load(slots.data + indexing.offsets(tokens, outer, inner), tokens[2], other=0)
    slot, padding_slot = given.to(tl.uint64), indexing.revealed(slots.padding_slot)
    is_padding = (given < 0) | ((slot == padding_slot) & (slot < 2**31))
    is_inside, page_size = slot < indexing.revealed(slots.end), indexing.revealed(slots.page_size).to(tl.uint32)
    page, row = slot.to(tl.uint32) // page_size, slot.to(tl.uint32) % page_size
    return (page.to(tl.int64), row.to(tl.int64), tokens[2] & is_inside & ~is_padding), tokens[
        2
    ] & ~is_inside & ~is_padding


@triton.jit
def divisor(scale: tl.tuple, head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """NaN for a scale that the host would have refused."""
    if scale.per_head is None:
        found = tl.full([], 1, tl.float32) * scale.number
    else:
        found = tl.load(scale.per_head + head * scale.step, head < HEADS, other=1).to(tl.float32)
        found = tl.where((found >= 2.0**-126) & (found < 2.0**127), found, float("nan"))
    return found


@triton.jit
def scaled(parts: tl.tuple, by: tl.tensor) -> tl.tuple:
    return intrinsics.divide(parts[0], by), intrinsics.divide(parts[1], by), intrinsics.divide(parts[2], by)
