"""`cache.write`, `cache.write_mla` and `cache.shift`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shared_specs import RopeSpec, Tables, _checks, _members
from shared_specs._ops import cache as cache_rules
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._ops import rotate as rotate_rules
from shared_specs._ops.cache import Pool, Written, WrittenMla
from shared_specs._ops.mla_kv import mla_key
from shared_specs._qk_norm import Options, QkNorm
from shared_specs._values import flag
from torch_rope._ops.cache.op import Shift, Unshifted, Unwritten, Write
from torch_rope._runtime import arguments, entry, sharding
from torch_rope._runtime.repeats import repeatable

_Scale = float | torch.Tensor | None


@repeatable
def write(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    slots: Any,
    spec: RopeSpec | Tables | None,
    positions: Any = None,
    *,
    norm: QkNorm | None = None,
    q_factor: Any = None,
    k_scale: _Scale = None,
    v_scale: _Scale = None,
    return_key: bool = False,
    cache_layout: str = "nhd",
    layout: str = "thd",
    padding_slot: int | None = None,
    backend: str = "auto",
    inplace: bool = False,
) -> Written:
    """Normalises and rotates q and k, and stores k and v in their caches, in one launch. It has no derivative.

    Args:
        q, k, v: In `layout`, with any strides. They may be views of one packed tensor.
        k_cache, v_cache: `[pages, page_size, heads, width]`, or `[pages, heads, page_size, width]` with
            `cache_layout="hnd"`, with any strides. With `v_cache=None`, a row holds the key and then the value.
        slots: `page * page_size + offset` for each token, as `[T]` or `[B, S]`, all distinct. A negative one is
            padding. One past the end raises in a list or NumPy array. In a tensor it stores nothing, and its q is NaN.
        spec, positions, norm, q_factor: As in `qkv.split`.
        k_scale, v_scale: An 8-bit cache stores `value / scale`, saturated. A number, or a tensor with one entry or one
            for each head.
        return_key: Also returns the rotated k, which is otherwise None.
        padding_slot: A slot that is padding too, such as the first in SGLang.
        inplace: Overwrites q, and k if it is returned.

    Returns:
        `.q` and `.k`, and the caches that were passed as `.k_cache` and `.v_cache`.
    """
    key = rotate_rules.rotation_key(spec, False, optional=True)
    pool = cache_rules.check_write(arguments.check_tensors, (q, k, v), (k_cache, v_cache), norm, layout, cache_layout)
    k_scale, k_number = _scale("k_scale", k_scale, k_cache, pool)
    v_scale, v_number = _scale("v_scale", v_scale, k_cache if v_cache is None else v_cache, pool)
    padding_slot = cache_rules.check_padding_slot(padding_slot)
    slots = _written_slots(slots, padding_slot, k_cache, pool, q, layout)
    steps, sources = arguments.attention({"q": q, "k": k}, spec, positions, norm, q_factor, layout, {"q": q})
    weights = _members.weights_of_attention(norm)
    given = Unwritten(k_cache, v_cache, q, k, v, slots, weights, (None, k_scale, v_scale), sources)
    members = cache_rules.members(steps, flag("return_key", return_key), k.shape[-1] if v_cache is None else None)
    op = Write(key, layout, members, cache_layout, (1.0, k_number, v_number), padding_slot, flag("inplace", inplace))
    outs = entry.run(op, given, backend)
    outs = (q, k) if inplace else outs
    return Written(outs[0], outs[1] if return_key else None, k_cache, v_cache)


@repeatable
def write_mla(
    q: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    cache: torch.Tensor,
    slots: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    scale: _Scale = None,
    layout: str = "thd",
    padding_slot: int | None = None,
    backend: str = "auto",
    inplace: bool = False,
) -> WrittenMla:
    """`write` for multi-head latent attention: rotates q's last channels, and stores `[latent, rotated k_rope]`.

    Args:
        latent, k_rope: One row for each token, with or without a dimension for its one head.
        cache: `[pages, page_size, row]`.
        weight: If there is one, the latent is first RMS-normalised, with `eps`, and multiplied by it.

    Returns:
        `.q`, and the cache that was passed as `.cache`.
    """
    key = mla_key(spec)
    named = qk_norm_rules.present({"weight": weight})
    arguments.check_tensors(q=q, latent=latent, k_rope=k_rope, cache=cache, **named)
    (_, k, v), pool = cache_rules.check_write_mla((q, k_rope, latent), cache, weight, spec.rotary_dim, layout)
    norm = Options.checked(eps, False, False)
    scale, number = _scale("scale", scale, cache, pool)
    padding_slot = cache_rules.check_padding_slot(padding_slot)
    slots = _written_slots(slots, padding_slot, cache, pool, q, layout)
    sources = arguments.sources({"q": q, "k_rope": k}, spec, positions, layout)
    given = Unwritten(cache, None, q, k, v, slots, (None, None, weight), (None, scale, scale), sources)
    members = cache_rules.mla_members(None if weight is None else norm, v.shape[-1])
    op = Write(key, layout, members, cache_rules.LATENT, (1.0, number, number), padding_slot, flag("inplace", inplace))
    outs = entry.run(op, given, backend)
    return WrittenMla(q if inplace else outs[0], cache)


@repeatable
def shift(
    k_cache: torch.Tensor,
    slots: Any,
    spec: RopeSpec | Tables,
    offsets: Any = None,
    *,
    source: Any = None,
    width: int | None = None,
    cache_layout: str = "nhd",
    backend: str = "auto",
) -> torch.Tensor:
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
    key = rotate_rules.rotation_key(spec, False)
    near = {"k_cache": k_cache}
    arguments.check_tensors(**near)
    slots = arguments.readable(near, "slots", slots, _checks.host_integers)
    source = None if source is None else arguments.readable(near, "source", source, _checks.host_integers)
    found = cache_rules.check_shift(k_cache, slots, source, spec, width, cache_layout)
    offsets = None if offsets is None else _offsets(near, offsets, slots.shape[-1])
    sources = arguments.sources(found.keys, spec, offsets, found.layout, near, "offsets")
    cache_rules.check_repeats(slots, source, offsets)
    slots = _beside(k_cache, "slots", slots, found.pool)
    source = None if source is None else _beside(k_cache, "source", source, found.pool)
    op = Shift(key, found.layout, found.cache_layout, found.width)
    entry.run(op, Unshifted(k_cache, slots, source, sources), backend)
    return k_cache


def _beside(cache: torch.Tensor, name: str, slots: Any, pool: Pool) -> torch.Tensor:
    """What `readable` gave, on the cache's device."""
    slots = slots if isinstance(slots, torch.Tensor) else cache_rules.host_slots(name, slots, pool.slots)
    return sharding.replicated(arguments.beside(cache, slots), cache)


def _written_slots(slots: Any, padding_slot: int, cache: torch.Tensor, pool: Pool, q: torch.Tensor, layout: str) -> Any:
    slots = arguments.readable({"q": q}, "slots", slots, _checks.host_integers)
    cache_rules.check_distinct(slots, padding_slot)
    cache_rules.check_slots(slots := _beside(cache, "slots", slots, pool), q, layout)
    return slots


def _offsets(near: Mapping[str, torch.Tensor], offsets: Any, length: int) -> Any:
    """One number is repeated for each of `length` slots."""
    found = arguments.readable(near, "offsets", offsets, _checks.host_array)
    if found.ndim:
        return found
    return found.expand(length) if isinstance(found, torch.Tensor) else np.full(length, found)


def _scale(name: str, scale: _Scale, cache: torch.Tensor, pool: Pool) -> tuple[torch.Tensor | None, float]:
    tensor, number = cache_rules.check_scale(name, scale, cache, pool.heads, (torch.Tensor,))
    if tensor is None:
        return None, number
    arguments.check_tensors(**{"the cache": cache, name: tensor})
    return sharding.replicated(tensor, cache), number
