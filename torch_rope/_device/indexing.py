"""How a kernel counts tokens, and finds their heads. Tokens are counted along two dimensions, outer and inner."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from shared_specs import _layouts

# The kernel arguments that `Walk.counts` fills. Compiling for their values would make a kernel for each length.
COUNTS = ["tokens", "inner_size"]


class Strided(NamedTuple):
    """A tensor as a kernel takes it. In bytes, Triton's test for multiples of 16 is exactly that for wide accesses.

    Keep it out of tuples that hold anything but tuples. There, Triton 3.6 forgets a step of 1 once a loop begins.
    """

    data: Any  # a tensor, and inside the kernel a pointer
    outer: int  # bytes
    inner: int  # bytes
    head: int  # bytes
    channel: int  # elements


class Tokens(NamedTuple):
    """A block's tokens inside a kernel: their two indices, and which of them exist."""

    outer: tl.tensor
    inner: tl.tensor
    live: tl.tensor


class Heads(NamedTuple):
    """A block's heads inside a kernel."""

    first: tl.tensor  # pointers to the first channel of each, as `[tokens, heads, 1]`
    step: tl.tensor  # to the next channel


def steps(x: torch.Tensor, *dims: int | None) -> list[int]:
    return [0 if dim is None or x.shape[dim] == 1 else x.stride(dim) for dim in dims]


def strided(x: torch.Tensor, outer: int | None, inner: int | None, head: int | None) -> Strided:
    outer_step, inner_step, head_step = (step * x.itemsize for step in steps(x, outer, inner, head))
    return Strided(x, outer_step, inner_step, head_step, x.stride(-1))


class Walk:
    """The host's side. Tokens go in the order in which they lie in `x`, unless `dims` names outer and inner."""

    def __init__(self, x: torch.Tensor, layout: str, dims: Sequence[int] | None = None) -> None:
        self.layout, self._head_dim = layout, layout.index("h")
        if dims is None:
            dims = [dim for dim in range(len(layout) - 1) if dim != self._head_dim and x.shape[dim] > 1]
            dims.sort(key=x.stride().__getitem__, reverse=True)
        self.outer, self.inner = [None, None, *dims][-2:]
        batch, length = _layouts.batch_and_length(x.shape, layout)
        self.tokens, self.inner_size = batch * length, 1 if self.inner is None else x.shape[self.inner]
        self.counts = {"tokens": self.tokens, "inner_size": self.inner_size}
        head_step, token_step = steps(x, self._head_dim, self.inner)
        self.heads_outside = head_step > token_step > 0

    def over(self, *tensors: torch.Tensor) -> tuple[Strided, ...]:
        return tuple(strided(x, self.outer, self.inner, self._head_dim) for x in tensors)


def hidden(length: int) -> int:
    """Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16. This is always the latter."""
    return length << 4


@triton.jit
def revealed(length: tl.tensor) -> tl.tensor:
    return length >> 4


