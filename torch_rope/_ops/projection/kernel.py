"""MLA's query projection: a matrix product, with the rotation and the quantisation as its epilogue.

A tile's columns are cut into chunks of `rotary_dim`, and a head's last chunk is the one that rotates.
"""

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from shared_specs._rotation import decode
from torch_rope._device import angles as factors
from torch_rope._device import indexing as walk
from torch_rope._device import intrinsics, tiling
from torch_rope._device import rotate as maths
from torch_rope._ops.mxfp8 import kernel as mxfp8
from torch_rope._ops.mxfp8.kernel import BLOCK
from torch_rope._runtime.launch import Launcher, Tensors


@dataclasses.dataclass(frozen=True)
class _Shape:
    columns: int
    depth: int
    width: int  # of a head
    which: str  # the directions to quantise, or "" for none
    tile: tiling.Product


@triton.jit
def _put(
    out: tl.tensor, strides: tl.tuple, tokens: tl.tuple, head: tl.tensor, first: tl.tensor, value: tl.tensor
) -> None:
    row = walk.offsets(tokens, walk.in_elements(out, strides[0]), walk.in_elements(out, strides[1]))
    row += head.to(tl.int64) * walk.in_elements(out, strides[2])
    tl.store(out + row[:, None] + (first + tl.arange(0, value.shape[1]))[None, :], value, tokens[2][:, None])


