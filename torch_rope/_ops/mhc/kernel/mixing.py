"""A token's streams as a tuple of blocks, and the sums that its mappings make of them."""

import triton
import triton.language as tl

from torch_rope._device import intrinsics


@triton.jit
def numbers(first: tl.tensor, token: tl.tensor, COUNT: tl.constexpr, live: tl.tensor = None) -> tl.tuple:
    """Each entry of a mapping, for one token or a column of them. A mapping that is None has none."""
    found: tl.tuple = ()
    if first is not None:
        for index in tl.static_range(COUNT):
            at = first + token * COUNT + index
            found += ((tl.load(at) if live is None else tl.load(at, live, other=0)).to(tl.float32),)
    return found


@triton.jit
def load(first: tl.tensor, live: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """`first` points into stream 0."""
    N: tl.constexpr = SIZES.streams
    found: tl.tuple = ()
    for stream in tl.static_range(N):
        found += (tl.load(first + stream * SIZES.width, live, other=0),)
    return found


@triton.jit
def store(at: tl.tensor, value: tl.tensor, live: tl.tensor = None) -> None:
    tl.store(at, intrinsics.narrow(value, at.dtype.element_ty), live)


@triton.jit
def weighted(weights: tl.tuple, xs: tl.tuple) -> tl.tensor:
    total = weights[0] * xs[0].to(tl.float32)
    for j in tl.static_range(1, len(xs)):
        total = tl.fma(weights[j], xs[j].to(tl.float32), total)
    return total


@triton.jit
def mixed(
    STREAM: tl.constexpr,
    xs: tl.tuple,
    matrix: tl.tuple,
    line: tl.tensor,
    spread: tl.tuple,
    FLIPPED: tl.constexpr = False,
) -> tl.tensor:
    """`sum_j matrix[j, STREAM] x[j] + spread[STREAM] line`. Either mapping may be empty."""
    N: tl.constexpr = len(xs)
    weights: tl.tuple = ()
    values: tl.tuple = ()
    if len(spread) > 0:
        weights += (spread[STREAM],)
        values += (line,)
    for j in tl.static_range(N if len(matrix) > 0 else 0):
        weights += (matrix[STREAM * N + j if FLIPPED else j * N + STREAM],)
        values += (xs[j],)
    return weighted(weights, values)


@triton.jit
def with_dots(sums: tl.tuple, xs: tl.tuple, others: tl.tuple, SIZES: tl.constexpr) -> tl.tuple:
    """`sums[j, i] + <xs[j], others[i]>`, for each row of the blocks."""
    found: tl.tuple = ()
    for j in tl.static_range(len(xs)):
        for i in tl.static_range(len(others)):
            product = intrinsics.term(xs[j].to(tl.float32), others[i].to(tl.float32), SIZES.width % 2)
            found += (tl.sum(product, 1) if sums is None else sums[j * len(others) + i] + tl.sum(product, 1),)
    return found