@triton.jit
def run_and_block(BLOCKS_PER_RUN: tl.constexpr) -> tl.tuple:
    """The program's run of tokens, and its block of heads."""
    return (tl.program_id(0) // BLOCKS_PER_RUN).to(tl.int64), tl.program_id(0) % BLOCKS_PER_RUN


@triton.jit
def is_of(block: tl.tensor, MEMBER: tl.constexpr, BLOCKS: tl.constexpr) -> tl.tensor:
    return block >= BLOCKS.tiles[MEMBER].first_block and block < BLOCKS.tiles[MEMBER].end_block


@triton.jit
def locate(first: tl.tensor, end: tl.tensor, inner_size: tl.tensor, COUNT: tl.constexpr) -> Tokens:
    """`COUNT` tokens from `first` on, of which those before `end` exist.

    No load can start before the divisions end, which a small call notices. `inner_size` may be None, for one
    dimension.
    """
    ahead = tl.arange(0, COUNT)
    if inner_size is None:
        outers, inner_size = tl.full([COUNT], 0, tl.int64), 0
    elif COUNT == 1:
        outers = first // inner_size + ahead
    else:
        # A 64-bit division for each token would take longer than rotating its only head.
        outer = first // inner_size
        past = ahead - tl.minimum((outer + 1) * inner_size - first, COUNT).to(tl.int32)
        outers = outer + tl.where(past < 0, 0, 1 + past // tl.minimum(inner_size, COUNT).to(tl.int32))
    return Tokens(outers, first + ahead - outers * inner_size, ahead < tl.minimum(end - first, COUNT).to(tl.int32))


@triton.jit
def locate_by_head(end: tl.tensor, inner_size: tl.tensor, BLOCKS: tl.constexpr) -> tl.tuple:
    """The program's block of heads, and its tokens.

    A block of heads goes through one sequence before the next block does. 32-bit counts divide faster.
    """
    program, inner_size = tl.program_id(0).to(tl.uint32), inner_size.to(tl.uint32)
    span = tl.cdiv(inner_size, BLOCKS.tokens)
    line = program // span
    run = line // BLOCKS.count * span + program % span
    token = run * BLOCKS.tokens + tl.arange(0, BLOCKS.tokens).to(tl.uint32)
    tokens = Tokens((token // inner_size).to(tl.int64), (token % inner_size).to(tl.int64), token < end.to(tl.uint32))
    return (line % BLOCKS.count).to(tl.int32), tokens


@triton.jit
def in_elements(x: Strided, stride: tl.tensor) -> tl.tensor:
    return stride // (x.data.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def offsets(tokens: Tokens, outer_step: tl.tensor, inner_step: tl.tensor) -> tl.tensor:
    return tokens.outer * outer_step + tokens.inner * inner_step


@triton.jit
def heads(x: Strided, tokens: Tokens, head: tl.tensor) -> Heads:
    token = offsets(tokens, in_elements(x, x.outer), in_elements(x, x.inner))
    return Heads(x.data + (token[:, None, None] + head.to(tl.int64) * in_elements(x, x.head)), x.channel)


@triton.jit
def _in_window(
    head: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr, TOTAL: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    return head // SIZE * TOTAL + FIRST + head % SIZE * STEP


@triton.jit
def read(source: Strided, tokens: Tokens, head: tl.tensor, TILE: tl.constexpr) -> Heads:
    """A member's heads in its source, which may be packed."""
    if TILE.read is not None:
        head = _in_window(head, TILE.read.first, TILE.read.size, TILE.read.total, TILE.read.step)
    return heads(source, tokens, head)


@triton.jit
def written(target: Strided, tokens: Tokens, head: tl.tensor, TILE: tl.constexpr) -> Heads:
    if TILE.written is not None:
        head = _in_window(head, TILE.written.first, TILE.written.size, TILE.written.total, TILE.written.step)
    return heads(target, tokens, head)


@triton.jit
def block_heads(block: tl.tensor, tokens: Tokens, TILE: tl.constexpr) -> tl.tuple:
    """The heads of one of a tile's blocks, and which of them exist, as `[tokens, heads, 1]`."""
    head = (block - TILE.first_block) * TILE.block_heads + tl.arange(0, TILE.block_heads)[None, :, None]
    return head, tokens.live[:, None, None] & (head < TILE.heads)


@triton.jit
def load(
    heads: Heads, live: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, other: tl.tensor = None
) -> tl.tensor:
    channel = tl.arange(0, BLOCK)[None, None, :]
    return tl.load(heads.first + (first + channel).to(tl.int64) * heads.step, live & (channel < count), other)


@triton.jit
def store(heads: Heads, live: tl.tensor, first: tl.tensor, count: tl.tensor, value: tl.tensor) -> None:
    channel = tl.arange(0, value.shape[2])[None, None, :]
    tl.store(heads.first + (first + channel).to(tl.int64) * heads.step, value, live & (channel < count))


@triton.jit
def copy(
    source: Heads, target: Heads, live: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    for done in range(0, COUNT, BLOCK):
        store(target, live, first + done, COUNT - done, load(source, live, first + done, COUNT - done, BLOCK))
