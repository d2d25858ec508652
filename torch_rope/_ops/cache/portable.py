"""The write and the shift in plain PyTorch. No step depends on a value, so nothing waits for the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shared_specs import _checks, _layouts
from shared_specs._ops import cache as cache_rules
from shared_specs._ops.cache import LATENT, Pool
from shared_specs._qk_norm import Options
from shared_specs._rotation import decode
from torch_rope._ops.cache import store
from torch_rope._ops.qk_norm.portable import normalise
from torch_rope._ops.rotate.portable import rotate, widened
from torch_rope._runtime import backends, dispatch

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def write(
    given: Any,
    key: str,
    layout: str,
    cache_layout: str,
    norm: Options | None,
    numbers: Sequence[float],
    padding_slot: int,
) -> list[torch.Tensor]:
    """Returns q and k."""
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (given.q, given.k, given.v))
    if norm and cache_layout == LATENT:
        v = normalise(v, given.v_weight, norm, layout)
    elif norm:
        q, k = normalise(q, given.q_weight, norm, layout), normalise(k, given.k_weight, norm, layout)
    q, k = rotate([q, k], given.sources, key, layout)
    slots = _layouts.align_positions(widened(given.slots), layout, False)[0]
    slots = slots if padding_slot < 0 else torch.where(slots == padding_slot, -1, slots)
    q = torch.where(slots[..., None] >= Pool.of(given.k_cache.shape, cache_layout).slots, math.nan, q)

    caches = given.k_cache, given.k_cache if given.v_cache is None else given.v_cache
    rows = [
        _narrowed(_scaled(x.movedim(layout.index("h"), -2).flatten(0, -3), scale, number, cache), cache)
        for x, scale, number, cache in zip((k, v), (given.k_scale, given.v_scale), numbers, caches, strict=True)
    ]
    if given.v_cache is None:
        rows = [torch.cat(rows[::-1] if cache_layout == LATENT else rows, -1)]
    for cache, bits in zip(caches, rows, strict=False):
        _store(cache, slots.flatten(), bits, cache_layout)
    return [q.to(given.q.dtype), k.to(given.k.dtype)]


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
    scale = (
        torch.full((1, 1), number, dtype=torch.float32, device=rows.device) if scale is None else scale.float()[:, None]
    )
    return rows / torch.where((scale >= 2.0**-126) & (scale < 2.0**127), scale, math.nan)


def _narrowed(rows: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    """As integers, which every operation takes and none alters. torch's cast to 8 bits does not saturate."""
    if largest := cache_rules.LARGEST.get(_checks.dtype_name(cache)):
        rows = rows.clamp(-largest, largest)
    return rows.to(cache.dtype).view(_BITS[cache.itemsize])


def _store(cache: torch.Tensor, slots: torch.Tensor, bits: torch.Tensor, cache_layout: str) -> None:
    if bits.numel():
        dispatch.run(store.Store(cache_layout), store.Rows(cache, slots, bits), backends.PORTABLE)
