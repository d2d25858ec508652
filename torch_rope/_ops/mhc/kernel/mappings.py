"""From a token's projection and mean square to its three mappings, and back."""

import dataclasses

import torch
import triton
import triton.language as tl

from shared_specs import _mhc
from shared_specs._ops import mhc as mhc_rules
from torch_rope._device import intrinsics
from torch_rope._ops.mhc.kernel import sinkhorn
from torch_rope._runtime.launch import Launcher, Tensors


@dataclasses.dataclass(frozen=True)
class _Form:
    streams: int
    side: int
    block_tokens: int
    normalises: bool


@triton.jit
def _group(
    ins: tl.tuple, start: tl.tensor, logit: tl.tensor, real: tl.tensor, live: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """The projection, `alpha` and `bias` of one mapping."""
    projection, bias = tl.load(ins[0] + start + logit, live, other=0), tl.load(ins[2] + logit, real, other=0)
    return projection, tl.load(ins[1] + GROUP).to(tl.float32), bias.to(tl.float32)


@triton.jit
def _sigmoid(logits: tl.tensor) -> tl.tuple:
    """And its slope. Neither overflows."""
    small = tl.exp(-tl.abs(logits))
    large = 1 / (1 + small)
    return tl.where(logits < 0, small * large, large), small * large * large


@triton.jit
def _total(block: tl.tensor) -> tl.tensor:
    """Over each token's entries."""
    return tl.sum(tl.sum(block, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def mhc_mappings(ins: tl.tuple, outs: tl.tuple, tokens: tl.int64, SPEC: tl.constexpr, FORM: tl.constexpr) -> None:
    """`ins` is the statistics, `alpha` and `bias`. Backward, the mappings' gradients follow, and `outs` is the
    statistics' gradient and each program's share of those of `alpha` and `bias`.
    """
    N: tl.constexpr = FORM.streams
    LOGITS: tl.constexpr = N * (N + 2)
    token, row, column, real_entries, _ = sinkhorn.locate(tokens, N, FORM.side, FORM.block_tokens)
    start = token * (LOGITS + 1)
    square = tl.load(ins[0] + start + LOGITS, token < tokens, other=1)
    root = tl.sqrt_rn(square + SPEC.norm_eps if SPEC.eps_inside_root else square)
    scale = 1 / (root if SPEC.eps_inside_root else root + SPEC.norm_eps)
    by_scale = tl.full(square.shape, 0, tl.float32)
    for group in tl.static_range(3):
        if group < 2:
            logit, at, real = group * N + column, token * N + column, column < N
        else:
            logit, real = 2 * N + row * N + column, real_entries
            at = token * N * N + (row * N + column if SPEC.transposed else column * N + row)
        live = real & (token < tokens)
        projection, alpha, bias = _group(ins, start, logit, real, live, group)
        unit = projection * scale
        logits = alpha * unit + bias
        if len(ins) == 3:
            if group == 0:
                mapping = _sigmoid(logits)[0] + SPEC.pre_eps
            elif group == 1:
                mapping = _sigmoid(logits)[0] * SPEC.post_scale
            else:
                mapping = sinkhorn.forward(logits, real, SPEC)[0] if FORM.normalises else logits
            tl.store(outs[group] + at, mapping, live)
        else:
            grad = tl.load(ins[3 + group] + at, live, other=0)
            if group < 2:
                grad = intrinsics.term(grad, _sigmoid(logits)[1] * (SPEC.post_scale if group else 1.0))
            elif FORM.normalises:
                grad = sinkhorn.backward(grad, logits, real, SPEC)
            by_alpha = intrinsics.term(grad, unit)
            tl.store(outs[0] + start + logit, alpha * grad * scale, live)
            tl.store(outs[1] + tl.program_id(0).to(tl.int64) * 3 + group, tl.sum(by_alpha))
            tl.store(outs[2] + tl.program_id(0).to(tl.int64) * LOGITS + logit, tl.sum(grad, 0, keep_dims=True), real)
            by_scale += alpha * _total(by_alpha)
    if len(ins) > 3:
        tl.store(outs[0] + start + LOGITS, tl.where(root > 0, -0.5 * by_scale * scale / root, 0.0), token < tokens)


def partials(statistics: torch.Tensor, streams: int) -> list[torch.Tensor]:
    """For the gradients of `alpha` and `bias`."""
    programs = triton.cdiv(statistics.shape[:-1].numel(), sinkhorn.blocks(streams)[1])
    return [statistics.new_empty(programs, size) for size in (3, mhc_rules.logit_count(streams))]


def plan(ins: Tensors, outs: Tensors, sources: Tensors, key: str, streams: int, normalises: bool) -> Launcher:
    tokens, (side, block_tokens) = ins[0].shape[:-1].numel(), sinkhorn.blocks(streams)
    arguments = tokens, _mhc.decode(key), _Form(streams, side, block_tokens, normalises)
    return Launcher(mhc_mappings, triton.cdiv(tokens, block_tokens), arguments, {"num_warps": 1})
