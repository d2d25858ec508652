"""MLA's query projection: a matrix product, with the rotation and the quantisation as its epilogue.

A tile's columns are cut into chunks of `rotary_dim`, and a head's last chunk is the one that rotates.
"""

import dataclasses
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from shared_specs import _layouts
from shared_specs._ops import blocked_scales
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._rotation import Rotation
from torch_rope._device import angles, columns, gemm, indexing, intrinsics, quantize, rotate
from torch_rope._device.angles import Angles, Turn
from torch_rope._device.indexing import Strided, Tokens
from torch_rope._device.quantize import BLOCK
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Tensors
from torch_rope._runtime.sources import Sources


class _Blocked(NamedTuple):
    """Blocked scales. The integers are `indexing.hidden`, since they change with the number of tokens."""

    data: torch.Tensor
    outer: int  # These two steps number the tokens, or the columnwise blocks of them, in the order of the codes.
    inner: int
    columns: int


class _Outs(NamedTuple):
    """What was not asked for is empty."""

    query: Strided | tuple[()] = ()
    rowwise: Strided | tuple[()] = ()
    rowwise_scales: Strided | _Blocked | tuple[()] = ()
    columnwise: Strided | tuple[()] = ()
    columnwise_scales: Strided | _Blocked | tuple[()] = ()


@dataclasses.dataclass(frozen=True)
class _Query:
    heads: int
    width: int
    ragged: bool  # whether the last tile reaches past the last head
    turn: Turn
    blocked: bool  # whether the scales are


@triton.jit
def _put(out: tl.tuple, tokens: Tokens, head: tl.tensor, first: tl.tensor, value: tl.tensor) -> None:
    row = indexing.offsets(tokens, indexing.in_elements(out, out.outer), indexing.in_elements(out, out.inner))
    row += head.to(tl.int64) * indexing.in_elements(out, out.head)
    tl.store(out.data + row[:, None] + (first + tl.arange(0, value.shape[1]))[None, :], value, tokens.live[:, None])


@triton.jit
def _put_blocked(out: tl.tuple, tokens: Tokens, first: tl.tensor, scales: tl.tensor, ROWWISE: tl.constexpr) -> None:
    """`first` counts over all heads. Columnwise, the GEMM's matrix is the transpose of the query."""
    down = indexing.offsets(tokens, indexing.revealed(out.outer), indexing.revealed(out.inner))[:, None]
    across = (first + tl.arange(0, scales.shape[1]))[None, :]
    width = indexing.revealed(out.columns)
    at = quantize.blocked_offset(down, across, width) if ROWWISE else quantize.blocked_offset(across, down, width)
    tl.store(out.data + at, scales, tokens.live[:, None])


