"""A persistent matrix product, which hands each finished tile to an epilogue."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_rope._device import intrinsics
from torch_rope._runtime import backends
from torch_rope._runtime.launch import Described, Plan
from torch_rope._runtime.op import Tensors, flatten


@dataclass(frozen=True)
class Tile:
    rows: int = 128
    columns: int = 256
    depth: int = 64
    warps: int = 8
    stages: int = 3
    band: int = 16  # tiles


@dataclass(frozen=True)
class _Shape:
    columns: int
    depth: int
    tile: Tile
    firsts: tuple[int, ...] = ()  # With several weights, the first column of each after the first. No tile spans two.


@triton.jit
def _place(tile: tl.tensor, down: tl.tensor, per_run: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """A tile's run, first row and column. Tiles go down a band of rows before they go across, so it stays in L2."""
    TILE: tl.constexpr = SHAPE.tile
    ACROSS: tl.constexpr = (SHAPE.columns + TILE.columns - 1) // TILE.columns
    band, within = tile // (TILE.band * ACROSS), tile % (TILE.band * ACROSS)
    height = tl.minimum(down - band * TILE.band, TILE.band)
    row = band * TILE.band + within % height
    return row // per_run, row % per_run * TILE.rows, within // height


@triton.jit
def _weight_at(weights: tl.tuple, column: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """The weight that holds a column of the product, and which of its rows that is."""
    weight, row = weights[0], column
    for at in tl.static_range(1, len(weights)):
        if column >= SHAPE.firsts[at - 1]:
            weight, row = weights[at], column - SHAPE.firsts[at - 1]
    return weight, row


@triton.jit
def product(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    runs: tl.tensor,
    length: tl.tensor,
    SHAPE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    arguments: tl.tuple,
    SETTINGS: tl.constexpr,
) -> None:
    """`x @ weight.T`, where x is `[runs, length, depth]` and no tile spans two runs. Programs take tiles in turn.

    Each float32 tile goes to `EPILOGUE(tile, run, first row, column of tiles, arguments, SETTINGS)`. Triton
    overlaps that with the next tile's loads only if it does not end in a branch.
    """
    TILE: tl.constexpr = SHAPE.tile
    ACROSS: tl.constexpr = (SHAPE.columns + TILE.columns - 1) // TILE.columns
    per_run = tl.cdiv(length, TILE.rows)
    down = runs * per_run
    start, programs = intrinsics.bound(tl.program_id(0)), intrinsics.bound(tl.num_programs(0))
    finished = tl.program_id(0) - programs  # The epilogue counts for itself, since the loads run tiles ahead of it.
    for tile in tl.range(start, intrinsics.bound(down * ACROSS), programs, flatten=True):
        run, first, column = _place(tile, down, per_run, SHAPE)
        matrix, row = _weight_at(weight if len(SHAPE.firsts) > 0 else (weight,), column * TILE.columns, SHAPE)
        total = tl.full([TILE.rows, TILE.columns], 0, tl.float32)
        for done in range(0, SHAPE.depth, TILE.depth):
            left = tl.reshape(x.load([run, first, done]), TILE.rows, TILE.depth)
            total = intrinsics.dot(left, matrix.load([row, done]).T, total)
        finished += programs
        run, first, column = _place(finished, down, per_run, SHAPE)
        EPILOGUE(total, run, first, column, arguments, SETTINGS)


class Product:
    """The host's side. `dims` are the dimensions of `x` along which tokens are counted, outer first."""

    def __init__(
        self, plan: Plan, x: torch.Tensor, weight: torch.Tensor | Tensors, layout: str, tile: Tile, by_batch: bool
    ) -> None:
        """`layout` is that of `x`. Unless `by_batch`, a tile may span two batch rows, if memory allows."""
        x, weights = _readable(plan, x), [_readable(plan, each) for each in flatten(weight)]
        *firsts, columns = itertools.accumulate(triton.cdiv(len(each), tile.columns) * tile.columns for each in weights)
        self.dims = sorted(range(x.ndim - 1), key=lambda dim: (x.shape[dim] > 1, -x.stride()[dim]))
        outer, inner = self.dims[0], self.dims[-1]
        runs, length = 1, x.shape[:-1].numel()
        if x.ndim == 3 and (by_batch or (x.shape[outer] > 1 and x.stride(outer) != x.stride(inner) * x.shape[inner])):
            self.dims = outer, inner = [layout.index(letter) for letter in "bs"]
            runs, length = x.shape[outer], x.shape[inner]
        shape = [runs, length, x.shape[-1]]
        steps = [x.stride(dim) if size > 1 else 16 for dim, size in ((outer, runs), (inner, length))]
        tiles = runs * triton.cdiv(length, tile.rows) * (columns // tile.columns)
        self.programs = min(tiles, backends.processors(plan.device))
        self.weights = [
            Described(each, lambda it: TensorDescriptor.from_tensor(it, [tile.columns, tile.depth])) for each in weights
        ]
        self.arguments: dict[str, Any] = {
            "x": Described(x, lambda x: TensorDescriptor(x, shape, [*steps, 1], [1, tile.rows, tile.depth])),
            "weight": self.weights[0],
            "runs": runs,
            "length": length,
            "SHAPE": _Shape(columns, x.shape[-1], tile, tuple(firsts)),
            "num_warps": tile.warps,
            # With one step in depth, Triton would pipeline the epilogue's loads, and can fail at that.
            "num_stages": tile.stages if x.shape[-1] > tile.depth else 1,
        }


def _readable(plan: Plan, matrix: torch.Tensor) -> torch.Tensor:
    """`matrix`, or a copy of it if the tensor memory accelerator cannot follow its strides."""
    *steps, last = matrix.stride()
    fits = last == 1 and plan.is_aligned(matrix) and all(step and not step * matrix.itemsize % 16 for step in steps)
    return matrix if fits else plan.copy(matrix)
