"""MLA's split of keys and values, with the rotation of the key that all heads share, and its backward pass."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from shared_specs._rotation import Rotation
from torch_rope._device import angles, indexing, intrinsics, rotate, tiling
from torch_rope._device.angles import Angles
from torch_rope._device.indexing import Heads, Strided, Tokens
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
def _lone_head(x: Strided, at: Tokens) -> Heads:
    return indexing.heads(x, at, tl.full([1, 1, 1], 0, tl.int32))


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_split_kv(
    kv: Strided,
    k_rope: Strided,
    keys: Strided,
    values: Strided,
    by: Angles,
    tokens: tl.int64,
    inner_size: tl.int64,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    TILE: tl.constexpr = BLOCKS.tiles[0]
    run, block = indexing.run_and_block(BLOCKS.count)
    at = indexing.locate(run * BLOCKS.tokens, tokens, inner_size, BLOCKS.tokens)
    head, live = indexing.block_heads(block, at, TILE)
    source, target = indexing.heads(kv, at, head), indexing.heads(keys, at, head)
    u, v = rotate.load_pairs(_lone_head(k_rope, at), at.live[:, None, None], 0, TURN.reads_adjacent, TURN)
    _copy((source, source), (target, indexing.heads(values, at, head)), live, WIDTHS.plain, 0, WIDTHS)
    rotated = rotate.rotate_pairs(u, v, angles.per_head(by, at, TURN))
    rotate.store_pairs(target, live, WIDTHS.plain, rotated, TURN.writes_adjacent, False, TURN)


@triton.jit
def _summed(keys: Strided, tokens: Tokens, WIDTHS: tl.constexpr, BLOCKS: tl.constexpr, TURN: tl.constexpr) -> tl.tuple:
    """The rotated channels of all heads, added in float32."""
    HEADS: tl.constexpr = BLOCKS.tiles[0].heads
    sum_u = tl.full([BLOCKS.tokens, WIDTHS.summed_heads, TURN.block_pairs], 0, tl.float32)
    sum_v = sum_u
    for first in range(0, HEADS, WIDTHS.summed_heads):
        head = first + tl.arange(0, WIDTHS.summed_heads)[None, :, None]
        live = tokens.live[:, None, None] & (head < HEADS)
        u, v = rotate.load_pairs(indexing.heads(keys, tokens, head), live, WIDTHS.plain, TURN.reads_adjacent, TURN, 0)
        sum_u, sum_v = sum_u + u.to(tl.float32), sum_v + v.to(tl.float32)
    return tl.sum(sum_u, 1, keep_dims=True), tl.sum(sum_v, 1, keep_dims=True)


@triton.jit(do_not_specialize=indexing.COUNTS)
def rope_split_kv_backward(
    kv: Strided,
    k_rope: Strided,
    keys: Strided,
    values: Strided,
    by: Angles,
    tokens: tl.int64,
    inner_size: tl.int64,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    """The same tensors' gradients, the other way. Each run of tokens has one more program, for `k_rope`."""
    TILE: tl.constexpr = BLOCKS.tiles[0]
    run, block = indexing.run_and_block(BLOCKS.count + 1)
    at = indexing.locate(run * BLOCKS.tokens, tokens, inner_size, BLOCKS.tokens)
    if block > 0:
        head, live = indexing.block_heads(block - 1, at, TILE)
        sources = indexing.heads(keys, at, head), indexing.heads(values, at, head)
        target = indexing.heads(kv, at, head)
        _copy(sources, (target, target), live, 0, WIDTHS.plain, WIDTHS)
    else:
        u, v = _summed(keys, at, WIDTHS, BLOCKS, TURN)
        u, v = rotate.rotate_pairs(u, v, angles.per_head(by, at, TURN))
        dtype: tl.constexpr = k_rope.data.dtype.element_ty
        sums = intrinsics.narrow(u, dtype), intrinsics.narrow(v, dtype)
        rotate.store_pairs(_lone_head(k_rope, at), at.live[:, None, None], 0, sums, TURN.writes_adjacent, False, TURN)


def launch(
    plan: Plan, sources: Sources, rotation: Rotation, layout: str, is_backward: bool, **tensors: torch.Tensor
) -> None:
    """`tensors` holds `kv`, `k_rope`, `keys` and `values`. Backward, the rotation is the transposed one."""
    keys = tensors["keys"]
    walk = indexing.Walk(keys if is_backward else tensors["kv"], layout)
    blocks = tiling.choose((tiling.ROTATED,), [tiling.Located(keys)], layout, rotation, tiling.Tuning())
    (tile,) = blocks.tiles
    v_dim = tensors["values"].shape[-1]
    block = min(tiling.padded(max(tile.kept, v_dim)), 2 * tiling.padded(tile.width), 512)
    summed_heads = min(4 * tile.block_heads, tiling.padded(tile.heads))
    plan.launch(
        rope_split_kv_backward if is_backward else rope_split_kv,
        blocks.runs(walk.tokens) * (blocks.count + is_backward),
        **dict(zip(tensors, walk.over(*tensors.values()), strict=True)),
        WIDTHS=_Widths(tile.kept, v_dim, block, summed_heads),
        **angles.arguments(plan, walk, sources, rotation),
        **walk.counts,
        **blocks.arguments,
    )
