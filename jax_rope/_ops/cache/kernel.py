"""The norm, the rotation and the write to a cache in one launch, and the shift of what a cache holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_rope._device import jobs, paging, steps
from jax_rope._device.angles import Angles
from jax_rope._device.indexing import Block, Piece, divide
from jax_rope._device.jobs import Job
from jax_rope._device.parts import WholeHeads
from jax_rope._ops.cache import config
from jax_rope._ops.cache.portable import Gathered
from jax_rope._runtime.slices import Heads
from jax_rope._runtime.sources import Sources
from shared_specs._members import Member, Members, Row
from shared_specs._ops.cache import LATENT, Pool
from shared_specs._rotation import Rotation


class _Target(NamedTuple):
    """Where a launch writes."""

    caches: Sequence[Any]
    cache_layout: str
    slots: jax.Array


class _Rows:
    """The rows that a block's heads have in a cache."""

    def __init__(self, block: Block, slots: Any, pool: Pool, cache_layout: str) -> None:
        *outer, run = block.tokens
        slot = slots[(*outer, run.start)]
        self.exist, self.are_past = (slot >= 0) & (slot < pool.slots), slot >= pool.slots
        page, row = divide(slot, pool.page_size)
        heads = block.at[-1]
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


def write(members: Members, given: Any, rotation: Rotation, cache_layout: str, interpret: bool) -> list[Any]:
    """Each member that is returned, and None for the others."""
    target = _Target((given.k_cache, given.v_cache), cache_layout, given.slots)
    angles = Angles.of(rotation, _by_token(given.sources, given.slots.shape))
    operands = zip(members, given.x, given.weights, given.scales, strict=True)
    groups: list[list[Job]] = []
    for at, (member, x, weight, scale) in enumerate(operands):
        job = _job(member, x, weight, scale, angles, target, interpret)
        # A token's k or v alone is too few bytes for a program. With q too, a program needs too many registers.
        if at and member.row and members[at - 1].row and groups[-1][0].programs == job.programs:
            groups[-1].append(job)
        else:
            groups.append([job])
    results = jobs.run("rope_cache_write", [*map(jobs.together, groups)], True, interpret)
    outs = (out for each in results for out in each)
    return [next(outs).reshape(x.shape) if each.is_returned else None for each, x in zip(members, given.x, strict=True)]


def _job(member: Member, x: Heads, weight: Any, scale: Any, angles: Angles, target: _Target, interpret: bool) -> Job:
    tokens = target.slots.size
    pool = Pool.of(target.caches[0].shape, target.cache_layout)
    cache = None if member.row is None else target.caches[member.row.cache]
    first = 0 if member.row is None else member.row.first_channel
    tuning = config.tuning(tokens, x.dtype.itemsize, *(() if cache is None else (cache.shape[-1], first)))
    x = jax.tree.map(lambda array: array.reshape(tokens, *array.shape[-2:]), x)
    heads = WholeHeads(member, x, weight, angles, 1, tuning, interpret)

    def body(number: Any, x: Any, weight: Any, angles: Angles, slots: Any, cache: Any, scale: Any, *outs: Any) -> Any:
        block = Block(number, heads.tiling)
        parts = heads.load(block.loader(x), heads.read)
        rows = _Rows(block, slots, pool, target.cache_layout)
        gain = heads.load_weight(weight, heads.read)
        cos_sin = heads.cos_sin(angles, block.tokens)
        if scale is not None:
            scales = [
                tile.load_along(scale.at[block.at[-1]], 1) if scale.size > 1 else scale[0] for tile in heads.tiles
            ]
        unless_past = jnp.where(rows.are_past, jnp.float32(jnp.nan), jnp.float32(1))
        factors = [factor * unless_past for factor in heads.factors(angles, block.tokens)]
        parts = steps.forward(heads, member, parts, gain, cos_sin, factors)
        stored = parts if scale is None else list(map(paging.divided, parts, map(paging.divisor, scales)))

        def store() -> None:
            for out in outs:
                block.store(out, heads.pieces(parts, heads.written, out.dtype))
            if cache is not None:
                pl.when(rows.exist)(lambda: rows.store(cache, heads.pieces(stored, heads.written, jnp.float32), first))

        return store

    operands = *heads.operands, target.slots.reshape(heads.tiling.position_shape), cache, scale
    result = (*heads.tiling.shape, heads.width), x.dtype
    return Job(body, heads.tiling.blocks, operands, [result] if member.is_returned else [])


def shift(given: Any, rows: Gathered, rotation: Rotation, cache_layout: str, interpret: bool) -> None:
    """It is a write of what was gathered."""
    members = {Member(rotates=True, is_returned=False, row=Row(0, rows.first)): rows.keys}
    if rows.values is not None:
        members[Member(is_returned=False, row=Row(0, rows.keys.shape[-1]))] = rows.values
    target = _Target([given.k_cache], cache_layout, given.slots)
    angles = Angles.of(rotation, _by_token(given.sources, given.slots.shape))
    work = [jobs.together([_job(member, x, None, None, angles, target, interpret)]) for member, x in members.items()]
    jobs.run("rope_cache_shift", work, True, interpret)
