"""The streams' projection and mean square in one pass, and a backward pass that writes their whole gradient.

Tensor cores multiply bfloat16, so a wider number goes in as two parts, which together hold 16 bits of it.
"""

import dataclasses

import torch
import triton
import triton.language as tl

from torch_rope._device import intrinsics, tiling
from torch_rope._runtime.launch import Launcher, Tensors


@dataclasses.dataclass(frozen=True)
class _Form:
    streams: int
    width: int
    logits: int
    block_tokens: int
    block_width: int
    block_logits: int
    x_grad: bool = False
    weight_grad: bool = False
    stages: int = 1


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
def mhc_project(ins: tl.tuple, outs: tl.tuple, tokens: tl.int64, steps: tl.int32, FORM: tl.constexpr) -> None:
    """Each program takes `steps` blocks of some tokens' channels, and leaves partial sums."""
    runs = tl.cdiv(tl.cdiv(FORM.width, FORM.block_width), steps)
    run = tl.program_id(0) % runs
    token = (tl.program_id(0) // runs).to(tl.int64) * FORM.block_tokens + tl.arange(0, FORM.block_tokens)
    logit = tl.arange(0, FORM.block_logits)
    total = tl.full([FORM.block_tokens, FORM.block_logits], 0, tl.float32)
    squares = tl.full([FORM.block_tokens], 0, tl.float32)
    for step in range(intrinsics.bound(steps)):
        channel = (run * steps + step) * FORM.block_width + tl.arange(0, FORM.block_width)[None, :]
        live = channel < FORM.width
        x = tl.load(ins[0] + token[:, None] * FORM.width + channel, live & (token < tokens)[:, None], other=0)
        weight = tl.load(ins[1] + logit[:, None] * FORM.width + channel, live & (logit < FORM.logits)[:, None], other=0)
        total = _dot(_parts(x), _parts(weight.T), total)
        squares += tl.sum(intrinsics.term(x.to(tl.float32), x.to(tl.float32), FORM.width % 2), 1)
    row = outs[0] + (run * tokens + token) * (FORM.logits + 1)
    tl.store(row[:, None] + logit[None, :], total, (token < tokens)[:, None] & (logit < FORM.logits)[None, :])
    tl.store(row + FORM.logits, squares / FORM.width, token < tokens)


@triton.jit(do_not_specialize=["tokens", "steps"])
def mhc_project_backward(ins: tl.tuple, outs: tl.tuple, tokens: tl.int64, steps: tl.int32, FORM: tl.constexpr) -> None:
    """A program takes some channels of all streams, for `steps` blocks of tokens. See `ProjectBackward`."""
    N: tl.constexpr = FORM.streams
    PARTS: tl.constexpr = (FORM.width + FORM.block_width - 1) // FORM.block_width
    dtype: tl.constexpr = ins[0].dtype.element_ty
    PRECISE: tl.constexpr = dtype != tl.bfloat16  # Otherwise the result's own rounding is as coarse as one part.
    run = (tl.program_id(0) // PARTS).to(tl.int64)
    channel = tl.program_id(0) % PARTS * FORM.block_width + tl.arange(0, FORM.block_width)[None, :]
    logit = tl.arange(0, FORM.block_logits)
    in_weight, is_weight = (
        logit[:, None] * (N * FORM.width) + channel,
        (logit < FORM.logits)[:, None] & (channel < FORM.width),
    )
    weights: tl.tuple = ()
    totals: tl.tuple = ()
    for j in tl.static_range(N):
        weights += (_parts(tl.load(ins[1] + in_weight + j * FORM.width, is_weight, other=0), PRECISE),)
        totals += (tl.full([FORM.block_logits, FORM.block_width], 0, tl.float32),)

    for step in tl.range(intrinsics.bound(steps), num_stages=FORM.stages):
        token = (run * steps + step) * FORM.block_tokens + tl.arange(0, FORM.block_tokens)
        real, row = token < tokens, ins[2] + token * (FORM.logits + 1)
        at, live = token[:, None] * (N * FORM.width) + channel, real[:, None] & (channel < FORM.width)
        by_logit = tl.load(row[:, None] + logit[None, :], real[:, None] & (logit < FORM.logits)[None, :], other=0)
        by_square = tl.load(row + FORM.logits, real) * (2.0 / (N * FORM.width))
        xs: tl.tuple = ()
        grads: tl.tuple = ()
        sums: tl.tuple = ()
        for j in tl.static_range(N):
            xs += (tl.load(ins[0] + at + j * FORM.width, live, other=0),)
            if len(ins) > 3:
                grads += (tl.load(ins[3] + at + j * FORM.width, live),)
        if len(ins) > 3:
            line = tl.load(ins[4] + token[:, None] * FORM.width + channel, live)
        for j in tl.static_range(N):
            sums += (_dot(_parts(by_logit.T), _parts(xs[j]), totals[j]) if FORM.weight_grad else totals[j],)
            if FORM.x_grad:
                total = _dot(_parts(by_logit, PRECISE), weights[j], tl.full(at.shape, 0, tl.float32))
                total += by_square[:, None] * xs[j].to(tl.float32)
                if len(ins) > 3:
                    total += tl.load(ins[5] + token * N + j, real)[:, None] * line.to(tl.float32)
                    for i in tl.static_range(N):
                        total += tl.load(ins[6] + (token * N + j) * N + i, real)[:, None] * grads[i].to(tl.float32)
                tl.store(outs[0] + at + j * FORM.width, intrinsics.narrow(total, dtype), live)
        totals = sums

    for j in tl.static_range(N if FORM.weight_grad else 0):
        tl.store(
            outs[len(outs) - 1] + run * (FORM.logits * N * FORM.width) + in_weight + j * FORM.width,
            totals[j],
            is_weight,
        )


def _form(x: torch.Tensor, logits: int, tile: tiling.Skinny) -> _Form:
    """More logits and wider numbers take more registers and shared memory, so their blocks are narrower."""
    block_logits = max(16, tiling.power_above(logits))
    block_width = max(16, tile.width * 64 // max(64, block_logits * x.itemsize, 32 * x.itemsize))
    block_tokens = max(16, min(tile.tokens, tiling.power_above(len(x))))
    return _Form(x.shape[1], x.shape[2], logits, block_tokens, block_width, block_logits)


def _runs(blocks: int, others: int, programs: int) -> int:
    """Into how many runs to cut `blocks`, so that with `others` programs for each there are about `programs`."""
    return triton.cdiv(blocks, triton.cdiv(blocks, max(1, programs // max(others, 1)))) if blocks else 0


def partials(x: torch.Tensor, logits: int, processors: int) -> torch.Tensor:
    """For `plan`, whose x is `[tokens, 1, channels]`. The fewer the tokens, the more programs share each."""
    form = _form(x, logits, tiling.MHC_PROJECT)
    programs = processors * tiling.MHC_PROJECT.per_processor
    runs = _runs(triton.cdiv(form.width, form.block_width), triton.cdiv(len(x), form.block_tokens), programs)
    return x.new_empty(runs, len(x), logits + 1, dtype=torch.float32)


def plan(ins: Tensors, outs: Tensors, sources: Tensors) -> Launcher:
    (x, weight), runs, tile = ins, len(outs[0]), tiling.MHC_PROJECT
    form = _form(x, len(weight), tile)
    arguments = len(x), triton.cdiv(triton.cdiv(form.width, form.block_width), runs), form
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return Launcher(mhc_project, runs * triton.cdiv(len(x), form.block_tokens), arguments, options)


def _backward_tile(x: torch.Tensor) -> tiling.Skinny:
    return tiling.MHC_PROJECT_BACKWARD if x.shape[1] == 1 else tiling.MHC_BLOCK_BACKWARD


def backward_runs(x: torch.Tensor, logits: int, processors: int) -> int:
    """How many partial sums of the weight's gradient there are."""
    tile = _backward_tile(x)
    form = _form(x, logits, tile)
    across = triton.cdiv(form.width, form.block_width)
    return _runs(triton.cdiv(len(x), form.block_tokens), across, processors * tile.per_processor)


def plan_backward(
    ins: Tensors, outs: Tensors, sources: Tensors, runs: int, x_grad: bool, weight_grad: bool
) -> Launcher:
    x, tile = ins[0], _backward_tile(ins[0])
    # Compute capability 8.6 has 99 KB of shared memory.
    stages = 1 if x.shape[1] > 7 and x.dtype != torch.bfloat16 else tile.stages
    form = dataclasses.replace(_form(x, len(ins[1]), tile), x_grad=x_grad, weight_grad=weight_grad, stages=stages)
    arguments = len(x), triton.cdiv(triton.cdiv(len(x), form.block_tokens), max(runs, 1)), form
    options = {"num_warps": tile.warps, "num_stages": stages}
    return Launcher(mhc_project_backward, runs * triton.cdiv(form.width, form.block_width), arguments, options)
