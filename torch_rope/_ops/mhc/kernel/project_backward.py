"""One pass that writes the streams' whole gradient, or takes it on through the mixing that made them.

`ProjectionGradient` explains the names. The dot products are cheap only in the layout of the loads, with a token on a
few lanes of one warp. Triton keeps that layout only if the loop has one stage, and if the matrix product that it adds
comes transposed and before the last load.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from torch_rope._device import columns, intrinsics, reduce
from torch_rope._ops.mhc import config
from torch_rope._ops.mhc.kernel import mixing, products
from torch_rope._runtime import backends
from torch_rope._runtime.launch import Plan


@triton.jit
def _by_logit(grad: tl.tensor, token: tl.tensor, tokens: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    logit = tl.arange(0, SIZES.block_logits)[None, :]
    return tl.load(grad + token * (SIZES.logits + 1) + logit, (token < tokens) & (logit < SIZES.logits), other=0)


@triton.jit
def _prefetch(array: tl.tensor, token: tl.tensor, first: tl.tensor, STREAMS: tl.constexpr, SIZES: tl.constexpr) -> None:
    """Each line of the cache that holds some of these tokens' blocks from channel `first`."""
    PER_LINE: tl.constexpr = min(SIZES.block_width, 1024 // array.dtype.element_ty.primitive_bitwidth)
    LINES: tl.constexpr = SIZES.block_width // PER_LINE
    index = tl.arange(0, triton.next_power_of_2(STREAMS) * LINES)[None, :]
    channel = first if LINES == 1 else tl.minimum(first + index % LINES * PER_LINE, SIZES.width - 1)
    intrinsics.prefetch(array + (token * STREAMS + tl.minimum(index // LINES, STREAMS - 1)) * SIZES.width + channel)


@triton.jit
def _store_dots(partials: tl.tensor, row: tl.tensor, real: tl.tensor, dots: tl.tuple) -> None:
    PADDED: tl.constexpr = triton.next_power_of_2(len(dots))
    each: tl.tuple = ()
    for index in tl.static_range(len(dots)):
        each += (dots[index][:, None],)
    column = tl.arange(0, PADDED)[None, :]
    tl.store(partials + row * len(dots) + column, columns.joined(each, PADDED), real & (column < len(dots)))


@triton.jit(do_not_specialize=["tokens", "steps"])
def mhc_project_backward(
    given: tl.tuple, outs: tl.tuple, tokens: tl.int64, steps: tl.int32, SIZES: tl.constexpr
) -> None:
    """A program takes some channels of all streams, for `steps` blocks of tokens.

    `outs` holds the gradients that are wanted, as partial sums where they span programs.
    """
    N: tl.constexpr = SIZES.streams
    PARTS: tl.constexpr = (SIZES.width + SIZES.block_width - 1) // SIZES.block_width
    dtype: tl.constexpr = given.x.dtype.element_ty
    PRECISE: tl.constexpr = dtype != tl.bfloat16  # Otherwise the result's own rounding is as coarse as one part.
    run, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    channel = part * SIZES.block_width + tl.arange(0, SIZES.block_width)[None, :]
    logit, is_channel = tl.arange(0, SIZES.block_logits)[:, None], channel < SIZES.width
    column, is_column = products.weight_columns(part * SIZES.block_width, SIZES)
    in_weight, is_weight = logit * (N * SIZES.width) + column, (logit < SIZES.logits) & is_column
    weight = products.parts(tl.load(given.weight + in_weight, is_weight, other=0).T, PRECISE)
    by_weight = tl.full(weight[0].shape, 0, tl.float32)
    if given.gain is not None:
        gain = tl.load(given.gain + channel, is_channel, other=0).to(tl.float32)
    by_gain = tl.full([SIZES.block_tokens, SIZES.block_width], 0, tl.float32)
    first_tokens = run * steps * SIZES.block_tokens + tl.arange(0, SIZES.block_tokens)[:, None]
    next_by_logit = _by_logit(given.grad, first_tokens, tokens, SIZES)

    for step in tl.range(intrinsics.bound(steps), num_stages=1):
        token = first_tokens + step * SIZES.block_tokens
        real, next_token = token < tokens, token + SIZES.block_tokens
        at, in_line, live = token * (N * SIZES.width) + channel, token * SIZES.width + channel, real & is_channel
        by_logit, next_by_logit = next_by_logit, _by_logit(given.grad, next_token, tokens, SIZES)
        zeros = tl.full([weight[0].shape[0], SIZES.block_tokens], 0, tl.float32)
        product = products.dot(weight, products.parts(by_logit.T, PRECISE), zeros).T
        # Added to a product that is already rounded, and to nothing else, the norm's small term would be rounded away.
        if not PRECISE and given.mixed is not None:
            product = intrinsics.narrow(product, dtype)
        projected = columns.cut(product, SIZES.padded_streams)

        by_square = tl.load(given.grad + token * (SIZES.logits + 1) + SIZES.logits, real, other=0)
        by_square *= 2.0 / (N * SIZES.width)
        if given.branch is None:
            xs = mixing.load(given.x + at, live, SIZES)
        else:  # Mixing the streams again takes less time than reading them.
            earlier = mixing.load(given.earlier + at, live, SIZES)
            branch = tl.load(given.branch + in_line, live, other=0)
            matrix = mixing.numbers(given.earlier_res, token, N * N, real)
            spread = mixing.numbers(given.earlier_post, token, N, real)
            xs = ()
            for i in tl.static_range(N):
                xs += (intrinsics.narrow_once(mixing.mixed(i, earlier, matrix, branch, spread), dtype),)
        if given.mixed is not None:
            later, line = mixing.load(given.mixed + at, live, SIZES), tl.load(given.line + in_line, live, other=0)
            h_pre, h_res = mixing.numbers(given.h_pre, token, N, real), mixing.numbers(given.h_res, token, N * N, real)

        ahead, first = tl.minimum(next_token, tokens - 1), part * SIZES.block_width
        _prefetch(given.x if given.branch is None else given.earlier, ahead, first, N, SIZES)
        if given.mixed is not None:
            _prefetch(given.mixed, ahead, first, N, SIZES)
            _prefetch(given.line, ahead, first, 1, SIZES)
        if given.branch is not None:
            _prefetch(given.branch, ahead, first, 1, SIZES)

        if given.gain is not None:
            scale, slope = mixing.numbers(given.factors, token, 2, real)
            gathered, scaled = mixing.weighted(h_pre, xs), scale * line.to(tl.float32)
            by_gain += scaled * gathered
            line = scaled * gain - slope * gathered
        if outs.weight is not None:
            every = columns.joined(xs, SIZES.padded_streams)
            by_weight = products.dot(products.parts(every.T), products.parts(by_logit), by_weight)

        totals: tl.tuple = ()
        for j in tl.static_range(N):
            total = projected[j].to(tl.float32) + by_square * xs[j].to(tl.float32)
            if given.mixed is not None:
                total += mixing.mixed(j, later, h_res, line, h_pre, FLIPPED=True)
                if given.h_res is None:
                    total += later[j].to(tl.float32)
            totals += (total,)
        for j in tl.static_range(N if outs.x is not None else 0):
            total = totals[j] if given.branch is None else mixing.mixed(j, totals, matrix, None, (), FLIPPED=True)
            mixing.store(outs.x + at + j * SIZES.width, total, live)
        if given.branch is not None:
            mixing.store(outs.branch + in_line, mixing.weighted(spread, totals), live)
            _store_dots(outs.h_res, part * tokens + token, real, mixing.with_dots(None, earlier, totals, SIZES))
            _store_dots(outs.h_post, part * tokens + token, real, mixing.with_dots(None, (branch,), totals, SIZES))

    if outs.weight is not None:
        tl.store(outs.weight + run * (SIZES.logits * N * SIZES.width) + in_weight, by_weight.T, is_weight)
    if outs.gain is not None:
        tl.store(outs.gain + run * SIZES.width + channel, tl.sum(by_gain, 0, keep_dims=True), is_channel)


def run(plan: Plan, given: Any, outs: Any) -> None:
    """`outs` is a `Found`."""
    flat = type(given)(given.x.view(-1, 1, given.weight.shape[1]), given.weight, given.grad)
    tile = config.BLOCK_BACKWARD if given.branch is None else config.SEAM_BACKWARD
    if given.mixed is None:
        _launch(plan, config.PROJECT_BACKWARD, flat, outs)
    elif outs.weight is not None and given.x.shape[-2] > 4:  # Both gradients would not fit in the registers.
        _launch(plan, tile, given, outs._replace(weight=None))
        _launch(plan, config.PROJECT_BACKWARD, flat, type(outs)(weight=outs.weight))
    else:
        _launch(plan, tile, given, outs)


def _launch(plan: Plan, tile: config.Skinny, given: Any, outs: Any) -> None:
    x = given.x.view(-1, *given.x.shape[-2:])
    sizes = products.Sizes.of(x, len(given.weight), tile.for_at_most(len(x)))
    across, down = triton.cdiv(sizes.width, sizes.block_width), triton.cdiv(len(x), sizes.block_tokens)
    steps = max(1, triton.cdiv(down, max(1, backends.processors(plan.device) * tile.per_processor // across)))
    runs = triton.cdiv(down, steps)

    def partials(count: int, *names: str) -> dict[str, torch.Tensor]:
        wanted = [name for name in names if getattr(outs, name) is not None]
        return {name: plan.scratch(count, *getattr(outs, name).shape) for name in wanted}

    sums = partials(runs, "weight", "gain") | partials(across, "h_res", "h_post")
    shape = {"tokens": len(x), "steps": steps, "SIZES": sizes, "num_warps": tile.warps}
    plan.launch(mhc_project_backward, runs * across, given=given, outs=outs._replace(**sums), **shape)
    if sums:
        reduce.add_up(plan, list(sums.values()), [getattr(outs, name) for name in sums])
