"""The write and the shift in plain XLA."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device import paging
from jax_rope._device.reduce import widened
from jax_rope._ops.qk_norm.portable import normalise
from jax_rope._ops.rotate.portable import rotate_differentiably
from jax_rope._runtime.sources import Sources
from shared_specs._ops import cache as cache_rules
from shared_specs._ops.cache import LATENT, Pool, Written
from shared_specs._qk_norm import Options
from shared_specs._rotation import Rotation


def write(given: Any, rotation: Rotation, cache_layout: str, norm: Options | None) -> Written:
    q, k, v = (
        normalise(x, weight, norm, "bshd" if x.ndim == 4 else "thd")
        if norm and is_value == (cache_layout == LATENT)
        else widened(x)
        for x, weight, is_value in zip((given.q, given.k, given.v), given.weights, (False, False, True), strict=True)
    )
    q, k = (rotate_differentiably(x, given.sources, rotation) for x in (q, k))
    q = jnp.where(given.slots[..., None, None] >= Pool.of(given.k_cache.shape, cache_layout).slots, jnp.nan, q)

    caches = given.k_cache, given.k_cache if given.v_cache is None else given.v_cache
    rows = [_encoded(*each) for each in zip((k, v), given.scales, caches, strict=True)]
    if given.v_cache is None:
        rows = [jnp.concatenate(rows[::-1] if cache_layout == LATENT else rows, -1)]
    stored = [_stored(cache, given.slots, each, cache_layout) for cache, each in zip(caches, rows, strict=False)]
    return Written(q.astype(given.q.dtype), k.astype(given.k.dtype), *[*stored, None][:2])


def shift(
    cache: jax.Array, slots: jax.Array, sources: Sources, rotation: Rotation, cache_layout: str, width: int
) -> jax.Array:
    pool, start = Pool.of(cache.shape, cache_layout), rotation.start(width)
    channels = slice(start, start + 2 * rotation.pairs)
    at = *_index(slots, pool, cache_layout), ..., channels
    keys = cache.at[at].get(mode="clip").astype(jnp.float32).reshape(*slots.shape, pool.heads, 2 * rotation.pairs)
    turned = paging.narrowed(rotate_differentiably(keys, sources, rotation), cache.dtype)
    return _stored(cache, slots, turned, cache_layout, channels)


def _encoded(x: jax.Array, scale: jax.Array | None, cache: jax.Array) -> jax.Array:
    if scale is not None:
        x = paging.divided(x.astype(jnp.float32), jnp.broadcast_to(paging.divisor(scale)[:, None], x.shape))
    return paging.narrowed(x, cache.dtype)


def _index(slots: jax.Array, pool: Pool, cache_layout: str) -> tuple[Any, ...]:
    """A negative index would count from the end, so padding goes past it."""
    slots = jnp.where(slots < 0, pool.slots, slots).ravel()
    return cache_rules.index(cache_layout, *jnp.divmod(slots, pool.page_size))


def _stored(
    cache: jax.Array, slots: jax.Array, rows: jax.Array, cache_layout: str, channels: slice = slice(None)
) -> jax.Array:
    at = *_index(slots, Pool.of(cache.shape, cache_layout), cache_layout), ..., channels
    return cache.at[at].set(rows.reshape(slots.size, *rows.shape[2 - cache.ndim :]), mode="drop")
