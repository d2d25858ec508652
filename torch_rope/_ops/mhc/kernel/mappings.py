"""From a token's projection and mean square to its three mappings, and back.

`given` holds the `statistics`, `alpha` and `bias`. The groups of logits are those of `h_pre`, `h_post` and `h_res`.
"""

from typing import Any

import triton
import triton.language as tl

from shared_specs._mhc import MhcSpec
from torch_rope._device import intrinsics, reduce
from torch_rope._ops.mhc.kernel import sinkhorn
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Tensors


@triton.jit
def scale_of(square: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """A mean square's root, and what multiplies the projection."""
    root = tl.sqrt_rn(square + SPEC.norm_eps if SPEC.eps_inside_root else square)
    return root, 1 / (root if SPEC.eps_inside_root else root + SPEC.norm_eps)


@triton.jit
def _norm(given: tl.tuple, tokens: tl.tensor, SPEC: tl.constexpr, SIZES: tl.constexpr) -> tl.tuple:
    """Where each token's mean square is, and its `scale_of`."""
    LOGITS: tl.constexpr = SIZES.streams * (SIZES.streams + 2)
    token = sinkhorn.locate(SIZES)[0]
    at = token * (LOGITS + 1) + LOGITS
    root, scale = scale_of(tl.load(given.statistics + at, token < tokens, other=1), SPEC)
    return at, root, scale


@triton.jit
def _locate(tokens: tl.tensor, GROUP: tl.constexpr, SPEC: tl.constexpr, SIZES: tl.constexpr) -> tl.tuple:
    """A group's logits, their places in the statistics and in its mapping, and which are no padding, and exist."""
    N: tl.constexpr = SIZES.streams
    token, row, column, real = sinkhorn.locate(SIZES)
    if GROUP < 2:
        logit, at, real = GROUP * N + column, token * N + column, column < N
    else:
        logit = 2 * N + row * N + column
        at = token * N * N + (row * N + column if SPEC.transposed else column * N + row)
    return logit, token * (N * (N + 2) + 1) + logit, at, real, real & (token < tokens)


@triton.jit
def logits_of(given: tl.tuple, unit: tl.tensor, logit: tl.tensor, real: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """From the normalised projection. And that, and the `alpha` that multiplies it."""
    alpha = tl.load(given.alpha + GROUP).to(tl.float32)
    return tl.fma(alpha, unit, tl.load(given.bias + logit, real, other=0).to(tl.float32)), unit, alpha


@triton.jit
def _logits(given: tl.tuple, places: tl.tuple, scale: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    logit, in_statistics, _, real, live = places
    return logits_of(given, tl.load(given.statistics + in_statistics, live, other=0) * scale, logit, real, GROUP)


@triton.jit
def _sigmoid(logits: tl.tensor) -> tl.tuple:
    """And its slope. Neither overflows."""
    small = tl.exp(-tl.abs(logits))
    large = 1 / (1 + small)
    return tl.where(logits < 0, small * large, large), small * large * large


@triton.jit
def gate(logits: tl.tensor, GROUP: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """`h_pre` or `h_post`."""
    sigmoid = _sigmoid(logits)[0]
    return sigmoid + SPEC.pre_eps if GROUP == 0 else sigmoid * SPEC.post_scale


@triton.jit
def _total(block: tl.tensor) -> tl.tensor:
    """Over each token's entries."""
    return tl.sum(tl.sum(block, 1, keep_dims=True), 0, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def mhc_mappings(
    given: tl.tuple, outs: tl.tuple, tokens: tl.int64, NORMALISES: tl.constexpr, SPEC: tl.constexpr, SIZES: tl.constexpr
) -> None:
    scale = _norm(given, tokens, SPEC, SIZES)[2]
    for group in tl.static_range(3):
        places = _locate(tokens, group, SPEC, SIZES)
        _, _, at, real, live = places
        logits = _logits(given, places, scale, group)[0]
        if group < 2:
            mapping = gate(logits, group, SPEC)
        else:
            mapping = sinkhorn.forward(logits, real, SPEC)[0] if NORMALISES else logits
        tl.store(outs[group] + at, mapping, live)


@triton.jit(do_not_specialize=["tokens"])
def mhc_mappings_backward(
    given: tl.tuple,
    out: tl.tensor,
    alpha_partials: tl.tensor,
    bias_partials: tl.tensor,
    tokens: tl.int64,
    NORMALISES: tl.constexpr,
    SPEC: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """`given` also holds the mappings' `grads`. `out` is the gradient of the statistics."""
    LOGITS: tl.constexpr = SIZES.streams * (SIZES.streams + 2)
    at_square, root, scale = _norm(given, tokens, SPEC, SIZES)
    program, by_scale = tl.program_id(0).to(tl.int64), tl.full(root.shape, 0, tl.float32)
    for group in tl.static_range(3):
        places = _locate(tokens, group, SPEC, SIZES)
        logit, in_statistics, at, real, live = places
        logits, unit, alpha = _logits(given, places, scale, group)
        grad = tl.load(given.grads[group] + at, live, other=0)
        if group < 2:
            grad = intrinsics.term(grad, _sigmoid(logits)[1] * (SPEC.post_scale if group else 1.0))
        elif NORMALISES:
            grad = sinkhorn.backward(grad, logits, real, SPEC)
        by_alpha = intrinsics.term(grad, unit)
        tl.store(out + in_statistics, alpha * grad * scale, live)
        tl.store(alpha_partials + program * 3 + group, tl.sum(by_alpha))
        tl.store(bias_partials + program * LOGITS + logit, tl.sum(grad, 2, keep_dims=True), real)
        by_scale += alpha * _total(by_alpha)
    by_square = tl.where(root > 0, -0.5 * by_scale * scale / root, 0.0)
    tl.store(out + at_square, by_square, sinkhorn.locate(SIZES)[0] < tokens)


def _grid(given: Any, spec: MhcSpec, streams: int, normalises: bool) -> tuple[int, dict[str, Any]]:
    tokens, sizes = given.statistics.shape[:-1].numel(), sinkhorn.Sizes.of(streams)
    shared = {"given": given, "tokens": tokens, "NORMALISES": normalises, "SPEC": spec, "SIZES": sizes, "num_warps": 1}
    return triton.cdiv(tokens, sizes.block_tokens), shared


def forward(plan: Plan, given: Any, outs: Tensors, *settings: Any) -> None:
    programs, shared = _grid(given, *settings)
    plan.launch(mhc_mappings, programs, outs=tuple(outs), **shared)


def backward(plan: Plan, given: Any, outs: Tensors, *settings: Any) -> None:
    """`outs` holds the gradients of the statistics, `alpha` and `bias`."""
    programs, shared = _grid(given, *settings)
    alpha, bias = (plan.scratch(programs, len(out)) for out in outs[1:])
    plan.launch(mhc_mappings_backward, programs, out=outs[0], alpha_partials=alpha, bias_partials=bias, **shared)
    reduce.add_up(plan, (alpha, bias), outs[1:])
