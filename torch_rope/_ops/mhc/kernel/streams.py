"""One pass over a token's streams, for every sum and product that mixing them takes, forward or backward."""

import dataclasses
from typing import Any

import triton
import triton.language as tl

from torch_rope._device import intrinsics, tiling
from torch_rope._ops.mhc import config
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
def _numbers(first: tl.tensor, token: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    if first is not None:
        for index in tl.static_range(COUNT):
            found += (tl.load(first + token * COUNT + index).to(tl.float32),)
    return found


@triton.jit
def _streams(first: tl.tensor, live: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    N: tl.constexpr = SIZES.streams
    found: tl.tuple = ()
    for stream in tl.static_range(N):
        found += (tl.load(first + stream * SIZES.width, live, other=0).to(tl.float32),)
    return found


@triton.jit
def _store(at: tl.tensor, value: tl.tensor, live: tl.tensor = None) -> None:
    tl.store(at, intrinsics.narrow(value, at.dtype.element_ty), live)


@triton.jit
def _with_dots(sums: tl.tuple, xs: tl.tuple, others: tl.tuple, SIZES: tl.constexpr) -> tl.tuple:
    """Each thread adds up its own channels, so a sum takes one register."""
    found: tl.tuple = ()
    for j in tl.static_range(len(xs)):
        for i in tl.static_range(len(others)):
            found += (sums[j * len(others) + i] + tl.sum(intrinsics.term(xs[j], others[i], SIZES.width % 2), 1),)
    return found


@triton.jit
def mhc_streams(given: tl.tuple, outs: tl.tuple, SIZES: tl.constexpr, num_stages: tl.constexpr) -> None:
    """`Pass` explains the names. What was not given or is not wanted is None."""
    N: tl.constexpr = SIZES.streams
    PARTS: tl.constexpr = (SIZES.width + SIZES.span - 1) // SIZES.span
    token, first = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS * SIZES.span
    matrix = _numbers(given.matrix, token, N * N)
    spread, gather = _numbers(given.spread, token, N), _numbers(given.gather, token, N)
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
        xs = _streams(given.x + in_streams, live, SIZES)
        if given.line is not None:
            line = tl.load(given.line + in_line, live, other=0).to(tl.float32)
            if given.bias is not None:
                line += tl.load(given.bias + channel, live, other=0).to(tl.float32)
        if outs.other_dots is not None:
            others = _streams(given.other + in_streams, live, SIZES)
            other_sums = _with_dots(other_sums, others if SIZES.flipped else xs, xs if SIZES.flipped else others, SIZES)
        if outs.line_dots is not None:
            line_sums = _with_dots(line_sums, xs, (line,), SIZES)
        if outs.gathered is not None:
            total = gather[0] * xs[0]
            for j in tl.static_range(1, N):
                total += gather[j] * xs[j]
            _store(outs.gathered + in_line, total, live)
        for i in tl.static_range(N if outs.mixed is not None else 0):
            mixed = spread[i] * line if given.spread is not None else tl.full(channel.shape, 0, tl.float32)
            for j in tl.static_range(N if given.matrix is not None else 0):
                mixed += matrix[i * N + j if SIZES.flipped else j * N + i] * xs[j]
            _store(outs.mixed + in_streams + i * SIZES.width, mixed, live)

    for index in tl.static_range(len(line_sums)):
        _store(outs.line_dots + token * N + index, tl.sum(line_sums[index]))
    for index in tl.static_range(len(other_sums)):
        _store(outs.other_dots + token * N * N + index, tl.sum(other_sums[index]))


def launch(plan: Plan, given: Any, outs: Any, flipped: bool) -> None:
    streams, width = given.x.shape[-2:]
    has_dots = outs.line_dots is not None or outs.other_dots is not None
    tuning = config.STREAM_DOTS if has_dots else config.STREAMS
    threads = max(32, min(32 * tuning.warps, tiling.padded(width) // 8))
    span = width if has_dots else 8 * threads
    # The stages of more than four 16-bit streams would leave room for few blocks on a processor.
    stages = tuning.stages if streams * given.x.itemsize <= 8 else 1
    sizes = _Sizes(streams, width, span, threads, flipped)
    programs = given.x.shape[:-2].numel() * triton.cdiv(width, span)
    plan.launch(mhc_streams, programs, given=given, outs=outs, SIZES=sizes, num_warps=threads // 32, num_stages=stages)
