"""How a kernel counts tokens, and finds each one's heads and angles.

Tokens are counted along two dimensions, outer and inner. A tensor's strides are (outer, inner, head) in bytes, then
the channel's in elements.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from shared_specs import _layouts
from shared_specs._rotation import Rotation
from torch_rope._device.tiling import Form, Tuning, choose_form

# Compiling for the values of these arguments would make a kernel for each length.
LENGTHS = ["row_count", "axis_stride", "outer_stride", "inner_stride", "tokens", "inner_size"]


class Walk:
    """The host's side. Tokens go in the order in which they lie in `x`, unless `dims` names outer and inner."""

    def __init__(
        self,
        x: torch.Tensor,
        sources: Sequence[torch.Tensor],
        rotation: Rotation,
        layout: str,
        dims: Sequence[int] | None = None,
    ) -> None:
        self._rotation, self._layout, self._head_dim = rotation, layout, layout.index("h")
        if dims is None:
            dims = [dim for dim in range(len(layout) - 1) if dim != self._head_dim and x.shape[dim] > 1]
            dims.sort(key=x.stride().__getitem__, reverse=True)
        self._dims = outer, inner = [None, None, *dims][-2:]
        batch, length = _layouts.batch_and_length(x.shape, layout)
        self.tokens, self.inner_size = batch * length, 1 if inner is None else x.shape[inner]
        head_step, token_step = _steps(x, self._head_dim, inner)
        self.heads_outside = head_step > token_step > 0

        tables = sources[: rotation.tables]
        self._axes = max(rotation.axes, default=0) + 1
        self._per_channel = any(table.shape[-1] > rotation.pairs for table in tables)
        if len(sources) > rotation.tables:
            positions = self._aligned(sources[-1], 0)
            position_strides = _steps(positions, -1, outer, inner)
            table_strides = tuple(_strides(table, None, -2, 0 if rotation.axes else None) for table in tables)
            self._axes = self._axes if tables else positions.shape[-1]
        else:
            position_strides = [0, 0, 0]
            table_strides = tuple(_strides(self._aligned(table, 1), outer, inner, -2) for table in tables)
        sizes = self.tokens, self.inner_size
        row_count = tables[0].shape[-2] if tables else 0
        self._shared = (table_strides, row_count, *position_strides, *sizes, rotation.amplitude, rotation.sin_scale)

    def _aligned(self, source: torch.Tensor, trailing: int) -> torch.Tensor:
        """With the token dimensions numbered as in x, and the axes after them."""
        aligned = _layouts.align_positions(source, self._layout, bool(self._rotation.axes), trailing)
        return aligned.movedim(0, len(self._layout) - 1)

    def arguments(self, *groups: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """The strides of each group of tensors, then the arguments from `table_strides` to `sin_scale`."""
        strides = (tuple(_strides(x, *self._dims, self._head_dim) for x in group) for group in groups)
        return *strides, *self._shared

    def form(self, members: Sequence[torch.Tensor], tuning: Tuning, inplace: bool = False) -> Form:
        sizes = [(x.shape[self._head_dim], x.shape[-1]) for x in members]
        itemsize = max(x.itemsize for x in members)
        return choose_form(sizes, itemsize, self._rotation, self._axes, self._per_channel, inplace, tuning)


def _steps(tensor: torch.Tensor, *dims: int | None) -> list[int]:
    return [0 if dim is None or tensor.shape[dim] == 1 else tensor.stride(dim) for dim in dims]


def _strides(tensor: torch.Tensor, *dims: int | None) -> tuple[int, ...]:
    return *(step * tensor.itemsize for step in _steps(tensor, *dims)), tensor.stride(-1)


@triton.jit
def locate(first: tl.tensor, end: tl.tensor, inner_size: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The outer and inner index of `COUNT` tokens from `first` on, and which of them come before `end`."""
    ahead, outer = tl.arange(0, COUNT), first // inner_size
    if COUNT == 1:  # No load can start before the divisions end, and a small call notices the second one.
        outers = outer + ahead
    else:
        # A 64-bit division for each token would take longer than rotating its only head.
        past = ahead - tl.minimum((outer + 1) * inner_size - first, COUNT).to(tl.int32)
        outers = outer + tl.where(past < 0, 0, 1 + past // tl.minimum(inner_size, COUNT).to(tl.int32))
    return outers, first + ahead - outers * inner_size, ahead < tl.minimum(end - first, COUNT).to(tl.int32)


@triton.jit
def locate_by_head(end: tl.tensor, inner_size: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The program's block of heads, and its tokens as `locate` gives them.

    A block of heads goes through one sequence before the next block does. 32-bit counts divide faster.
    """
    program, inner_size = tl.program_id(0).to(tl.uint32), inner_size.to(tl.uint32)
    span = tl.cdiv(inner_size, FORM.block_tokens)
    line = program // span
    run = line // FORM.blocks * span + program % span
    token = run * FORM.block_tokens + tl.arange(0, FORM.block_tokens).to(tl.uint32)
    tokens = (token // inner_size).to(tl.int64), (token % inner_size).to(tl.int64), token < end.to(tl.uint32)
    return (line % FORM.blocks).to(tl.int32), tokens


@triton.jit
def in_elements(base: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """In bytes, Triton's test for multiples of 16 is exactly the test for 16-byte accesses."""
    return stride // (base.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def offsets(tokens: tl.tuple, outer_step: tl.tensor, inner_step: tl.tensor) -> tl.tensor:
    return tokens[0] * outer_step + tokens[1] * inner_step


@triton.jit
def heads(base: tl.tensor, strides: tl.tuple, tokens: tl.tuple, head: tl.tensor) -> tl.tuple:
    """Pointers to the first channel of each head, and the step to the next channel."""
    token = offsets(tokens, in_elements(base, strides[0]), in_elements(base, strides[1]))
    return base + (token[:, None, None] + head.to(tl.int64) * in_elements(base, strides[2])), strides[3]


@triton.jit
def load(
    heads: tl.tuple, live: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, other: tl.tensor = None
) -> tl.tensor:
    channel = tl.arange(0, BLOCK)[None, None, :]
    return tl.load(heads[0] + (first + channel).to(tl.int64) * heads[1], live & (channel < count), other)


@triton.jit
def store(heads: tl.tuple, live: tl.tensor, first: tl.tensor, count: tl.tensor, value: tl.tensor) -> None:
    channel = tl.arange(0, value.shape[2])[None, None, :]
    tl.store(heads[0] + (first + channel).to(tl.int64) * heads[1], value, live & (channel < count))


@triton.jit
def copy(
    source: tl.tuple, target: tl.tuple, live: tl.tensor, firsts: tl.tuple, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`firsts` holds the first channel of the source and of the target."""
    for done in range(0, COUNT, BLOCK):
        store(target, live, firsts[1] + done, COUNT - done, load(source, live, firsts[0] + done, COUNT - done, BLOCK))


@triton.jit
def load_pairs(
    heads: tl.tuple,
    live: tl.tensor,
    first: tl.tensor,
    ADJACENT: tl.constexpr,
    FORM: tl.constexpr,
    other: tl.tensor = None,
) -> tl.tuple:
    if ADJACENT:
        both = load(heads, live, first, 2 * FORM.pairs, 2 * FORM.block_pairs, other)
        u, v = tl.split(tl.reshape(both, both.shape[0], both.shape[1], FORM.block_pairs, 2))
    else:
        u = load(heads, live, first, FORM.pairs, FORM.block_pairs, other)
        v = load(heads, live, first + FORM.pairs, FORM.pairs, FORM.block_pairs, other)
    return u, v


@triton.jit
def store_pairs(
    heads: tl.tuple, live: tl.tensor, first: tl.tensor, pairs: tl.tuple, ADJACENT: tl.constexpr, FORM: tl.constexpr
) -> None:
    u, v = pairs
    if ADJACENT:
        store(heads, live, first, 2 * FORM.pairs, tl.interleave(u, v))
    elif FORM.joined:
        both = tl.reshape(tl.permute(tl.join(u, v), 0, 1, 3, 2), u.shape[0], u.shape[1], 2 * FORM.block_pairs)
        index = tl.arange(0, 2 * FORM.block_pairs)[None, None, :]
        half, pair = index // FORM.block_pairs, index % FORM.block_pairs
        channel = first + half * FORM.pairs + pair
        tl.store(heads[0] + channel.to(tl.int64) * heads[1], both, live & (pair < FORM.pairs))
    else:
        store(heads, live, first, FORM.pairs, u)
        store(heads, live, first + FORM.pairs, FORM.pairs, v)
