"""One pass over a token's streams, for every sum and product that mixing them takes, forward or backward."""

import dataclasses

import triton
import triton.language as tl

from torch_rope._device import intrinsics, tiling
from torch_rope._runtime.launch import Launcher, Tensors

_VECTOR = tl.constexpr(8)


@dataclasses.dataclass(frozen=True)
class _Form:
    streams: int
    width: int
    span: int  # the channels of one program
    threads: int
    stages: int
    flipped: bool
    # Where each of `Pass`'s tensors is among the inputs or the outputs, or -1.
    x: int = -1
    other: int = -1
    line: int = -1
    bias: int = -1
    matrix: int = -1
    spread: int = -1
    gather: int = -1
    mixed: int = -1
    gathered: int = -1
    line_dots: int = -1
    other_dots: int = -1


@triton.jit
def _numbers(tensors: tl.tuple, AT: tl.constexpr, token: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    if AT >= 0:
        for index in tl.static_range(COUNT):
            found += (tl.load(tensors[AT] + token * COUNT + index).to(tl.float32),)
    return found


@triton.jit
def _streams(first: tl.tensor, live: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    N: tl.constexpr = FORM.streams
    found: tl.tuple = ()
    for stream in tl.static_range(N):
        found += (tl.load(first + stream * FORM.width, live, other=0).to(tl.float32),)
    return found


@triton.jit
def _store(at: tl.tensor, value: tl.tensor, live: tl.tensor = None) -> None:
    tl.store(at, intrinsics.narrow(value, at.dtype.element_ty), live)


@triton.jit
def _with_dots(sums: tl.tuple, xs: tl.tuple, others: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """Each thread adds up its own channels, so a sum takes one register."""
    found: tl.tuple = ()
    for j in tl.static_range(len(xs)):
        for i in tl.static_range(len(others)):
            found += (sums[j * len(others) + i] + tl.sum(intrinsics.term(xs[j], others[i], FORM.width % 2), 1),)
    return found


@triton.jit
def mhc_streams(ins: tl.tuple, outs: tl.tuple, FORM: tl.constexpr) -> None:
    N: tl.constexpr = FORM.streams
    PARTS: tl.constexpr = (FORM.width + FORM.span - 1) // FORM.span
    token, first = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS * FORM.span
    matrix = _numbers(ins, FORM.matrix, token, N * N)
    spread, gather = _numbers(ins, FORM.spread, token, N), _numbers(ins, FORM.gather, token, N)
    line_sums: tl.tuple = ()
    other_sums: tl.tuple = ()
    for index in tl.static_range(N * N):
        if FORM.line_dots >= 0 and index < N:
            line_sums += (tl.full([FORM.threads], 0, tl.float32),)
        if FORM.other_dots >= 0:
            other_sums += (tl.full([FORM.threads], 0, tl.float32),)

    for done in tl.range(0, FORM.span, FORM.threads * 8, num_stages=FORM.stages):
        channel = first + done + tl.arange(0, FORM.threads)[:, None] * _VECTOR + tl.arange(0, _VECTOR)[None, :]
        in_streams, in_line, live = token * N * FORM.width + channel, token * FORM.width + channel, channel < FORM.width
        xs = _streams(ins[FORM.x] + in_streams, live, FORM)
        if FORM.line >= 0:
            line = tl.load(ins[FORM.line] + in_line, live, other=0).to(tl.float32)
            if FORM.bias >= 0:
                line += tl.load(ins[FORM.bias] + channel, live, other=0).to(tl.float32)
        if FORM.other_dots >= 0:
            others = _streams(ins[FORM.other] + in_streams, live, FORM)
            other_sums = _with_dots(other_sums, others if FORM.flipped else xs, xs if FORM.flipped else others, FORM)
        if FORM.line_dots >= 0:
            line_sums = _with_dots(line_sums, xs, (line,), FORM)
        if FORM.gathered >= 0:
            total = gather[0] * xs[0]
            for j in tl.static_range(1, N):
                total += gather[j] * xs[j]
            _store(outs[FORM.gathered] + in_line, total, live)
        for i in tl.static_range(N if FORM.mixed >= 0 else 0):
            mixed = spread[i] * line if FORM.spread >= 0 else tl.full(channel.shape, 0, tl.float32)
            for j in tl.static_range(N if FORM.matrix >= 0 else 0):
                mixed += matrix[i * N + j if FORM.flipped else j * N + i] * xs[j]
            _store(outs[FORM.mixed] + in_streams + i * FORM.width, mixed, live)

    for index in tl.static_range(len(line_sums)):
        _store(outs[FORM.line_dots] + token * N + index, tl.sum(line_sums[index]))
    for index in tl.static_range(len(other_sums)):
        _store(outs[FORM.other_dots] + token * N * N + index, tl.sum(other_sums[index]))


def plan(ins: Tensors, outs: Tensors, sources: Tensors, given: str, wanted: str, flipped: bool) -> Launcher:
    streams, width = ins[0].shape[-2:]
    tuning = tiling.STREAM_DOTS if "dots" in wanted else tiling.STREAMS
    threads = max(32, min(32 * tuning.warps, tiling.power_above(width) // 8))
    span = width if "dots" in wanted else 8 * threads
    places = {name: at for names in (given, wanted) for at, name in enumerate(names.split())}
    # The stages of more than four 16-bit streams might not fit in shared memory.
    stages = tuning.stages if streams * ins[0].itemsize <= 8 else 1
    form = _Form(streams, width, span, threads, stages, flipped, **places)
    programs = ins[0].numel() // (streams * width) * triton.cdiv(width, span)
    return Launcher(mhc_streams, programs, (form,), {"num_warps": threads // 32})
