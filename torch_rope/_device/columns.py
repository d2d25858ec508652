"""Cutting and joining tiles by columns. Each thread keeps its own values, so none of this costs anything."""

import triton
import triton.language as tl


@triton.jit
def halves(value: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(value, value.shape[0], 2, value.shape[1] // 2), 0, 2, 1))


@triton.jit
def side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), left.shape[0], 2 * left.shape[1])


@triton.jit
def cut(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Into a power of two of equal tiles."""
    if COUNT == 1:
        found: tl.tuple = (value,)
    else:
        left, right = halves(value)
        found = cut(left, COUNT // 2) + cut(right, COUNT // 2)
    return found


@triton.jit
def joined(tiles: tl.tuple, COUNT: tl.constexpr, FIRST: tl.constexpr = 0) -> tl.tensor:
    """A power of two of tiles, side by side. The first stands in for any that are missing."""
    if COUNT == 1:
        found = tiles[FIRST if len(tiles) > FIRST else 0]
    else:
        found = side_by_side(joined(tiles, COUNT // 2, FIRST), joined(tiles, COUNT // 2, FIRST + COUNT // 2))
    return found
