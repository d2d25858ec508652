"""From partial sums of the statistics to the mappings and a layer's input, and the gradient of that input's norm."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from shared_specs._mhc import MhcSpec
from torch_rope._device import intrinsics, tiling
from torch_rope._ops.mhc import config
from torch_rope._ops.mhc.kernel import mappings, mixing, project, sinkhorn
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Tensors

_VECTOR = tl.constexpr(8)


@dataclass(frozen=True)
class _Sizes:
    streams: int
    width: int
    block: int  # of channels
    eps: float


class _Given(NamedTuple):
    x: torch.Tensor
    gain: torch.Tensor | None
    gather: torch.Tensor | None  # in place of `h_pre`
    partials: torch.Tensor
    statistics: torch.Tensor
    alpha: torch.Tensor
    bias: torch.Tensor


@triton.jit
def _own_h_pre(
    given: tl.tuple,
    token: tl.tensor,
    tokens: tl.tensor,
    SPEC: tl.constexpr,
    SUMS: tl.constexpr,
    SIDE: tl.constexpr,
    N: tl.constexpr,
) -> tl.tuple:
    """Worked out again, since the programs that store it may not have finished."""
    logit = tl.arange(0, SIDE)
    projection = project.statistic(given.partials, token, logit, logit < N, tokens, SUMS)
    square = project.statistic(given.partials, token, tl.full([SIDE], SUMS.logits, tl.int32), logit >= 0, tokens, SUMS)
    logits = mappings.logits_of(given, projection * mappings.scale_of(square, SPEC)[1], logit, logit < N, 0)[0]
    h_pre = mappings.gate(logits, 0, SPEC)
    found: tl.tuple = ()
    for j in tl.static_range(N):
        found += (tl.sum(tl.where(logit == j, h_pre, 0.0)),)
    return found


@triton.jit
def _gathered(x: tl.tensor, weights: tl.tuple, first: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    channel = first + tl.arange(0, SIZES.block)
    return mixing.weighted(weights, mixing.load(x + channel, channel < SIZES.width, SIZES)), channel


@triton.jit
def _store_input(x: tl.tensor, weights: tl.tuple, gain: tl.tensor, out: tl.tensor, SIZES: tl.constexpr) -> None:
    """A token that is wider than a block is gathered twice, if it is to be normalised."""
    squares = 0.0
    if gain is not None and SIZES.width > SIZES.block:
        for first in range(0, SIZES.width, SIZES.block):
            line = _gathered(x, weights, first, SIZES)[0]
            squares += tl.sum(line * line)
    for first in range(0, SIZES.width, SIZES.block):
        line, channel = _gathered(x, weights, first, SIZES)
        if gain is not None:
            total = squares if SIZES.width > SIZES.block else tl.sum(intrinsics.term(line, line, SIZES.width % 2))
            line *= tl.rsqrt(total / SIZES.width + SIZES.eps)
            line *= tl.load(gain + channel, channel < SIZES.width).to(tl.float32)
        mixing.store(out + channel, line, channel < SIZES.width)


@triton.jit(do_not_specialize=["tokens"])
def mhc_gather(
    given: tl.tuple,
    out: tl.tensor,
    outs: tl.tuple,
    tokens: tl.int64,
    SPEC: tl.constexpr,
    SUMS: tl.constexpr,
    MATRICES: tl.constexpr,
    ROW: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """The first programs store the statistics and the mappings, `outs`. Meanwhile each other one gathers a token."""
    N: tl.constexpr = SIZES.streams
    if tl.program_id(0) < tl.cdiv(tokens, MATRICES.block_tokens):
        project.mhc_statistics(given.partials, given.statistics, tokens, SUMS, MATRICES.block_tokens, ROW)
        tl.debug_barrier()
        mappings.mhc_mappings(given, outs, tokens, True, SPEC, MATRICES)
    else:
        # The last tokens come first, while they are still in the cache.
        token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
        if given.gather is None:
            weights = _own_h_pre(given, token, tokens, SPEC, SUMS, MATRICES.side, N)
        else:
            weights = mixing.numbers(given.gather, token, N)
        _store_input(given.x + token * (N * SIZES.width), weights, given.gain, out + token * SIZES.width, SIZES)


@triton.jit
def mhc_norm_backward(
    given: tl.tuple, gather_grad: tl.tensor, factors: tl.tensor, SIZES: tl.constexpr, num_stages: tl.constexpr
) -> None:
    """For one token. `NormBackward` explains the results."""
    N: tl.constexpr = SIZES.streams
    THREADS: tl.constexpr = SIZES.block // 8
    token = tl.program_id(0).to(tl.int64)
    weights = mixing.numbers(given.gather, token, N)
    squares = tl.full([THREADS], 0, tl.float32)
    with_grad: tl.tuple = ()
    for _ in tl.static_range(N):
        with_grad += (squares,)
    with_line = with_grad

    for first in tl.range(0, SIZES.width, SIZES.block, num_stages=num_stages):
        channel = first + tl.arange(0, THREADS)[:, None] * _VECTOR + tl.arange(0, _VECTOR)[None, :]
        live = channel < SIZES.width
        xs = mixing.load(given.x + token * (N * SIZES.width) + channel, live, SIZES)
        grad = tl.load(given.grad + token * SIZES.width + channel, live, other=0).to(tl.float32)
        grad *= tl.load(given.gain + channel, live, other=0).to(tl.float32)
        line = mixing.weighted(weights, xs)
        squares = mixing.with_dots((squares,), (line,), (line,), SIZES)[0]
        with_grad = mixing.with_dots(with_grad, xs, (grad,), SIZES)
        with_line = mixing.with_dots(with_line, xs, (line,), SIZES)

    scale = tl.rsqrt(tl.sum(squares) / SIZES.width + SIZES.eps)
    slope = tl.sum(mixing.weighted(weights, with_grad)) * scale * scale * scale / SIZES.width
    tl.store(factors + 2 * token, scale)
    tl.store(factors + 2 * token + 1, slope)
    for j in tl.static_range(N):
        tl.store(gather_grad + token * N + j, tl.sum(tl.fma(scale, with_grad[j], -slope * with_line[j])))


def forward(plan: Plan, given: Any, partial_sums: Any, outs: Tensors, spec: MhcSpec, eps: float) -> None:
    """`given` is a `Seam`. `outs` are the layer's input, the three mappings and the statistics."""
    (partials, sums), (streams, width) = partial_sums, given.x.shape[-2:]
    sizes = _Sizes(streams, width, min(tiling.padded(width), config.WIDEST_GATHER), eps)
    warps = max(1, min(config.GATHER_WARPS, sizes.block // 256))
    matrices = sinkhorn.Sizes.of(streams, max(64, 32 * warps))
    tokens = partials.shape[1]
    plan.launch(
        mhc_gather,
        tokens + triton.cdiv(tokens, matrices.block_tokens),
        given=_Given(given.x, given.gain, given.gather, partials, outs[4], given.alpha, given.bias),
        out=outs[0],
        outs=tuple(outs[1:4]),
        tokens=tokens,
        SPEC=spec,
        SUMS=sums,
        MATRICES=matrices,
        ROW=tiling.padded(sums.logits + 1),
        SIZES=sizes,
        num_warps=warps,
    )


def norm_backward(plan: Plan, given: Any, outs: Tensors, eps: float) -> None:
    streams, width = given.x.shape[-2:]
    threads, stages = config.along_a_token(given.x, config.STREAM_DOTS)
    shape = {"SIZES": _Sizes(streams, width, 8 * threads, eps), "num_warps": threads // 32, "num_stages": stages}
    tokens = given.x.shape[:-2].numel()
    plan.launch(mhc_norm_backward, tokens, given=given, gather_grad=outs[0], factors=outs[1], **shape)