@triton.jit
def _emit(value: tl.tensor, head: tl.tensor, chunk: tl.tensor, target: tl.tuple, QUERY: tl.constexpr) -> None:
    outs, tokens, groups = target
    first = chunk * value.shape[1]
    if len(outs.query) > 0:
        _put(outs.query, tokens, head, first, intrinsics.narrow(value, outs.query.data.dtype.element_ty))
    if len(outs.rowwise) > 0:
        codes, scales = quantize.by_rows(value)
        _put(outs.rowwise, tokens, head, first, codes)
        if QUERY.blocked:
            _put_blocked(outs.rowwise_scales, tokens, (head * QUERY.width + first) // BLOCK, scales, True)
        else:
            _put(outs.rowwise_scales, tokens, head, chunk * (value.shape[1] // BLOCK), scales)
    if len(outs.columnwise) > 0:
        # The rows that pad x are zero, but infinite weights would make them NaN.
        codes, scales = quantize.by_columns(tl.where(tokens.live[:, None], value, 0.0))
        _put(outs.columnwise, tokens, head, first, codes)
        if QUERY.blocked:
            _put_blocked(outs.columnwise_scales, groups, head * QUERY.width + first, scales, False)
        else:
            _put(outs.columnwise_scales, groups, head, first, scales)


@triton.jit
def _finish(value: tl.tensor, chunk: tl.tensor, cos_sin: tl.tuple, target: tl.tuple, QUERY: tl.constexpr) -> None:
    """`chunk` is the number of the first chunk of `value`, counted over all heads."""
    TURN: tl.constexpr = QUERY.turn
    CHUNK: tl.constexpr = 2 * TURN.pairs
    PER_HEAD: tl.constexpr = QUERY.width // CHUNK
    if value.shape[1] > CHUNK:
        left, right = columns.halves(value)
        _finish(left, chunk, cos_sin, target, QUERY)
        _finish(right, chunk + left.shape[1] // CHUNK, cos_sin, target, QUERY)
    elif not QUERY.ragged or chunk < QUERY.heads * PER_HEAD:
        if chunk % PER_HEAD < PER_HEAD - 1:
            _emit(value, chunk // PER_HEAD, chunk % PER_HEAD, target, QUERY)
        else:
            _emit(rotate.rotate_columns(value, cos_sin, TURN), chunk // PER_HEAD, chunk % PER_HEAD, target, QUERY)


@triton.jit
def _epilogue(
    tile: tl.tensor, run: tl.tensor, first: tl.tensor, column: tl.tensor, arguments: tl.tuple, QUERY: tl.constexpr
) -> None:
    outs, by, length, inner_size = arguments
    TURN: tl.constexpr = QUERY.turn
    ROWS: tl.constexpr = tile.shape[0]
    outer, inner, live = indexing.locate(run * length + first, (run + 1) * length, inner_size, ROWS)
    at = Tokens(outer.to(tl.int64), inner.to(tl.int64), live)
    group = first // BLOCK + tl.arange(0, ROWS // BLOCK)
    groups = Tokens(run.to(tl.int64), group.to(tl.int64), group * BLOCK < length)
    chunk = column * (tile.shape[1] // (2 * TURN.pairs))
    _finish(tile, chunk, angles.per_token(by, at, TURN), (outs, at, groups), QUERY)
    tl.store(by.frequencies, 0, run < 0)  # Writes nothing, but keeps the epilogue from ending in a branch.


@triton.jit(do_not_specialize=["runs", "length", "inner_size"])
def rope_project_q(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    outs: tl.tuple,
    by: Angles,
    runs: tl.int32,
    length: tl.int32,
    inner_size: tl.int32,
    SHAPE: tl.constexpr,
    QUERY: tl.constexpr,
) -> None:
    gemm.product(x, weight, runs, length, SHAPE, _epilogue, (outs, by, length, inner_size), QUERY)


def launch(
    plan: Plan,
    x: torch.Tensor,
    weight: torch.Tensor,
    sources: Sources,
    outs: Tensors,
    rotation: Rotation,
    layout: str,
    which: str,
    blocked: bool,
) -> None:
    """`which` is empty if the query is not quantised."""
    tile = gemm.Tile()
    query = outs[0]
    head_dim = layout.index("h")
    # A columnwise block must not span two batch rows.
    product = gemm.Product(plan, x, weight, layout.replace("h", ""), tile, by_batch=which in ("columnwise", "both"))
    walk = indexing.Walk(query, layout, [dim + (dim >= head_dim) for dim in product.dims])
    by, turn = angles.arguments(plan, walk, sources, rotation).values()
    plan.launch(
        rope_project_q,
        product.programs,
        **product.arguments,
        outs=_quantised(walk, outs, which, blocked) if which else _Outs(*walk.over(query)),
        by=by,
        inner_size=walk.inner_size,
        QUERY=_Query(query.shape[head_dim], query.shape[-1], len(weight) % tile.columns > 0, turn, blocked),
    )


def _quantised(walk: indexing.Walk, outs: Tensors, which: str, blocked: bool) -> _Outs:
    shape, parts = outs[0].shape, list[Strided | _Blocked]()
    axes = mxfp8_rules.block_axes(which, len(shape), _layouts.token_axis(walk.layout))
    for axis, codes, scales in zip(axes, outs[::2], outs[1::2], strict=True):
        parts += walk.over(codes.view(torch.uint8))
        parts += [_blocked(walk, scales, shape, axis)] if blocked else walk.over(scales)
    return _Outs((), *[part or () for part in mxfp8_rules.fields(which, parts)])


def _blocked(walk: indexing.Walk, scales: torch.Tensor, shape: torch.Size, axis: int) -> _Blocked:
    """`shape` is that of the codes, whose blocks run along `axis`."""
    tokens = torch.empty(mxfp8_rules.scales_shape(shape, axis)[:-2], device="meta")
    _, width = blocked_scales.grid(shape, _layouts.token_axis(walk.layout), axis)
    return _Blocked(scales, *map(indexing.hidden, [*indexing.steps(tokens, walk.outer, walk.inner), width]))
