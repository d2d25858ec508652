"""The write and the shift in plain XLA."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope._device import paging
from jax_rope._device.reduce import widened
from jax_rope._ops.heads.portable import finish
from jax_rope._ops.rotate.portable import rotate_differentiably
from shared_specs._members import Members
from shared_specs._ops import cache as cache_rules
from shared_specs._ops.cache import Pool, Written
from shared_specs._rotation import Rotation


def write(members: Members, given: Any, rotation: Rotation, cache_layout: str) -> Written:
    is_past = given.slots[..., None, None] >= Pool.of(given.k_cache.shape, cache_layout).slots
    factor = jnp.where(is_past, jnp.float32(jnp.nan), jnp.float32(1))
    finished = [
        finish(member, widened(x), weight, given.sources, rotation, given.layout, factor)
        for member, x, weight in zip(members, given.x, given.weights, strict=True)
    ]
    caches = [given.k_cache, given.v_cache]
    for at, cache in enumerate(caches):
        if stored := cache_rules.side_by_side(members, list(zip(finished, given.scales, strict=True)), at):
            rows = jnp.concatenate([_encoded(x, scale, cache) for x, scale in stored], -1)
            caches[at] = _stored(cache, given.slots, rows, cache_layout)
    results = zip(members, finished, given.x, strict=True)
    q, k, _ = [out.astype(x.dtype) if member.is_returned else None for member, out, x in results]
    return Written(q, k, *caches)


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
