"""MLA's split of keys and values, with the rotation of the key that all heads share, and its backward pass."""

from dataclasses import dataclass

import triton
import triton.language as tl

from shared_specs._rotation import decode
from torch_rope._device import angles as factors
from torch_rope._device import indexing as walk
from torch_rope._device import intrinsics, tiling
from torch_rope._device import rotate as maths
from torch_rope._runtime.launch import Launcher, Tensors


@dataclass(frozen=True)
class _Widths:
    plain: int  # the channels of a key that do not rotate
    v_dim: int
    block: int
    summed_heads: int  # how many a backward program adds at once


@triton.jit
def _copy(sources: tl.tuple, targets: tl.tuple, live: tl.tensor, BACKWARD: tl.constexpr, WIDTHS: tl.constexpr) -> None:
    """Each of the two tuples holds the heads of the keys and of the values, which on one side are both `kv`."""
    source_first: tl.constexpr = 0 if BACKWARD else WIDTHS.plain
    target_first: tl.constexpr = WIDTHS.plain if BACKWARD else 0
    for done in range(0, max(WIDTHS.plain, WIDTHS.v_dim), WIDTHS.block):
        plain = walk.load(sources[0], live, done, WIDTHS.plain - done, WIDTHS.block)
        value = walk.load(sources[1], live, source_first + done, WIDTHS.v_dim - done, WIDTHS.block)
        walk.store(targets[0], live, done, WIDTHS.plain - done, plain)
        walk.store(targets[1], live, target_first + done, WIDTHS.v_dim - done, value)


@triton.jit
def _summed(key: tl.tensor, strides: tl.tuple, tokens: tl.tuple, WIDTHS: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """The rotated channels of all heads, added in float32."""
    HEADS: tl.constexpr = FORM.tiles[0].heads
    sum_u = tl.full([FORM.block_tokens, WIDTHS.summed_heads, FORM.block_pairs], 0, tl.float32)
    sum_v = sum_u
    for first in range(0, HEADS, WIDTHS.summed_heads):
        head = first + tl.arange(0, WIDTHS.summed_heads)[None, :, None]
        live = tokens[2][:, None, None] & (head < HEADS)
        u, v = walk.load_pairs(walk.heads(key, strides, tokens, head), live, WIDTHS.plain, FORM.reads_adjacent, FORM, 0)
        sum_u, sum_v = sum_u + u.to(tl.float32), sum_v + v.to(tl.float32)
    return tl.sum(sum_u, 1, keep_dims=True), tl.sum(sum_v, 1, keep_dims=True)


@triton.jit(do_not_specialize=walk.LENGTHS)
def rope_split_kv(
    ins: tl.tuple,
    outs: tl.tuple,
    sources: tl.tuple,
    constants: tl.tensor,
    in_strides: tl.tuple,
    out_strides: tl.tuple,
    table_strides: tl.tuple,
    row_count: tl.int64,
    axis_stride: tl.int64,
    outer_stride: tl.int64,
    inner_stride: tl.int64,
    tokens: tl.int64,
    inner_size: tl.int64,
    cos_scale: tl.float32,
    sin_scale: tl.float32,
    BACKWARD: tl.constexpr,
    WIDTHS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """From `kv` and `k_rope` to key and value. Backward, each run of tokens has one more program, for `k_rope`."""
    TILE: tl.constexpr = FORM.tiles[0]
    extra: tl.constexpr = 1 if BACKWARD else 0
    run, block = tl.program_id(0) // (FORM.blocks + extra), tl.program_id(0) % (FORM.blocks + extra) - extra
    at = walk.locate(run.to(tl.int64) * FORM.block_tokens, tokens, inner_size, FORM.block_tokens)
    angles = sources, constants, table_strides, row_count, axis_stride, outer_stride, inner_stride, cos_scale, sin_scale
    head, lone = (
        block * TILE.block_heads + tl.arange(0, TILE.block_heads)[None, :, None],
        tl.full([1, 1, 1], 0, tl.int32),
    )
    live_tokens = at[2][:, None, None]
    live = live_tokens & (head < TILE.heads)
    source, target = walk.heads(ins[0], in_strides[0], at, head), walk.heads(outs[0], out_strides[0], at, head)
    if not BACKWARD:
        u, v = walk.load_pairs(walk.heads(ins[1], in_strides[1], at, lone), live_tokens, 0, FORM.reads_adjacent, FORM)
        _copy((source, source), (target, walk.heads(outs[1], out_strides[1], at, head)), live, BACKWARD, WIDTHS)
        rotated = maths.rotate_pairs(u, v, factors.per_head(angles, at, FORM))
        walk.store_pairs(target, live, WIDTHS.plain, rotated, FORM.writes_adjacent, FORM)
    elif block >= 0:
        _copy((source, walk.heads(ins[1], in_strides[1], at, head)), (target, target), live, BACKWARD, WIDTHS)
    else:
        sum_u, sum_v = _summed(ins[0], in_strides[0], at, WIDTHS, FORM)
        sum_u, sum_v = maths.rotate_pairs(sum_u, sum_v, factors.per_head(angles, at, FORM))
        dtype: tl.constexpr = outs[1].dtype.element_ty
        sums = intrinsics.narrow(sum_u, dtype), intrinsics.narrow(sum_v, dtype)
        walk.store_pairs(
            walk.heads(outs[1], out_strides[1], at, lone), live_tokens, 0, sums, FORM.writes_adjacent, FORM
        )


def plan(ins: Tensors, outs: Tensors, sources: Tensors, key: str, layout: str, backward: bool) -> Launcher:
    """Backward, `key` is the transposed rotation's."""
    rotation, (keys, values) = decode(key), ins if backward else outs
    order = walk.Walk(ins[0], sources, rotation, layout)
    form = order.form([keys], tiling.SPLIT)
    plain, value = keys.shape[-1] - 2 * rotation.pairs, values.shape[-1]
    block = min(tiling.power_above(max(plain, value)), 2 * tiling.power_above(keys.shape[-1]), 512)
    summed = min(4 * form.tiles[0].block_heads, tiling.power_above(form.tiles[0].heads))
    arguments = (*order.arguments(ins, outs), backward, _Widths(plain, value, block, summed), form)
    programs = form.runs(order.tokens) * (form.blocks + backward)
    return Launcher(rope_split_kv, programs, arguments, {"num_warps": form.warps}, key)