@triton.jit
def _emit(value: tl.tensor, head: tl.tensor, chunk: tl.tensor, target: tl.tuple, SHAPE: tl.constexpr) -> None:
    outs, strides, tokens, groups = target
    first = chunk * value.shape[1]
    if SHAPE.which == "":
        _put(outs[0], strides[0], tokens, head, first, intrinsics.narrow(value, outs[0].dtype.element_ty))
    if SHAPE.which == "rowwise" or SHAPE.which == "both":
        codes, scales = mxfp8.by_rows(value)
        _put(outs[0], strides[0], tokens, head, first, codes)
        _put(outs[1], strides[1], tokens, head, chunk * (value.shape[1] // BLOCK), scales)
    if SHAPE.which == "columnwise" or SHAPE.which == "both":
        # The rows that pad x are zero, but infinite weights would make them NaN.
        codes, scales = mxfp8.by_columns(tl.where(tokens[2][:, None], value, 0.0))
        _put(outs[len(outs) - 2], strides[len(outs) - 2], tokens, head, first, codes)
        _put(outs[len(outs) - 1], strides[len(outs) - 1], groups, head, first, scales)


@triton.jit
def _finish(
    value: tl.tensor, chunk: tl.tensor, found: tl.tuple, target: tl.tuple, SHAPE: tl.constexpr, FORM: tl.constexpr
) -> None:
    """`chunk` is the number of the first chunk of `value`, counted over all heads."""
    ROWS: tl.constexpr = value.shape[0]
    CHUNK: tl.constexpr = 2 * FORM.pairs
    PER_HEAD: tl.constexpr = SHAPE.width // CHUNK
    if value.shape[1] > CHUNK:
        left, right = _halves(value)
        _finish(left, chunk, found, target, SHAPE, FORM)
        _finish(right, chunk + left.shape[1] // CHUNK, found, target, SHAPE, FORM)
    elif SHAPE.columns % SHAPE.tile.columns == 0 or chunk < SHAPE.columns // CHUNK:
        if chunk % PER_HEAD < PER_HEAD - 1:
            _emit(value, chunk // PER_HEAD, chunk % PER_HEAD, target, SHAPE)
        else:
            u, v = tl.split(tl.reshape(value, ROWS, FORM.pairs, 2)) if FORM.reads_adjacent else _halves(value)
            u, v = maths.rotate_pairs(u, v, found)
            pairs = tl.join(u, v) if FORM.writes_adjacent else tl.permute(tl.join(u, v), 0, 2, 1)
            _emit(tl.reshape(pairs, ROWS, CHUNK), chunk // PER_HEAD, chunk % PER_HEAD, target, SHAPE)


@triton.jit
def _halves(value: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(value, value.shape[0], 2, value.shape[1] // 2), 0, 2, 1))


@triton.jit(do_not_specialize=[*walk.LENGTHS, "length"])
def rope_project_q(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    outs: tl.tuple,
    sources: tl.tuple,
    constants: tl.tensor,
    out_strides: tl.tuple,
    table_strides: tl.tuple,
    row_count: tl.int64,
    axis_stride: tl.int64,
    outer_stride: tl.int64,
    inner_stride: tl.int64,
    tokens: tl.int32,
    inner_size: tl.int32,
    cos_scale: tl.float32,
    sin_scale: tl.float32,
    length: tl.int32,
    SHAPE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """x is `[runs, length, depth]`, and no tile spans two runs. Programs stay, and take tiles in turn."""
    TILE: tl.constexpr = SHAPE.tile
    ACROSS: tl.constexpr = (SHAPE.columns + TILE.columns - 1) // TILE.columns
    angles = sources, constants, table_strides, row_count, axis_stride, outer_stride, inner_stride, cos_scale, sin_scale
    per_run = tl.cdiv(length, TILE.rows)
    down = tokens // length * per_run
    start, programs = intrinsics.bound(tl.program_id(0)), intrinsics.bound(tl.num_programs(0))
    for tile in tl.range(start, intrinsics.bound(down * ACROSS), programs, flatten=True):
        # Tiles go down a band of rows before they go across, so that the band stays in the L2 cache.
        band, within = tile // (TILE.band * ACROSS), tile % (TILE.band * ACROSS)
        height = tl.minimum(down - band * TILE.band, TILE.band)
        row, column = band * TILE.band + within % height, within // height
        run, first = row // per_run, row % per_run * TILE.rows
        total = tl.full([TILE.rows, TILE.columns], 0, tl.float32)
        for done in range(0, SHAPE.depth, TILE.depth):
            left = tl.reshape(x.load([run, first, done]), TILE.rows, TILE.depth)
            total = intrinsics.dot(left, weight.load([column * TILE.columns, done]).T, total)

        outer, inner, live = walk.locate(run * length + first, (run + 1) * length, inner_size, TILE.rows)
        at = outer.to(tl.int64), inner.to(tl.int64), live
        group = first // BLOCK + tl.arange(0, TILE.rows // BLOCK)
        groups = run.to(tl.int64), group.to(tl.int64), group * BLOCK < length
        chunk = column * (TILE.columns // (2 * FORM.pairs))
        _finish(total, chunk, factors.per_token(angles, at, FORM), (outs, out_strides, at, groups), SHAPE, FORM)
        tl.store(outs[0], 0, tile < 0)  # Writes nothing. Triton fails to flatten a loop that ends in a branch.


def plan(ins: Tensors, outs: Tensors, sources: Tensors, key: str, layout: str, which: str, processors: int) -> Launcher:
    (x, weight), query, tile = ins, outs[0], tiling.PRODUCT
    # Tokens run on from one batch row to the next, if memory allows and no columnwise block would span the two.
    dims = sorted(range(x.ndim - 1), key=lambda dim: (x.shape[dim] > 1, -x.stride()[dim]))
    outer, inner = dims[0], dims[-1]
    runs, length = 1, x.shape[:-1].numel()
    by_columns = which in ("columnwise", "both")
    if x.ndim == 3 and (by_columns or (x.shape[outer] > 1 and x.stride(outer) != x.stride(inner) * x.shape[inner])):
        dims = outer, inner = [layout.replace("h", "").index(letter) for letter in "bs"]
        runs, length = x.shape[outer], x.shape[inner]
    steps = [x.stride(dim) if size > 1 else 16 for dim, size in ((outer, runs), (inner, length))]
    order = walk.Walk(query, sources, decode(key), layout, [dim + (dim >= layout.index("h")) for dim in dims])
    form = dataclasses.replace(order.form([query], tiling.ROTATION), block_tokens=tile.rows)

    def describe(ins: Tensors) -> tuple[Any, ...]:
        return (
            TensorDescriptor(ins[0], [runs, length, x.shape[-1]], [*steps, 1], [1, tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(ins[1], [tile.columns, tile.depth]),
        )

    tiles = runs * triton.cdiv(length, tile.rows) * triton.cdiv(len(weight), tile.columns)
    arguments = (*order.arguments(outs), length, _Shape(len(weight), x.shape[-1], query.shape[-1], which, tile), form)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return Launcher(rope_project_q, min(tiles, processors), arguments, options, key, describe)


def readable(matrix: torch.Tensor) -> torch.Tensor:
    """`matrix`, or a copy of it if the tensor memory accelerator cannot follow its strides."""
    *steps, last = matrix.stride()
    fits = last == 1 and not matrix.data_ptr() % 16 and all(step and not step * matrix.itemsize % 16 for step in steps)
    return matrix if fits else matrix.clone(memory_format=torch.contiguous_format)
