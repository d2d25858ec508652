"""Adding up the partial sums that programs leave, in a fixed order."""

import triton
import triton.language as tl

from torch_rope._device import intrinsics
from torch_rope._runtime.launch import Launcher, Tensors


@triton.jit
def _add(
    source: tl.tensor, target: tl.tensor, block: tl.tensor, size: tl.tuple, COLUMNS: tl.constexpr, ROWS: tl.constexpr
) -> None:
    rows, width = size[0] // 16, size[1]
    column, total = block.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS), tl.full([ROWS, COLUMNS], 0, tl.float32)
    for first in range(0, intrinsics.bound(rows), ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        live = (row < rows) & (column < width)[None, :]
        total += tl.load(source + row * width + column[None, :], live, other=0).to(tl.float32)
    tl.store(target + column, intrinsics.narrow(tl.sum(total, 0), target.dtype.element_ty), column < width)


@triton.jit
def rope_column_sums(ins: tl.tuple, outs: tl.tuple, sizes: tl.tuple, COLUMNS: tl.constexpr, ROWS: tl.constexpr) -> None:
    """A size is the rows times 16, so that Triton sees no difference between two counts, and then the columns."""
    block = tl.program_id(0)
    for member in tl.static_range(len(ins)):
        blocks = tl.cdiv(sizes[member][1], COLUMNS).to(tl.int32)
        if block >= 0 and block < blocks:
            _add(ins[member], outs[member], block, sizes[member], COLUMNS, ROWS)
        block -= blocks


def plan(ins: Tensors, outs: Tensors, sources: Tensors) -> Launcher:
    """Sums each of `ins`, which are contiguous, over its first dimension."""
    widest = max(out.numel() for out in outs)
    columns, rows, warps = (8, 2048, 16) if widest <= 2048 else (32, 512, 16) if len(ins[0]) > 64 else (512, 4, 4)
    sizes = tuple((16 * len(x), out.numel()) for x, out in zip(ins, outs, strict=True))
    programs = sum(triton.cdiv(out.numel(), columns) for out in outs)
    return Launcher(rope_column_sums, programs, (sizes, columns, rows), {"num_warps": warps})
