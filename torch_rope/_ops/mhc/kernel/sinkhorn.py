"""Sinkhorn's iteration on `[tokens, n, n]`, whose backward pass repeats it instead of reading its iterates."""

import triton
import triton.language as tl

from shared_specs import _mhc
from torch_rope._device import intrinsics, tiling
from torch_rope._runtime.launch import Launcher, Tensors


@triton.jit
def forward(logits: tl.tensor, real: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The result, the softmax and each divisor. `real` is false where n was padded to a power of two."""
    powers = tl.where(real, tl.exp(logits - tl.max(tl.where(real, logits, -float("inf")), 2, keep_dims=True)), 0.0)
    softmax = tl.where(real, powers / tl.sum(powers, 2, keep_dims=True), 0.0)
    matrix = tl.where(real, softmax + SPEC.sinkhorn_eps, 0.0)
    divisors: tl.tuple = ()
    STEPS: tl.constexpr = 2 * SPEC.iterations - 1
    for step in tl.static_range(STEPS):
        divisors += (tl.sum(matrix, 1 + step % 2, keep_dims=True) + SPEC.sinkhorn_eps,)
        matrix /= divisors[step]
    return matrix, softmax, divisors


@triton.jit
def backward(grad: tl.tensor, logits: tl.tensor, real: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    matrix, softmax, divisors = forward(logits, real, SPEC)
    for back in tl.static_range(len(divisors)):
        divisor = divisors[len(divisors) - 1 - back]
        along = tl.sum(intrinsics.term(grad, matrix), 1 + back % 2, keep_dims=True)
        grad = tl.where(real, (grad - along) / divisor, 0.0)
        matrix *= divisor
    return intrinsics.term(softmax, grad - tl.sum(intrinsics.term(grad, softmax), 2, keep_dims=True))


@triton.jit
def locate(tokens: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """This program's tokens, the rows and the columns of their matrices, and which of these entries exist."""
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None, None]
    row, column = tl.arange(0, BLOCK)[None, :, None], tl.arange(0, BLOCK)[None, None, :]
    real = (row < N) & (column < N)
    return token, row, column, real, real & (token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def mhc_sinkhorn(
    ins: tl.tuple,
    outs: tl.tuple,
    tokens: tl.int64,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Backward, the gradient follows the logits."""
    token, row, column, real, live = locate(tokens, N, BLOCK, TOKENS)
    at = (token * N + row) * N + column
    logits = tl.load(ins[0] + at, live, other=0).to(tl.float32)
    if len(ins) == 1:
        result = forward(logits, real, SPEC)[0]
    else:
        result = backward(tl.load(ins[1] + at, live, other=0).to(tl.float32), logits, real, SPEC)
    tl.store(outs[0] + at, intrinsics.narrow(result, outs[0].dtype.element_ty), live)


def blocks(streams: int) -> tuple[int, int]:
    """The padded side of a matrix, and a program's tokens."""
    side = max(2, tiling.power_above(streams))
    return side, tiling.SINKHORN_ENTRIES // side**2


def plan(ins: Tensors, outs: Tensors, sources: Tensors, key: str) -> Launcher:
    tokens, streams = ins[0].shape[:-2].numel(), ins[0].shape[-1]
    side, block_tokens = blocks(streams)
    arguments = tokens, streams, side, block_tokens, _mhc.decode(key)
    return Launcher(mhc_sinkhorn, triton.cdiv(tokens, block_tokens), arguments, {"num_warps": 1})
