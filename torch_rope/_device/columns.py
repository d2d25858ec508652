"""Cutting a product's tile by columns. Each thread keeps its own values, so neither function costs anything."""

import triton
import triton.language as tl


@triton.jit
def halves(value: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(value, value.shape[0], 2, value.shape[1] // 2), 0, 2, 1))


@triton.jit
def side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), left.shape[0], 2 * left.shape[1])
