"""`cache.write`, `cache.write_mla` and `cache.shift`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope._ops.cache.op import CacheShift, CacheWrite, Unshifted, Unwritten
from jax_rope._runtime import arguments, dispatch, lowering
from jax_rope._runtime.sources import Unaligned
from shared_specs import RopeSpec, Tables, _checks, _members
from shared_specs._members import Members
from shared_specs._ops import cache as cache_rules
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops.cache import Pool, Written, WrittenMla
from shared_specs._ops.mla_kv import mla_key
from shared_specs._qk_norm import Options, QkNorm
from shared_specs._values import flag


@arguments.unwrapping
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
    backend: str = "auto",
) -> Written:
    """Normalises and rotates q and k, and stores k and v in their caches, in one launch. It has no derivative.

    Args:
        q, k, v: In `layout`. Under `jit`, slices of one packed array are read where they lie.
        k_cache, v_cache: `[pages, page_size, heads, width]`, or `[pages, heads, page_size, width]` with
            `cache_layout="hnd"`. With `v_cache=None`, a row holds the key and then the value.
        slots: `page * page_size + offset` for each token, as `[T]` or `[B, S]`, all distinct. A negative one is
            padding. One past the end raises in a list or NumPy array. In a JAX array it stores nothing, and its q is
            NaN.
        spec, positions, norm, q_factor: As in `qkv.split`.
        k_scale, v_scale: An 8-bit cache stores `value / scale`, saturated. A number, or an array with one entry or one
            for each head.
        return_key: Also returns the rotated k, which is otherwise None.
        padding_slot: A slot that is padding too, such as the first in SGLang.

    Returns:
        `.q`, `.k`, `.k_cache` and `.v_cache`. Donate the caches to `jit`, or each call copies them.
    """
    rotate_rules.rotation_key(spec, False, optional=True)
    check_arrays = functools.partial(arguments.check_arrays, backend)
    pool = cache_rules.check_write(check_arrays, (q, k, v), (k_cache, v_cache), norm, layout, cache_layout)
    k_scale = _scale("k_scale", k_scale, k_cache, pool)
    v_scale = _scale("v_scale", v_scale, k_cache if v_cache is None else v_cache, pool)
    slots = _written_slots(slots, padding_slot, pool, q, layout)
    steps, by = arguments.attention({"q": q, "k": k}, spec, positions, norm, q_factor, layout)
    others = (k_cache, v_cache), slots, _members.weights_of_attention(norm), (None, k_scale, v_scale), by
    members = cache_rules.members(steps, flag("return_key", return_key), k.shape[-1] if v_cache is None else None)
    return Written(*_write((q, k, v), others, cache_layout, members, backend))


@arguments.unwrapping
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
    backend: str = "auto",
) -> WrittenMla:
    """`write` for multi-head latent attention: rotates q's last channels, and stores `[latent, rotated k_rope]`.

    Args:
        latent, k_rope: One row for each token, with or without a dimension for its one head.
        cache: `[pages, page_size, row]`.
        weight: If there is one, the latent is first RMS-normalised, with `eps`, and multiplied by it.

    Returns:
        `.q` and `.cache`.
    """
    mla_key(spec)
    named = qk_norm_rules.present({"weight": weight})
    arguments.check_arrays(backend, q=q, latent=latent, k_rope=k_rope, cache=cache, **named)
    xs, pool = cache_rules.check_write_mla((q, k_rope, latent), cache, weight, spec.rotary_dim, layout)
    norm = Options.checked(eps, False, False)
    scale = _scale("scale", scale, cache, pool)
    slots = _written_slots(slots, padding_slot, pool, q, layout)
    by = arguments.sources({"q": q, "k_rope": xs[1]}, spec, positions, layout)
    others = (cache, None), slots, (None, None, weight), (None, scale, scale), by
    members = cache_rules.mla_members(None if weight is None else norm, latent.shape[-1])
    q, _, cache, _ = _write(xs, others, cache_rules.LATENT, members, backend)
    return WrittenMla(q, cache)


@arguments.unwrapping
def shift(
    k_cache: Any,
    slots: Any,
    spec: RopeSpec | Tables,
    offsets: Any = None,
    *,
    source: Any = None,
    width: int | None = None,
    cache_layout: str = "nhd",
    backend: str = "auto",
) -> jax.Array:
    """Turns stored keys as if their positions had been `offsets` greater, and returns the cache. It has no derivative.

    All keys are read before any is written. Each shift rounds them again, so shift from an untouched `source`.

    Args:
        k_cache: As in `write`, or with `cache_layout="latent"` the cache of `write_mla`.
        slots: Those to write, as `[T]` or `[B, S]`. A negative one is padding. One may repeat, with the same offset.
        spec: The one that the keys were written with. Its amplitude is not applied again.
        offsets: One number, or one for each slot in a shape that positions may have.
        source: The slots to read, by default `slots`. Whatever else a row holds moves with its key.
        width: That of a key. A trailing spec needs it wherever a row is wider than `rotary_dim`.
    """
    rotate_rules.rotation_key(spec, False)
    arguments.check_arrays(backend, k_cache=k_cache)
    slots = arguments.readable("slots", slots, _checks.host_integers)
    source = None if source is None else arguments.readable("source", source, _checks.host_integers)
    found = cache_rules.check_shift(k_cache, slots, source, spec, width, cache_layout)
    offsets = None if offsets is None else arguments.readable("offsets", offsets, _checks.host_array)
    if offsets is not None and not offsets.ndim:
        offsets = offsets.repeat(slots.shape[-1])
    by = arguments.sources(found.keys, spec, offsets, found.layout, name="offsets")
    cache_rules.check_repeats(slots, source, offsets)
    slots = _narrow("slots", slots, found.pool)
    source = None if source is None else _narrow("source", source, found.pool)
    return _shift(k_cache, slots, source, by, CacheShift(by.rotation.again, found.cache_layout, found.width), backend)


def _narrow(name: str, slots: Any, pool: Pool) -> Any:
    """Checked slots as int32, with those outside the cache still outside."""
    if not isinstance(slots, jax.Array):
        return cache_rules.host_slots(name, slots, pool.slots)
    if not np.can_cast(slots.dtype, np.int32):
        slots = jnp.clip(slots, -1 if slots.dtype.kind == "i" else 0, pool.slots)
    return slots.astype(np.int32)


def _written_slots(slots: Any, padding_slot: Any, pool: Pool, q: Any, layout: str) -> Any:
    slots = arguments.readable("slots", slots, _checks.host_integers)
    padding_slot = cache_rules.check_padding_slot(padding_slot)
    cache_rules.check_slots(slots, q, layout)
    cache_rules.check_distinct(slots, padding_slot)
    slots = _narrow("slots", slots, pool)
    return slots if padding_slot < 0 else jnp.where(slots == padding_slot, np.int32(-1), slots)


def _scale(name: str, scale: Any, cache: Any, pool: Pool) -> Any:
    """An 8-bit cache always has an array, so that one program serves every layer's number."""
    array, number = cache_rules.check_scale(name, scale, cache, pool.heads, arguments.ARRAYS)
    cache_rules.check_host_scale(name, array)
    if cache.dtype.itemsize > 1:
        return None
    return np.array([number], np.float32) if array is None else array.astype(np.float32)


