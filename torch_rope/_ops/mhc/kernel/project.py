"""The streams' projection and sum of squares in one pass, which may first mix the streams."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from shared_specs._ops.mhc import Tree
from torch_rope._device import columns, intrinsics, tiling
from torch_rope._ops.mhc import config
from torch_rope._ops.mhc.kernel import mixing, products
from torch_rope._runtime import backends
from torch_rope._runtime.launch import Plan

_ENTRIES = 256  # that a program of `mhc_statistics` takes


class Terms(NamedTuple):
    """With the last three, the streams that are measured are `x` after a layer."""

    x: torch.Tensor
    weight: torch.Tensor
    h_res: torch.Tensor | None = None
    h_post: torch.Tensor | None = None
    branch: torch.Tensor | None = None


@dataclass(frozen=True)
class Sums:
    """How `mhc_project` leaves its partial sums: `[partials, tokens, logits + 1]`."""

    partials: int
    per_group: int
    logits: int
    channels: int  # of all streams


@triton.jit
def _stacked_parts(weight: tl.tensor, channel: tl.tensor, live: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Some columns of the weight's two `parts`, which take turns every 8 rows. A thread then holds both products."""
    row = tl.arange(0, 2 * SIZES.block_logits)[:, None]
    logit, is_low = row // 16 * 8 + row % 8, row // 8 % 2 == 1
    at, live = weight + logit * (SIZES.streams * SIZES.width) + channel, live & (logit < SIZES.logits)
    high, low = products.parts(tl.load(at, live, other=0).to(tl.float32))
    return tl.where(is_low, low, high)


@triton.jit
def mhc_weight_parts(weight: tl.tensor, out: tl.tensor, SIZES: tl.constexpr) -> None:
    CHANNELS: tl.constexpr = SIZES.streams * SIZES.width
    channel = tl.program_id(0) * SIZES.block_width + tl.arange(0, SIZES.block_width)[None, :]
    at = out + tl.arange(0, 2 * SIZES.block_logits)[:, None].to(tl.int64) * CHANNELS + channel
    tl.store(at, _stacked_parts(weight, channel, channel < CHANNELS, SIZES), channel < CHANNELS)


