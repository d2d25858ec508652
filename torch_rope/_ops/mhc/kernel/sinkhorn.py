"""Sinkhorn's iteration, whose backward pass repeats it instead of reading its iterates.

A block is `[n, n, tokens]`. With the tokens first, Triton would lay a matrix across warps, and sums need barriers.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from shared_specs._mhc import MhcSpec
from torch_rope._device import intrinsics, tiling
from torch_rope._ops.mhc import config
from torch_rope._runtime.launch import Plan


@dataclass(frozen=True)
class Sizes:
    streams: int
    side: int  # of a padded matrix
    block_tokens: int

    @classmethod
    def of(cls, streams: int, entries: int = config.SINKHORN_ENTRIES) -> "Sizes":
        side = max(2, tiling.padded(streams))
        return cls(streams, side, entries // side**2)


@triton.jit
def forward(logits: tl.tensor, real: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The result, the softmax and each divisor. `real` is false where n was padded to a power of two."""
    powers = tl.where(real, tl.exp(logits - tl.max(tl.where(real, logits, -float("inf")), 1, keep_dims=True)), 0.0)
    softmax = tl.where(real, powers / tl.sum(powers, 1, keep_dims=True), 0.0)
    matrix = tl.where(real, softmax + SPEC.sinkhorn_eps, 0.0)
    divisors: tl.tuple = ()
    STEPS: tl.constexpr = 2 * SPEC.iterations - 1
    for step in tl.static_range(STEPS):
        divisors += (tl.sum(matrix, step % 2, keep_dims=True) + SPEC.sinkhorn_eps,)
        matrix /= divisors[step]
    return matrix, softmax, divisors


@triton.jit
def backward(grad: tl.tensor, logits: tl.tensor, real: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    matrix, softmax, divisors = forward(logits, real, SPEC)
    for back in tl.static_range(len(divisors)):
        divisor = divisors[len(divisors) - 1 - back]
        along = tl.sum(intrinsics.term(grad, matrix), back % 2, keep_dims=True)
        grad = tl.where(real, (grad - along) / divisor, 0.0)
        matrix *= divisor
    return intrinsics.term(softmax, grad - tl.sum(intrinsics.term(grad, softmax), 1, keep_dims=True))


@triton.jit
def locate(SIZES: tl.constexpr) -> tl.tuple:
    """This program's tokens, the rows and the columns of their matrices, and which of these entries are no padding."""
    token = (tl.program_id(0).to(tl.int64) * SIZES.block_tokens + tl.arange(0, SIZES.block_tokens))[None, None, :]
    row, column = tl.arange(0, SIZES.side)[:, None, None], tl.arange(0, SIZES.side)[None, :, None]
    return token, row, column, (row < SIZES.streams) & (column < SIZES.streams)


@triton.jit(do_not_specialize=["tokens"])
def mhc_sinkhorn(
    logits: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    tokens: tl.int64,
    BACKWARD: tl.constexpr,
    SPEC: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    token, row, column, real = locate(SIZES)
    at, live = (token * SIZES.streams + row) * SIZES.streams + column, real & (token < tokens)
    matrix = tl.load(logits + at, live, other=0).to(tl.float32)
    if BACKWARD:
        result = backward(tl.load(grad + at, live, other=0).to(tl.float32), matrix, real, SPEC)
    else:
        result = forward(matrix, real, SPEC)[0]
    tl.store(out + at, intrinsics.narrow(result, out.dtype.element_ty), live)


def launch(
    plan: Plan, logits: torch.Tensor, grad: torch.Tensor | None, out: torch.Tensor, spec: MhcSpec, backward: bool
) -> None:
    tokens, sizes = logits.shape[:-2].numel(), Sizes.of(logits.shape[-1])
    settings = {"BACKWARD": backward, "SPEC": spec, "SIZES": sizes, "num_warps": 1}
    plan.launch(
        mhc_sinkhorn,
        triton.cdiv(tokens, sizes.block_tokens),
        logits=logits,
        grad=grad,
        out=out,
        tokens=tokens,
        **settings,
    )
