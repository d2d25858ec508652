"""The write and the shift in plain XLA."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope._device import paging
from jax_rope._device.reduce import widened
from jax_rope._ops.qk_norm.portable import normalise
from jax_rope._ops.rotate.portable import rotate_differentiably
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


class Gathered(NamedTuple):
    """The channels that a shift writes, as they were before it: `[*tokens, heads, channels]`, in float32."""

    keys: jax.Array
    first: int  # the channel of a row at which they begin
    values: jax.Array | None  # the rest of the row, if that moves too


def gathered(given: Any, rotation: Rotation, cache_layout: str, width: int) -> Gathered:
    """A source past the end gives NaN. Keys that stay in their slots need only the channels that rotate."""
    pool, stays = Pool.of(given.k_cache.shape, cache_layout), given.source is None
    first, count = (rotation.start(width), 2 * rotation.pairs) if stays else (0, pool.width)
    at = *_index(given.slots if stays else given.source, pool, cache_layout), ..., slice(first, first + count)
    rows = given.k_cache.at[at].get(mode="fill", fill_value=np.nan).astype(jnp.float32)
    rows = rows.reshape(*given.slots.shape, pool.heads, count)
    return Gathered(rows[..., :width], first, rows[..., width:] if count > width else None)


def shift(given: Any, rotation: Rotation, cache_layout: str, width: int) -> jax.Array:
    keys, first, values = gathered(given, rotation, cache_layout, width)
    rows = rotate_differentiably(keys, given.sources, rotation)
    rows = paging.narrowed(rows if values is None else jnp.concatenate([rows, values], -1), given.k_cache.dtype)
    return _stored(given.k_cache, given.slots, rows, cache_layout, slice(first, first + rows.shape[-1]))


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
