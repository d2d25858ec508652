"""The streams' projection and mean square in one pass, and a backward pass that writes their whole gradient.

Tensor cores multiply bfloat16, so a wider number goes in as two parts, which together hold 16 bits of it.
"""

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl

from torch_rope._device import intrinsics, reduce, tiling
from torch_rope._ops.mhc import config
from torch_rope._runtime import backends
from torch_rope._runtime.launch import Plan


@dataclasses.dataclass(frozen=True)
class _Sizes:
    streams: int
    width: int
    logits: int
    block_tokens: int
    block_width: int
    block_logits: int


@triton.jit
def _parts(value: tl.tensor, BOTH: tl.constexpr = True) -> tl.tuple:
    if value.dtype == tl.bfloat16:
        parts: tl.tuple = (value,)
    else:
        wide = value.to(tl.float32)
        parts = (intrinsics.narrow(wide, tl.bfloat16),)
        if BOTH:
            parts += (intrinsics.narrow(wide - parts[0].to(tl.float32), tl.bfloat16),)
    return parts


@triton.jit
def _dot(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    if len(a) > 1:
        total = intrinsics.dot(a[1], b[0], total)
    if len(b) > 1:
        total = intrinsics.dot(a[0], b[1], total)
    return intrinsics.dot(a[0], b[0], total)


@triton.jit(do_not_specialize=["tokens", "steps"])
def mhc_project(
    streams: tl.tensor, weights: tl.tensor, partials: tl.tensor, tokens: tl.int64, steps: tl.int32, SIZES: tl.constexpr
) -> None:
    """Each program takes `steps` blocks of some tokens' channels, and leaves partial sums."""
    runs = tl.cdiv(tl.cdiv(SIZES.width, SIZES.block_width), steps)
    run = tl.program_id(0) % runs
    token = (tl.program_id(0) // runs).to(tl.int64) * SIZES.block_tokens + tl.arange(0, SIZES.block_tokens)
    logit = tl.arange(0, SIZES.block_logits)
    total = tl.full([SIZES.block_tokens, SIZES.block_logits], 0, tl.float32)
    squares = tl.full([SIZES.block_tokens], 0, tl.float32)
    for step in range(intrinsics.bound(steps)):
        channel = (run * steps + step) * SIZES.block_width + tl.arange(0, SIZES.block_width)[None, :]
        live = channel < SIZES.width
        x = tl.load(streams + token[:, None] * SIZES.width + channel, live & (token < tokens)[:, None], other=0)
        weight = tl.load(
            weights + logit[:, None] * SIZES.width + channel, live & (logit < SIZES.logits)[:, None], other=0
        )
        total = _dot(_parts(x), _parts(weight.T), total)
        squares += tl.sum(intrinsics.term(x.to(tl.float32), x.to(tl.float32), SIZES.width % 2), 1)
    row = partials + (run * tokens + token) * (SIZES.logits + 1)
    tl.store(row[:, None] + logit[None, :], total, (token < tokens)[:, None] & (logit < SIZES.logits)[None, :])
    tl.store(row + SIZES.logits, squares / SIZES.width, token < tokens)


@triton.jit(do_not_specialize=["tokens", "steps"])
def mhc_project_backward(
    given: tl.tuple,
    x_grad: tl.tensor,
    partials: tl.tensor,
    tokens: tl.int64,
    steps: tl.int32,
    SIZES: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """A program takes some channels of all streams, for `steps` blocks of tokens. Either result may be None."""
    N: tl.constexpr = SIZES.streams
    PARTS: tl.constexpr = (SIZES.width + SIZES.block_width - 1) // SIZES.block_width
    dtype: tl.constexpr = given.x.dtype.element_ty
    PRECISE: tl.constexpr = dtype != tl.bfloat16  # Otherwise the result's own rounding is as coarse as one part.
    run = (tl.program_id(0) // PARTS).to(tl.int64)
    channel = tl.program_id(0) % PARTS * SIZES.block_width + tl.arange(0, SIZES.block_width)[None, :]
    logit = tl.arange(0, SIZES.block_logits)
    in_weight, is_weight = (
        logit[:, None] * (N * SIZES.width) + channel,
        (logit < SIZES.logits)[:, None] & (channel < SIZES.width),
    )
    weights: tl.tuple = ()
    totals: tl.tuple = ()
    for j in tl.static_range(N):
        weights += (_parts(tl.load(given.weight + in_weight + j * SIZES.width, is_weight, other=0), PRECISE),)
        totals += (tl.full([SIZES.block_logits, SIZES.block_width], 0, tl.float32),)

    for step in tl.range(intrinsics.bound(steps), num_stages=num_stages):
        token = (run * steps + step) * SIZES.block_tokens + tl.arange(0, SIZES.block_tokens)
        real, row = token < tokens, given.grad + token * (SIZES.logits + 1)
        at, live = token[:, None] * (N * SIZES.width) + channel, real[:, None] & (channel < SIZES.width)
        by_logit = tl.load(row[:, None] + logit[None, :], real[:, None] & (logit < SIZES.logits)[None, :], other=0)
        by_square = tl.load(row + SIZES.logits, real) * (2.0 / (N * SIZES.width))
        xs: tl.tuple = ()
        grads: tl.tuple = ()
        sums: tl.tuple = ()
        for j in tl.static_range(N):
            xs += (tl.load(given.x + at + j * SIZES.width, live, other=0),)
            if given.mixed is not None:
                grads += (tl.load(given.mixed + at + j * SIZES.width, live),)
        if given.mixed is not None:
            line = tl.load(given.line + token[:, None] * SIZES.width + channel, live)
        for j in tl.static_range(N):
            sums += (_dot(_parts(by_logit.T), _parts(xs[j]), totals[j]) if partials is not None else totals[j],)
            if x_grad is not None:
                total = _dot(_parts(by_logit, PRECISE), weights[j], tl.full(at.shape, 0, tl.float32))
                total += by_square[:, None] * xs[j].to(tl.float32)
                if given.mixed is not None:
                    total += tl.load(given.h_pre + token * N + j, real)[:, None] * line.to(tl.float32)
                    for i in tl.static_range(N):
                        total += tl.load(given.h_res + (token * N + j) * N + i, real)[:, None] * grads[i].to(tl.float32)
                tl.store(x_grad + at + j * SIZES.width, intrinsics.narrow(total, dtype), live)
        totals = sums

    for j in tl.static_range(N if partials is not None else 0):
        tl.store(partials + run * (SIZES.logits * N * SIZES.width) + in_weight + j * SIZES.width, totals[j], is_weight)


def _sizes(x: torch.Tensor, logits: int, tile: config.Skinny) -> _Sizes:
    """More logits and wider numbers take more registers and shared memory, so their blocks are narrower."""
    block_logits = max(16, tiling.padded(logits))
    block_width = max(16, tile.width * 64 // max(64, block_logits * x.itemsize, 32 * x.itemsize))
    block_tokens = max(16, min(tile.tokens, tiling.padded(len(x))))
    return _Sizes(x.shape[1], x.shape[2], logits, block_tokens, block_width, block_logits)


def _runs(blocks: int, others: int, programs: int) -> int:
    """Into how many runs to cut `blocks`, so that with `others` programs for each there are about `programs`."""
    return triton.cdiv(blocks, triton.cdiv(blocks, max(1, programs // max(others, 1)))) if blocks else 0


def forward(plan: Plan, x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """The fewer the tokens, the more programs share each."""
    x, tile = x.view(-1, 1, weight.shape[1]), config.PROJECT
    sizes = _sizes(x, len(weight), tile)
    across, down = triton.cdiv(sizes.width, sizes.block_width), triton.cdiv(len(x), sizes.block_tokens)
    runs = _runs(across, down, backends.processors(plan.device) * tile.per_processor)
    partials = plan.scratch(runs, len(x), len(weight) + 1)
    others = {"tokens": len(x), "steps": triton.cdiv(across, runs), "num_warps": tile.warps, "num_stages": tile.stages}
    plan.launch(mhc_project, runs * down, streams=x, weights=weight, partials=partials, SIZES=sizes, **others)
    reduce.add_up(plan, [partials], [out])


def backward(plan: Plan, given: Any, x_grad: torch.Tensor, weight_grad: torch.Tensor | None = None) -> None:
    """`given` holds the operands of `ProjectBackward`."""
    flat = type(given)(given.x.view(-1, 1, given.weight.shape[1]), given.weight, given.grad)
    given = flat if given.mixed is None else given._replace(x=given.x.view(-1, *given.x.shape[-2:]))
    if weight_grad is not None and given.x.shape[1] > 4:  # Both gradients would not fit in the registers.
        _backward(plan, given, x_grad, None)
        _backward(plan, flat, None, weight_grad)
    else:
        _backward(plan, given, x_grad, weight_grad)


def _backward(plan: Plan, given: Any, x_grad: torch.Tensor | None, weight_grad: torch.Tensor | None) -> None:
    x, tile = given.x, config.PROJECT_BACKWARD if given.x.shape[1] == 1 else config.BLOCK_BACKWARD
    sizes, stages = _sizes(x, len(given.weight), tile), tile.stages
    across, down = triton.cdiv(sizes.width, sizes.block_width), triton.cdiv(len(x), sizes.block_tokens)
    runs = _runs(down, across, backends.processors(plan.device) * tile.per_processor)
    partials = None if weight_grad is None else plan.scratch(runs, *weight_grad.shape)
    others = {"tokens": len(x), "steps": triton.cdiv(down, max(runs, 1)), "num_warps": tile.warps, "num_stages": stages}
    plan.launch(
        mhc_project_backward, runs * across, given=given, x_grad=x_grad, partials=partials, SIZES=sizes, **others
    )
    if partials is not None and weight_grad is not None:
        reduce.add_up(plan, [partials], [weight_grad])