@triton.jit(do_not_specialize=["tokens", "steps"])
def mhc_project(
    given: tl.tuple,
    stacked: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tokens: tl.int64,
    steps: tl.int32,
    CHUNK: tl.constexpr,
    SIZES: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """Each program takes `steps` blocks of some tokens' channels. A chunk of the `Tree` is `CHUNK` blocks.

    `stacked` is what `mhc_weight_parts` made, if that ran. `out` takes any mixed streams.
    """
    N: tl.constexpr = SIZES.streams
    LOGITS: tl.constexpr = SIZES.block_logits
    TOKENS: tl.constexpr = SIZES.block_tokens
    runs = tl.cdiv(tl.cdiv(SIZES.width, SIZES.block_width), steps)
    run = tl.program_id(0) % runs
    token = (tl.program_id(0) // runs).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    real, row = token < tokens, tl.arange(0, 2 * LOGITS)[:, None]
    matrix, spread = mixing.numbers(given.h_res, token, N * N, real), mixing.numbers(given.h_post, token, N, real)
    projection = tl.full([LOGITS, TOKENS], 0, tl.float32)
    squares = tl.full([TOKENS], 0, tl.float32)
    chunk, chunk_squares = projection, squares

    for step in tl.range(intrinsics.bound(steps), num_stages=num_stages):
        first = (run * steps + step) * SIZES.block_width
        channel = first + tl.arange(0, SIZES.block_width)[None, :]
        at, live = token * (N * SIZES.width) + channel, real & (channel < SIZES.width)
        xs = mixing.load(given.x + at, live, SIZES)
        if out is not None:
            line = tl.load(given.branch + token * SIZES.width + channel, live, other=0)
        square = tl.full(at.shape, 0, tl.float32)
        streams: tl.tuple = ()
        for i in tl.static_range(N):
            x = xs[i]
            if out is not None:
                x = intrinsics.narrow_once(mixing.mixed(i, xs, matrix, line, spread), x.dtype)
                tl.store(out + at + i * SIZES.width, x, live)
            square = tl.fma(x.to(tl.float32), x.to(tl.float32), square)
            streams += (x,)

        column, is_column = products.weight_columns(first, SIZES)
        if stacked is None:
            weight = _stacked_parts(given.weight, column, is_column, SIZES)
        else:
            is_weight = is_column & (row < (SIZES.logits + 7) // 8 * 16)
            weight = tl.load(stacked + row.to(tl.int64) * (N * SIZES.width) + column, is_weight, other=0)
        every = columns.joined(streams, SIZES.padded_streams)
        product = products.dot((weight,), products.parts(every.T), tl.full([2 * LOGITS, TOKENS], 0, tl.float32))
        block = tl.reshape(tl.sum(tl.reshape(product, LOGITS // 8, 2, 8, TOKENS), 1), LOGITS, TOKENS)
        projection, chunk = _added(projection, chunk, block, step, CHUNK)
        squares, chunk_squares = _added(squares, chunk_squares, tl.sum(square, 1), step, CHUNK)

    sums, logit = partials + (run * tokens + token) * (SIZES.logits + 1), tl.arange(0, LOGITS)[None, :]
    tl.store(sums + logit, projection.T, real & (logit < SIZES.logits))
    tl.store(sums + SIZES.logits, squares[:, None], real)


@triton.jit
def _added(total: tl.tensor, chunk: tl.tensor, block: tl.tensor, step: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """A block joins its chunk, and a chunk that is complete joins the total."""
    if CHUNK == 1:
        total += block
    else:
        ends = step % CHUNK == CHUNK - 1
        total, chunk = tl.where(ends, total + (chunk + block), total), tl.where(ends, 0.0, chunk + block)
    return total, chunk


@triton.jit
def statistic(
    partials: tl.tensor, token: tl.tensor, index: tl.tensor, live: tl.tensor, tokens: tl.tensor, SUMS: tl.constexpr
) -> tl.tensor:
    """Entry `index` of a token's statistics, by the rest of the `Tree`."""
    PARTIALS: tl.constexpr = SUMS.partials
    PER_GROUP: tl.constexpr = SUMS.per_group
    at = partials + token * (SUMS.logits + 1) + index
    total = tl.full(at.shape, 0, tl.float32)
    group = total
    for partial in tl.static_range(PARTIALS):
        group += tl.load(at + partial * tokens * (SUMS.logits + 1), live, other=0)
        if (partial + 1) % PER_GROUP == 0 or partial + 1 == PARTIALS:
            total += group
            group = tl.full(at.shape, 0, tl.float32)
    return tl.where(index == SUMS.logits, total * (1.0 / SUMS.channels), total)


@triton.jit(do_not_specialize=["tokens"])
def mhc_statistics(
    partials: tl.tensor, out: tl.tensor, tokens: tl.int64, SUMS: tl.constexpr, TOKENS: tl.constexpr, ROW: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    index = tl.arange(0, ROW)[None, :]
    live = (token < tokens) & (index <= SUMS.logits)
    tl.store(out + token * (SUMS.logits + 1) + index, statistic(partials, token, index, live, tokens, SUMS), live)


def partial_sums(plan: Plan, given: Terms, mixed: torch.Tensor | None = None) -> tuple[torch.Tensor, Sums]:
    """A block has the same shape for any number of tokens, since the order of its sums depends on that."""
    logits, channels = given.weight.shape
    streams, tile = (1, config.PROJECT) if mixed is None else (given.x.shape[-2], config.MIX_AND_PROJECT)
    x = given.x.view(-1, streams, channels // streams)
    sizes = products.Sizes.of(x, logits, tile)
    chunk = config.FLAT_CHUNK if mixed is None else 1
    down = triton.cdiv(len(x), sizes.block_tokens)
    tree = Tree.of(triton.cdiv(sizes.width, chunk * sizes.block_width), down, backends.processors(plan.device))
    partials = plan.scratch(tree.partials, len(x), logits + 1)
    stacked = None
    if tree.per_program > 1:  # With few tokens, the launch would take longer than it saves.
        stacked = plan.scratch(2 * sizes.block_logits, channels, dtype=torch.bfloat16)
        programs = triton.cdiv(channels, sizes.block_width)
        plan.launch(mhc_weight_parts, programs, weight=given.weight, out=stacked, SIZES=sizes)
    plan.launch(
        mhc_project,
        tree.partials * down,
        given=given,
        stacked=stacked,
        out=mixed,
        partials=partials,
        tokens=len(x),
        steps=tree.per_program * chunk,
        CHUNK=chunk,
        SIZES=sizes,
        num_warps=tile.warps,
        num_stages=tile.stages if tree.per_program * chunk > 1 else 1,
    )
    return partials, Sums(tree.partials, tree.partials_per_group, logits, channels)


def statistics(plan: Plan, x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    partials, sums = partial_sums(plan, Terms(x, weight))
    tokens, row = partials.shape[1], tiling.padded(sums.logits + 1)
    block = _ENTRIES // row
    shape = {"SUMS": sums, "TOKENS": block, "ROW": row, "num_warps": 8}
    plan.launch(mhc_statistics, triton.cdiv(tokens, block), partials=partials, out=out, tokens=tokens, **shape)
