"""The norm, the rotation and the write to a cache in one launch, and the shift of what a cache holds."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_rope._device import jobs, paging
from jax_rope._device.angles import Angles
from jax_rope._device.indexing import Block, Piece, divide, merged, merged_sources
from jax_rope._device.jobs import Job
from jax_rope._device.rms_norm import WholeHeads, times
from jax_rope._device.rotate import Pairs
from jax_rope._ops.cache import config
from jax_rope._ops.cache.portable import Gathered
from jax_rope._runtime.slices import Heads, copied, window_of
from jax_rope._runtime.sources import Sources
from shared_specs._ops import cache as cache_rules
from shared_specs._ops.cache import LATENT, Pool
from shared_specs._qk_norm import Options
from shared_specs._rotation import Rotation


class _Member(NamedTuple):
    """What becomes of q, k or v."""

    x: Heads
    weight: Any
    norm: Options | None
    rotation: Rotation
    is_returned: bool
    cache: Any = None
    first: int = 0  # its first channel in a row of the cache
    scale: Any = None


class _Rows:
    """The rows that a block's heads have in a cache."""

    def __init__(self, block: Block, slots: Any, pool: Pool, cache_layout: str) -> None:
        *outer, run = block.tokens
        slot = slots[(*outer, run.start)]
        self.exist, self.are_past = (slot >= 0) & (slot < pool.slots), slot >= pool.slots
        (page, row), heads = divide(slot, pool.page_size), block.at[-1]
        self._at = jax.ds(page, 1), *{"nhd": [row, heads], "hnd": [heads, row], LATENT: [jax.ds(row, 1)]}[cache_layout]

    def store(self, cache: Any, pieces: list[Piece], start: int) -> None:
        for tile, first, value in pieces:
            tile.store(cache.at[(*self._at, jax.ds(start + first, tile.channels))], paging.narrowed(value, cache.dtype))


def _by_token(sources: Sources, tokens: tuple[int, ...]) -> Sources:
    """As for layout "thd", with entries for each token."""

    def flat(part: jax.Array) -> jax.Array:
        rest = part.shape[1 + len(tokens) :]
        return jnp.broadcast_to(part, (len(part), *tokens, *rest)).reshape(len(part), -1, *rest)

    return sources.map(flat)


def _still(rotation: Rotation) -> Rotation:
    """One that has no pairs."""
    return dataclasses.replace(rotation, pairing="half", placement="leading", frequencies=())


def write(
    given: Any, rotation: Rotation, cache_layout: str, norm: Options | None, return_key: bool, interpret: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Returns q and k."""
    shares_rows, (norm, v_norm) = given.v_cache is None, (None, norm) if cache_layout == LATENT else (norm, None)
    firsts = cache_rules.first_channels(given.k.shape[-1], given.v.shape[-1], cache_layout, shares_rows)
    v_cache = given.k_cache if shares_rows else given.v_cache
    members = (
        _Member(given.q, given.weights[0], norm, rotation, True),
        _Member(given.k, given.weights[1], norm, rotation, return_key, given.k_cache, firsts[0], given.scales[0]),
        _Member(given.v, given.weights[2], v_norm, _still(rotation), False, v_cache, firsts[1], given.scales[1]),
    )
    sources, pool = _by_token(given.sources, given.slots.shape), Pool.of(given.k_cache.shape, cache_layout)
    first, *rest = [_job(member, given.slots, sources, pool, cache_layout, interpret) for member in members]
    # A token's k or v alone is too few bytes for a program. With q too, a program needs too many registers.
    groups = [[first], rest] if rest[0].programs == rest[1].programs else [[first], rest[:1], rest[1:]]
    q, *k = itertools.chain(*jobs.run("rope_cache_write", [*map(jobs.together, groups)], True, interpret))
    return q.reshape(given.q.shape), k[0].reshape(given.k.shape) if return_key else None


def _job(member: _Member, slots: jax.Array, sources: Sources, pool: Pool, cache_layout: str, interpret: bool) -> Job:
    x, norm, rotation, width = member.x, member.norm, member.rotation, member.x.shape[-1]
    across = norm is not None and norm.across_heads
    if across and (window := window_of(x)) and window.size < x.shape[-2]:  # A block's heads must be neighbours.
        x = copied(x)
    x = jax.tree.map(lambda array: array.reshape(slots.size, *array.shape[-2:]), x)
    alignments = () if member.cache is None else (member.cache.shape[-1], member.first)
    angles = Angles.of(rotation, sources)
    heads = WholeHeads(
        x, angles, config.tuning(slots.size, x.dtype.itemsize, *alignments), 1 if across else None, interpret
    )
    cut, read, written = heads.tiling, Pairs.read(rotation, width), Pairs.written(rotation, width)

    def body(number: Any, x: Any, weight: Any, angles: Angles, slots: Any, cache: Any, scale: Any, *outs: Any) -> Any:
        block = Block(number, cut)
        parts, rows = heads.load(block.loader(x), read), _Rows(block, slots, pool, cache_layout)
        gains, factors = heads.gains(weight, read, bool(norm and norm.zero_centered)), heads.factors(angles, block)
        if scale is not None:
            scales = [
                tile.load_along(scale.at[block.at[-1]], 1) if scale.size > 1 else scale[0] for tile in heads.tiles
            ]
        parts = heads.rotate(times(heads.normalise(parts, norm.eps)[0], gains) if norm else parts, factors)
        if cache is None:
            parts = [part * jnp.where(rows.are_past, jnp.float32(jnp.nan), jnp.float32(1)) for part in parts]
        kept = parts if scale is None else list(map(paging.divided, parts, map(paging.divisor, scales)))

        def store() -> None:
            for out in outs:
                block.store(out, heads.pieces(parts, written, out.dtype))
            if cache is not None:
                pl.when(rows.exist)(lambda: rows.store(cache, heads.pieces(kept, written, jnp.float32), member.first))

        return store

    weight = member.weight.reshape(-1, width) if across and member.weight is not None else member.weight
    by = angles.with_sources(merged_sources(sources, cut)) if rotation.pairs else None
    operands = merged(x, cut), weight, by, slots.reshape(cut.position_shape), member.cache, member.scale
    return Job(body, cut.blocks, operands, [((*cut.shape, width), x.dtype)] * member.is_returned)


def shift(given: Any, rows: Gathered, rotation: Rotation, cache_layout: str, interpret: bool) -> None:
    """It is a write of what was gathered."""
    members = [_Member(rows.keys, None, None, rotation, False, given.k_cache, rows.first)]
    if rows.values is not None:
        members.append(_Member(rows.values, None, None, _still(rotation), False, given.k_cache, rows.keys.shape[-1]))
    sources, pool = _by_token(given.sources, given.slots.shape), Pool.of(given.k_cache.shape, cache_layout)
    each = [jobs.together([_job(member, given.slots, sources, pool, cache_layout, interpret)]) for member in members]
    jobs.run("rope_cache_shift", each, True, interpret)
