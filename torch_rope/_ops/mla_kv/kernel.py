"""MLA's split of keys and values, with the rotation of the key that all heads share, and its backward pass."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from shared_specs._rotation import Rotation
from torch_rope._device import angles, indexing, intrinsics, rotate, tiling
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.sources import Sources


@dataclass(frozen=True)
class _Widths:
    plain: int  # the channels of a key that do not rotate
    v_dim: int
    block: int
    summed_heads: int  # how many a backward program adds at once


@triton.jit
def _copy(
    sources: tl.tuple, targets: tl.tuple, live: tl.tensor, READ: tl.constexpr, WRITE: tl.constexpr, WIDTHS: tl.constexpr
) -> None:
    """Each tuple has an entry for the keys and one for the values. Values start at `READ`, and go to `WRITE`."""
    for done in range(0, max(WIDTHS.plain, WIDTHS.v_dim), WIDTHS.block):
        plain = indexing.load(sources[0], live, done, WIDTHS.plain - done, WIDTHS.block)
        value = indexing.load(sources[1], live, READ + done, WIDTHS.v_dim - done, WIDTHS.block)
        indexing.store(targets[0], live, done, WIDTHS.plain - done, plain)
        indexing.store(targets[1], live, WRITE + done, WIDTHS.v_dim - done, value)


@triton.jit
def _lone_head(x: tl.tuple, at: tl.tuple) -> tl.tuple:
    return indexing.heads(x, at, tl.full([1, 1, 1], 0, tl.int32))


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_split_kv(
    kv: tl.tuple,
    k_rope: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    by: tl.tuple,
    tokens: tl.int64,
    inner_size: tl.int64,
    WIDTHS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    TILE: tl.constexpr = FORM.tiles[0]
    run, block = tl.program_id(0) // FORM.blocks, tl.program_id(0) % FORM.blocks
    at = indexing.locate(run.to(tl.int64) * FORM.block_tokens, tokens, inner_size, FORM.block_tokens)
    head, live = indexing.block_heads(block, at, TILE)
    source, target = indexing.heads(kv, at, head), indexing.heads(keys, at, head)
    u, v = rotate.load_pairs(_lone_head(k_rope, at), at[2][:, None, None], 0, FORM.reads_adjacent, FORM)
    _copy((source, source), (target, indexing.heads(values, at, head)), live, WIDTHS.plain, 0, WIDTHS)
    rotated = rotate.rotate_pairs(u, v, angles.per_head(by, at, FORM))
    rotate.store_pairs(target, live, WIDTHS.plain, rotated, FORM.writes_adjacent, FORM)


@triton.jit
def _summed(keys: tl.tuple, tokens: tl.tuple, WIDTHS: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """The rotated channels of all heads, added in float32."""
    HEADS: tl.constexpr = FORM.tiles[0].heads
    sum_u = tl.full([FORM.block_tokens, WIDTHS.summed_heads, FORM.block_pairs], 0, tl.float32)
    sum_v = sum_u
    for first in range(0, HEADS, WIDTHS.summed_heads):
        head = first + tl.arange(0, WIDTHS.summed_heads)[None, :, None]
        live = tokens[2][:, None, None] & (head < HEADS)
        u, v = rotate.load_pairs(indexing.heads(keys, tokens, head), live, WIDTHS.plain, FORM.reads_adjacent, FORM, 0)
        sum_u, sum_v = sum_u + u.to(tl.float32), sum_v + v.to(tl.float32)
    return tl.sum(sum_u, 1, keep_dims=True), tl.sum(sum_v, 1, keep_dims=True)


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_join_kv(
    kv: tl.tuple,
    k_rope: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    by: tl.tuple,
    tokens: tl.int64,
    inner_size: tl.int64,
    WIDTHS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """The same tensors' gradients, the other way. Each run of tokens has one more program, for `k_rope`."""
    TILE: tl.constexpr = FORM.tiles[0]
    run, block = tl.program_id(0) // (FORM.blocks + 1), tl.program_id(0) % (FORM.blocks + 1) - 1
    at = indexing.locate(run.to(tl.int64) * FORM.block_tokens, tokens, inner_size, FORM.block_tokens)
    if block >= 0:
        head, live = indexing.block_heads(block, at, TILE)
        sources, target = (
            (indexing.heads(keys, at, head), indexing.heads(values, at, head)),
            indexing.heads(kv, at, head),
        )
        _copy(sources, (target, target), live, 0, WIDTHS.plain, WIDTHS)
    else:
        u, v = _summed(keys, at, WIDTHS, FORM)
        u, v = rotate.rotate_pairs(u, v, angles.per_head(by, at, FORM))
        dtype: tl.constexpr = k_rope.data.dtype.element_ty
        sums = intrinsics.narrow(u, dtype), intrinsics.narrow(v, dtype)
        rotate.store_pairs(_lone_head(k_rope, at), at[2][:, None, None], 0, sums, FORM.writes_adjacent, FORM)


def launch(plan: Plan, sources: Sources, rotation: Rotation, layout: str, joins: bool, **tensors: torch.Tensor) -> None:
    """`tensors` holds `kv`, `k_rope`, `keys` and `values`. Where it `joins`, the rotation is the transposed one."""
    keys, walk = tensors["keys"], indexing.Walk(tensors["keys" if joins else "kv"], layout)
    form = tiling.choose_form([keys], layout, sources, rotation, tiling.Tuning())
    plain, value = keys.shape[-1] - 2 * rotation.pairs, tensors["values"].shape[-1]
    block = min(tiling.power_above(max(plain, value)), 2 * tiling.power_above(keys.shape[-1]), 512)
    summed = min(4 * form.tiles[0].block_heads, tiling.power_above(form.tiles[0].heads))
    plan.launch(
        rope_join_kv if joins else rope_split_kv,
        form.runs(walk.tokens) * (form.blocks + joins),
        **dict(zip(tensors, walk.over(*tensors.values()), strict=True)),
        by=angles.of(plan, walk, sources, rotation),
        **walk.counts,
        WIDTHS=_Widths(plain, value, block, summed),
        FORM=form,
        num_warps=form.warps,
    )
