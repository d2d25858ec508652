"""One pass over a token's streams, for every sum and product that mixing them takes, forward or backward."""

import dataclasses
from typing import Any

import triton
import triton.language as tl

from torch_rope._ops.mhc import config
from torch_rope._ops.mhc.kernel import mixing
from torch_rope._runtime.launch import Plan

_VECTOR = tl.constexpr(8)


@dataclasses.dataclass(frozen=True)
class _Sizes:
    streams: int
    width: int
    span: int  # the channels of one program
    threads: int
    flipped: bool


@triton.jit
def mhc_streams(given: tl.tuple, outs: tl.tuple, SIZES: tl.constexpr, num_stages: tl.constexpr) -> None:
    """`Pass` explains the names. What was not given or is not wanted is None."""
    N: tl.constexpr = SIZES.streams
    PARTS: tl.constexpr = (SIZES.width + SIZES.span - 1) // SIZES.span
    token, first = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS * SIZES.span
    matrix = mixing.numbers(given.matrix, token, N * N)
    spread, gather = mixing.numbers(given.spread, token, N), mixing.numbers(given.gather, token, N)
    line_sums: tl.tuple = ()
    other_sums: tl.tuple = ()
    for index in tl.static_range(N * N):
        if outs.line_dots is not None and index < N:
            line_sums += (tl.full([SIZES.threads], 0, tl.float32),)
        if outs.other_dots is not None:
            other_sums += (tl.full([SIZES.threads], 0, tl.float32),)

    for done in tl.range(0, SIZES.span, SIZES.threads * 8, num_stages=num_stages):
        channel = first + done + tl.arange(0, SIZES.threads)[:, None] * _VECTOR + tl.arange(0, _VECTOR)[None, :]
        in_streams, in_line, live = (
            token * N * SIZES.width + channel,
            token * SIZES.width + channel,
            channel < SIZES.width,
        )
        xs = mixing.load(given.x + in_streams, live, SIZES)
        line = xs[0]  # for a call that does not use it
        if given.line is not None:
            line = tl.load(given.line + in_line, live, other=0).to(tl.float32)
            if given.bias is not None:
                line += tl.load(given.bias + channel, live, other=0).to(tl.float32)
        if outs.other_dots is not None:
            others = mixing.load(given.other + in_streams, live, SIZES)
            other_sums = mixing.with_dots(
                other_sums, others if SIZES.flipped else xs, xs if SIZES.flipped else others, SIZES
            )
        if outs.line_dots is not None:
            line_sums = mixing.with_dots(line_sums, xs, (line,), SIZES)
        if outs.gathered is not None:
            mixing.store(outs.gathered + in_line, mixing.weighted(gather, xs), live)
        for i in tl.static_range(N if outs.mixed is not None else 0):
            mixed = mixing.mixed(i, xs, matrix, line, spread, SIZES.flipped)
            mixing.store(outs.mixed + in_streams + i * SIZES.width, mixed, live)

    for index in tl.static_range(len(line_sums)):
        mixing.store(outs.line_dots + token * N + index, tl.sum(line_sums[index]))
    for index in tl.static_range(len(other_sums)):
        mixing.store(outs.other_dots + token * N * N + index, tl.sum(other_sums[index]))


def launch(plan: Plan, given: Any, outs: Any, flipped: bool) -> None:
    streams, width = given.x.shape[-2:]
    has_dots = outs.line_dots is not None or outs.other_dots is not None
    threads, stages = config.along_a_token(given.x, config.STREAM_DOTS if has_dots else config.STREAMS)
    span = width if has_dots else 8 * threads
    sizes = _Sizes(streams, width, span, threads, flipped)
    programs = given.x.shape[:-2].numel() * triton.cdiv(width, span)
    plan.launch(mhc_streams, programs, given=given, outs=outs, SIZES=sizes, num_warps=threads // 32, num_stages=stages)
