"""The write and the shift in plain PyTorch. No step depends on a value, so nothing waits for the device."""

import math
from typing import Any

import torch

from shared_specs import _checks, _layouts
from shared_specs._ops import cache as cache_rules
from shared_specs._ops.cache import Pool
from shared_specs._rotation import decode
from torch_rope._ops.cache import store
from torch_rope._ops.heads import portable as heads
from torch_rope._ops.rotate.portable import rotate, widened
from torch_rope._runtime import backends, dispatch
from torch_rope._runtime.op import flatten

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def write(op: Any, given: Any) -> list[torch.Tensor]:
    """`op` is a `Write`. Returns every member."""
    slots = _layouts.align_positions(widened(given.slots), op.layout, False)[0]
    slots = slots if op.padding_slot < 0 else torch.where(slots == op.padding_slot, -1, slots)
    is_past = slots[..., None] >= Pool.of(given.k_cache.shape, op.cache_layout).slots
    xs = [heads.widened(x) for x in given.x]
    factor = torch.where(is_past, math.nan, 1.0).float()
    finished = heads.finish(op.members, xs, given.weight, given.sources, op.key, op.layout, factor)

    by_token = [x.movedim(op.layout.index("h"), -2).flatten(0, -3) for x in finished]
    with_scales = list(zip(by_token, given.scale, op.scales, strict=True))
    for at, cache in enumerate(flatten([given.k_cache, given.v_cache])):
        stored = cache_rules.side_by_side(op.members, with_scales, at)
        bits = torch.cat([_narrowed(_scaled(x, scale, number, cache), cache) for x, scale, number in stored], -1)
        _store(cache, slots.flatten(), bits, op.cache_layout)
    return [out.to(x.dtype) for out, x in zip(finished, given.x, strict=True)]


def shift(given: Any, key: str, layout: str, cache_layout: str, width: int) -> None:
    cache, slots = given.k_cache, widened(given.slots)
    pool, rotation = Pool.of(cache.shape, cache_layout), decode(key)
    source = slots if given.source is None else widened(given.source)
    rows = cache[store.index(source.flatten(), cache, cache_layout)].reshape(*slots.shape, pool.heads, pool.width)
    start, end = rotation.start(width), rotation.start(width) + 2 * rotation.pairs
    (turned,) = rotate([rows[..., start:end].float()], given.sources, key, layout)
    bits = rows.view(_BITS[cache.itemsize])
    bits = torch.cat([bits[..., :start], _narrowed(turned, cache), bits[..., end:]], -1)
    bits = torch.where(source[..., None, None] < pool.slots, bits, _narrowed(turned.new_full([1], math.nan), cache))
    _store(cache, torch.where(source < 0, -1, slots).flatten(), bits.flatten(0, -3), cache_layout)


def _scaled(rows: torch.Tensor, scale: torch.Tensor | None, number: float, cache: torch.Tensor) -> torch.Tensor:
    if cache.itemsize > 1:
        return rows
    # On a GPU, torch divides by a Python number by way of its reciprocal.
    scale = rows.new_full((1, 1), number, dtype=torch.float32) if scale is None else scale.float()[:, None]
    return rows / torch.where((scale >= 2.0**-126) & (scale < 2.0**127), scale, math.nan)


def _narrowed(rows: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    """As integers, which every operation takes and none alters. torch's cast to 8 bits does not saturate."""
    if largest := cache_rules.LARGEST.get(_checks.dtype_name(cache)):
        rows = rows.clamp(-largest, largest)
    return rows.to(cache.dtype).view(_BITS[cache.itemsize])


def _store(cache: torch.Tensor, slots: torch.Tensor, bits: torch.Tensor, cache_layout: str) -> None:
    if bits.numel():
        dispatch.run(store.Store(cache_layout), store.Rows(cache, slots, bits), backends.PORTABLE)
