"""RMS normalisation of each head and its rotation in one pass, and the backward pass of both."""

import math

import torch
import triton
import triton.language as tl

from shared_specs import _layouts
from shared_specs._rotation import decode
from torch_rope._device import angles as factors
from torch_rope._device import indexing as walk
from torch_rope._device import intrinsics, tiling
from torch_rope._device import rotate as maths
from torch_rope._runtime.launch import Launcher, Tensors


@triton.jit
def _load(heads: tl.tuple, live: tl.tensor, ADJACENT: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """Whole heads in float32: the pairs' first channels, their second, and the others. Masked ones are zero."""
    u, v = walk.load_pairs(heads, live, TILE.start, ADJACENT, FORM, 0)
    kept = 0.0
    if TILE.kept > 0:
        kept = walk.load(heads, live, TILE.kept_start, TILE.kept, TILE.block_kept, 0).to(tl.float32)
    return u.to(tl.float32), v.to(tl.float32), kept


@triton.jit
def _store(
    heads: tl.tuple, live: tl.tensor, parts: tl.tuple, ADJACENT: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> None:
    dtype: tl.constexpr = heads[0].dtype.element_ty
    pairs = intrinsics.narrow(parts[0], dtype), intrinsics.narrow(parts[1], dtype)
    walk.store_pairs(heads, live, TILE.start, pairs, ADJACENT, FORM)
    if TILE.kept > 0:
        walk.store(heads, live, TILE.kept_start, TILE.kept, intrinsics.narrow(parts[2], dtype))


@triton.jit
def _row(first: tl.tensor) -> tl.tuple:
    """A contiguous vector, as the one head of one token."""
    return first + tl.full([1, 1, 1], 0, tl.int32), 1


@triton.jit
def _mean(a: tl.tuple, b: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Of `a * b` over each head."""
    total = tl.sum(a[0] * b[0] + a[1] * b[1], 2, keep_dims=True)
    if TILE.kept > 0:
        total += tl.sum(intrinsics.term(a[2], b[2]), 2, keep_dims=True)
    return total * (1.0 / (2 * FORM.pairs + TILE.kept))


@triton.jit
def _times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@triton.jit
def _plus(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@triton.jit
def _scaled(a: tl.tuple, by: tl.tensor) -> tl.tuple:
    return _times(a, (by, by, by))


@triton.jit
def _detached(row: tl.tensor) -> tl.tensor:
    """As in `factors.per_head`. Otherwise Triton computes everything twice, once in the layout of the weights."""
    return tl.reshape(row, 1, row.shape[2])[:, None, :]


@triton.jit
def _gain(
    weight: tl.tensor, ADJACENT: tl.constexpr, CENTRED: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    u, v, kept = _load(_row(weight), True, ADJACENT, TILE, FORM)
    gain = _detached(u), _detached(v), _detached(kept) if TILE.kept > 0 else kept
    return _plus(gain, (1.0, 1.0, 1.0)) if CENTRED else gain


@triton.jit
def _forward_block(
    tensors: tl.tuple,
    block: tl.tensor,
    tokens: tl.tuple,
    angles: tl.tuple,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    MEMBER: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    TILE: tl.constexpr = FORM.tiles[MEMBER]
    x, x_strides, out, out_strides, weight = tensors
    head = (block - TILE.first_block) * TILE.block_heads + tl.arange(0, TILE.block_heads)[None, :, None]
    live = tokens[2][:, None, None] & (head < TILE.heads)
    parts = _load(walk.heads(x, x_strides, tokens, head), live, FORM.reads_adjacent, TILE, FORM)
    gain = _gain(weight, FORM.reads_adjacent, CENTRED, TILE, FORM)
    found = factors.per_head(angles, tokens, FORM)
    u, v, kept = _times(_scaled(parts, tl.rsqrt(_mean(parts, parts, TILE, FORM) + eps)), gain)
    u, v = maths.rotate_pairs(u, v, found)
    _store(walk.heads(out, out_strides, tokens, head), live, (u, v, kept), FORM.writes_adjacent, TILE, FORM)


@triton.jit
def _backward_blocks(
    tensors: tl.tuple,
    block: tl.tensor,
    span: tl.tuple,
    angles: tl.tuple,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    MEMBER: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """`FORM` is the transposed rotation's, so it reads the gradient's pairing and writes that of x."""
    TILE: tl.constexpr = FORM.tiles[MEMBER]
    x, x_strides, x_grad, x_grad_strides, weight, grad, grad_strides, partials = tensors
    run, end, inner_size = span
    head = (block - TILE.first_block) * TILE.block_heads + tl.arange(0, TILE.block_heads)[None, :, None]
    gain = _gain(weight, FORM.writes_adjacent, CENTRED, TILE, FORM)
    zeros = tl.full([FORM.block_tokens, TILE.block_heads, FORM.block_pairs], 0, tl.float32)
    sum_u, sum_v, sum_kept = (
        zeros,
        zeros,
        tl.full([FORM.block_tokens, TILE.block_heads, TILE.block_kept], 0, tl.float32),
    )
    for step in tl.range(FORM.steps, num_stages=FORM.stages):
        tokens = walk.locate((run * FORM.steps + step) * FORM.block_tokens, end, inner_size, FORM.block_tokens)
        live = tokens[2][:, None, None] & (head < TILE.heads)
        parts = _load(walk.heads(x, x_strides, tokens, head), live, FORM.writes_adjacent, TILE, FORM)
        u, v, kept = _load(walk.heads(grad, grad_strides, tokens, head), live, FORM.reads_adjacent, TILE, FORM)
        u, v = maths.rotate_pairs(u, v, factors.per_head(angles, tokens, FORM))
        scale = tl.rsqrt(_mean(parts, parts, TILE, FORM) + eps)
        unit, gained = _scaled(parts, scale), _times((u, v, kept), gain)
        result = _scaled(_plus(gained, _scaled(unit, -_mean(gained, unit, TILE, FORM))), scale)
        _store(walk.heads(x_grad, x_grad_strides, tokens, head), live, result, FORM.writes_adjacent, TILE, FORM)
        sum_u, sum_v = sum_u + u * unit[0], sum_v + v * unit[1]
        if TILE.kept > 0:
            sum_kept += kept * unit[2]
    row = run * (TILE.end_block - TILE.first_block) + (block - TILE.first_block)
    sums = _total(sum_u), _total(sum_v), _total(sum_kept)
    _store(_row(partials + row * (2 * FORM.pairs + TILE.kept)), True, sums, FORM.writes_adjacent, TILE, FORM)


@triton.jit
def _total(block: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(block, 1, keep_dims=True), 0, keep_dims=True)


@triton.jit(do_not_specialize=walk.LENGTHS)
def rope_rms_norm(
    ins: tl.tuple,
    outs: tl.tuple,
    sources: tl.tuple,
    constants: tl.tensor,
    x_strides: tl.tuple,
    out_strides: tl.tuple,
    grad_strides: tl.tuple,
    table_strides: tl.tuple,
    row_count: tl.int64,
    axis_stride: tl.int64,
    outer_stride: tl.int64,
    inner_stride: tl.int64,
    tokens: tl.int64,
    inner_size: tl.int64,
    cos_scale: tl.float32,
    sin_scale: tl.float32,
    eps: tl.float32,
    CENTRED: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """`ins` is the members and their weights. Backward, the gradients follow, and partial sums follow in `outs`."""
    COUNT: tl.constexpr = len(x_strides)
    run, block = (tl.program_id(0) // FORM.blocks).to(tl.int64), tl.program_id(0) % FORM.blocks
    angles = sources, constants, table_strides, row_count, axis_stride, outer_stride, inner_stride, cos_scale, sin_scale
    for member in tl.static_range(COUNT):
        if block >= FORM.tiles[member].first_block and block < FORM.tiles[member].end_block:
            tensors = ins[member], x_strides[member], outs[member], out_strides[member], ins[COUNT + member]
            if len(grad_strides) == 0:
                at = walk.locate(run * FORM.block_tokens, tokens, inner_size, FORM.block_tokens)
                _forward_block(tensors, block, at, angles, eps, CENTRED, member, FORM)
            else:
                more = ins[2 * COUNT + member], grad_strides[member], outs[COUNT + member]
                _backward_blocks(tensors + more, block, (run, tokens, inner_size), angles, eps, CENTRED, member, FORM)


def plan(
    ins: Tensors, outs: Tensors, sources: Tensors, key: str, layout: str, count: int, eps: float, centred: bool
) -> Launcher:
    """Backward, `key` is the transposed rotation's."""
    xs, grads = ins[:count], ins[2 * count :]
    order = walk.Walk(xs[0], sources, decode(key), layout)
    form = order.form(xs, tiling.NORM_BACKWARD if grads else tiling.NORM)
    arguments = (*order.arguments(xs, outs[:count], grads), eps, centred, form)
    return Launcher(rope_rms_norm, form.runs(order.tokens) * form.blocks, arguments, {"num_warps": form.warps}, key)


def partials(xs: Tensors, key: str, layout: str) -> list[torch.Tensor]:
    """For each member, a row for each backward program's sum."""
    sizes = [(x.shape[layout.index("h")], x.shape[-1]) for x in xs]
    form = tiling.choose_form(sizes, max(x.itemsize for x in xs), decode(key), 1, False, False, tiling.NORM_BACKWARD)
    runs = form.runs(math.prod(_layouts.batch_and_length(xs[0].shape, layout)))
    rows = (runs * (tile.end_block - tile.first_block) for tile in form.tiles)
    return [x.new_empty(count, x.shape[-1], dtype=torch.float32) for x, count in zip(xs, rows, strict=True)]
