"""Writing to a paged cache of keys and values.

The caches that come back are float64 copies. What is stored in an 8-bit one is scaled and saturated, but not rounded.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from shared_specs import _checks, _layouts
from shared_specs._ops import cache as cache_rules
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops.cache import Pool, Written, WrittenMla
from shared_specs._ops.mla_kv import mla_key
from shared_specs._qk_norm import Options, QkNorm
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables
from shared_specs.reference._norm import finish, normalise
from shared_specs.reference._rotation import apply, sources

__all__ = ["shift", "write", "write_mla"]

_DTYPES = (*cache_rules.DTYPES, "float64")


def write(
    q: Any,
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    spec: RopeSpec | Tables | None,
    positions: Any = None,
    *,
    norm: QkNorm | None = None,
    q_factor: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_key: bool = False,
    cache_layout: str = "nhd",
    layout: str = "thd",
    padding_slot: int | None = None,
) -> Written:
    """q and k take the `norm` and rotate. Then each token's k and v, over their scales, go to the row of its slot."""
    pool = cache_rules.check_write(
        _checks.check_ndarrays, (q, k, v), (k_cache, v_cache), norm, layout, cache_layout, _DTYPES
    )
    sources({"q": q, "k": k}, spec, positions, layout)
    q, k, v = finish(q, k, v, spec, positions, norm, q_factor, layout)
    slots, q = _slots_and_queries(slots, padding_slot, q, pool, layout)
    keys = _scaled("k_scale", k_scale, _by_token(k, layout), k_cache)
    values = _scaled("v_scale", v_scale, _by_token(v, layout), k_cache if v_cache is None else v_cache)
    if v_cache is None:
        caches = _stored(k_cache, slots, np.concatenate([keys, values], -1), cache_layout), None
    else:
        caches = _stored(k_cache, slots, keys, cache_layout), _stored(v_cache, slots, values, cache_layout)
    return Written(q, k if return_key else None, *caches)


def write_mla(
    q: Any,
    latent: Any,
    k_rope: Any,
    cache: Any,
    slots: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    weight: Any = None,
    eps: float = 1e-6,
    scale: Any = None,
    layout: str = "thd",
    padding_slot: int | None = None,
) -> WrittenMla:
    """q and `k_rope` rotate. A row is the latent, normalised if there is a `weight`, and then `k_rope`."""
    mla_key(spec)
    _checks.check_ndarrays(q=q, latent=latent, k_rope=k_rope, cache=cache, **qk_norm_rules.present({"weight": weight}))
    xs, pool = cache_rules.check_write_mla((q, k_rope, latent), cache, weight, spec.rotary_dim, layout, _DTYPES)
    options = Options.checked(eps, False, False)
    sources({"q": q, "k_rope": xs[1]}, spec, positions, layout)
    q, k_rope = apply(xs[:2], spec, positions, layout=layout)
    latent = xs[2] if weight is None else normalise(xs[2], weight, options, layout)
    slots, q = _slots_and_queries(slots, padding_slot, q, pool, layout)
    rows = _scaled("scale", scale, np.concatenate([_by_token(x, layout) for x in (latent, k_rope)], -1), cache)
    return WrittenMla(q, _stored(cache, slots, rows, cache_rules.LATENT))


def shift(
    k_cache: Any,
    slots: Any,
    spec: RopeSpec | Tables,
    offsets: Any = None,
    *,
    source: Any = None,
    width: int | None = None,
    cache_layout: str = "nhd",
) -> Any:
    """Each slot takes the row that its `source` had before the call, with the key in it rotated by its offset.

    That rotation is in the pairing that the key was written in, and has no amplitude.
    """
    _checks.check_ndarrays(k_cache=k_cache)
    rotate_rules.rotation_key(spec, False)
    slots = _checks.host_integers("slots", slots)
    source = slots if source is None else _checks.host_integers("source", source)
    found = cache_rules.check_shift(k_cache, slots, source, spec, width, cache_layout, _DTYPES)
    if offsets is not None and not np.ndim(offsets):
        offsets = np.full(slots.shape[-1], offsets)
    tables, offsets = sources(found.keys, spec, offsets, found.layout, "offsets")
    cache_rules.check_repeats(slots, source, offsets)

    pool, read = found.pool, source.astype(np.int64).ravel()
    at = cache_rules.index(found.cache_layout, *np.divmod(np.clip(read, 0, pool.slots - 1), pool.page_size))
    rows = k_cache[at].astype(np.float64).reshape(*slots.shape, pool.heads, pool.width)
    rows[source >= pool.slots] = np.nan  # as on a device
    keys = rows[..., : found.width]
    keys[...] = apply(keys, _turn_alone(spec, tables), offsets, layout=found.layout)
    written = np.where(read < 0, -1, slots.astype(np.int64).ravel())
    return _stored(k_cache, written, _by_token(rows, found.layout), found.cache_layout)


def _turn_alone(spec: RopeSpec | Tables, tables: Sequence[Any]) -> RopeSpec | Tables:
    """Without its amplitude, which cos and sin may hold, and without its change of pairing."""
    pairing = spec.pairing.split("_to_")[-1]
    if not isinstance(spec, Tables):
        frequencies = spec.inv_freq.tolist()
        return dataclasses.replace(spec, scaling=None, frequencies=frequencies, amplitude=1.0, pairing=pairing)
    angles = tables[0] if len(tables) == 1 else np.arctan2(tables[1].astype(float), tables[0].astype(float))
    return Tables._of(spec._form._replace(pairing=pairing, amplitude=1.0), [angles])


def _by_token(x: Any, layout: str) -> Any:
    """`[tokens, heads, width]`, in the order of flattened slots."""
    ordered: Sequence[int] = range(3) if layout == "thd" else [layout.index(letter) for letter in "bshd"]
    x = x.astype(np.float64).transpose(ordered)
    return x.reshape(np.prod(x.shape[:-2]), *x.shape[-2:])


def _slots_and_queries(slots: Any, padding_slot: Any, q: Any, pool: Pool, layout: str) -> tuple[Any, Any]:
    """As on a device, a slot past the end makes its q NaN."""
    slots, padding_slot = _checks.host_integers("slots", slots), cache_rules.check_padding_slot(padding_slot)
    cache_rules.check_distinct(slots, padding_slot)
    cache_rules.check_slots(slots, q, layout)
    slots = np.where(slots == padding_slot, -1, slots.astype(np.int64))
    past = _layouts.align_positions(slots, layout, False)[0][..., None] >= pool.slots
    return slots.ravel(), np.where(past, np.nan, q)


def _scaled(name: str, scale: Any, rows: Any, cache: Any) -> Any:
    """As on a device, an entry of an array that is not positive and finite gives NaN."""
    array, number = cache_rules.check_scale(name, scale, cache, rows.shape[1], (np.ndarray,))
    by = np.float32(number) if array is None else array.astype(np.float32)[:, None]
    return rows / np.where((by >= np.finfo(np.float32).tiny) & (by < 2.0**127), by, np.nan)


def _stored(cache: Any, slots: Any, rows: Any, cache_layout: str) -> Any:
    pool, largest = Pool.of(cache.shape, cache_layout), cache_rules.LARGEST.get(_checks.dtype_name(cache), np.inf)
    cache, inside = cache.astype(np.float64), (slots >= 0) & (slots < pool.slots)
    at = cache_rules.index(cache_layout, *np.divmod(slots[inside].astype(np.int64), pool.page_size))
    cache[at] = np.clip(rows[inside], -largest, largest).reshape(cache[at].shape)
    return cache