@lowering.jit_showing_slices
def _write(xs: Sequence[Any], others: Any, cache_layout: str, members: Members, backend: str) -> list[Any]:
    *arrays, by = others
    xs, (caches, slots, weights, scales) = jax.tree.map(jnp.asarray, (xs, arrays))
    layout, heads = by.layout.replace("hs", "sh"), by.layout.index("h")
    q, k, v = (jnp.moveaxis(x, heads, -2) for x in xs)
    slots = slots[None] if slots.ndim < len(layout) - 2 else slots
    sources = dataclasses.replace(by, layout=layout).aligned()
    given = Unwritten(caches[0], caches[1], q, k, v, slots.T if layout == "sbhd" else slots, weights, scales, sources)
    q, k, *caches = dispatch.call(CacheWrite(by.rotation, cache_layout, members), given, backend)
    return [*[None if x is None else jnp.moveaxis(x, -2, heads) for x in (q, k)], *caches]


@functools.partial(jax.jit, static_argnums=(4, 5))
def _shift(k_cache: Any, slots: Any, source: Any, by: Unaligned, op: CacheShift, backend: str) -> jax.Array:
    if source is not None:
        slots = jnp.where(source < 0, np.int32(-1), slots)
    given = Unshifted(jnp.asarray(k_cache), jnp.asarray(slots), jax.tree.map(jnp.asarray, source), by.aligned())
    return dispatch.call(op, given, backend).k_cache
