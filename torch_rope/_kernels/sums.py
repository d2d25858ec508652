"""Adding up the partial sums that programs leave, in a fixed order."""

from dataclasses import dataclass

import triton
import triton.language as tl

from torch_rope._kernels import intrinsics
from torch_rope._kernels.launch import Launcher, Tensors


@dataclass(frozen=True)
class _Tile:
    width: int
    rows: int
    columns: int

    @property
    def blocks(self) -> int:
        return -(-self.width // self.columns)


@triton.jit
def rope_column_sums(ins: tl.tuple, outs: tl.tuple, rows: tl.tuple, TILES: tl.constexpr) -> None:
    """`rows` are times 16, so that Triton sees no difference between one count and another."""
    block = tl.program_id(0)
    for member in tl.static_range(len(ins)):
        if block >= 0 and block < TILES[member].blocks:
            _add(ins[member], outs[member], block, rows[member] // 16, TILES, member)
        block -= TILES[member].blocks


@triton.jit
def _add(
    source: tl.tensor, target: tl.tensor, block: tl.tensor, rows: tl.tensor, TILES: tl.constexpr, MEMBER: tl.constexpr
) -> None:
    TILE: tl.constexpr = TILES[MEMBER]
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    columns: tl.constexpr = TILE.width
    column, total = block * COLUMNS + tl.arange(0, COLUMNS), tl.full([ROWS, COLUMNS], 0, tl.float32)
    for first in range(0, intrinsics.bound(rows), ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total += tl.load(source + row * columns + column[None, :], (row < rows) & (column < columns)[None, :], other=0)
    tl.store(target + column, intrinsics.narrow(tl.sum(total, 0), target.dtype.element_ty), column < columns)


def plan(ins: Tensors, outs: Tensors, sources: Tensors) -> Launcher:
    """Sums each of `ins`, which are contiguous float32, over its first dimension."""
    tiles = tuple(_Tile(out.numel(), *((32, 256) if out.numel() > 2048 else (2048, 8))) for out in outs)
    arguments = tuple(16 * len(x) for x in ins), tiles
    return Launcher(rope_column_sums, sum(tile.blocks for tile in tiles), arguments, {"num_warps": 16})
