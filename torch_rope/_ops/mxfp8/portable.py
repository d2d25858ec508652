"""MXFP8 in plain PyTorch, bit for bit."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shared_specs._ops import blocked_scales
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK
from torch_rope._runtime import compat
from torch_rope._runtime.op import Tensors


class _Reinterpreted(torch.autograd.Function):
    """`vmap` has no rule for viewing a tensor as another dtype."""

    @staticmethod
    def forward(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return x.view(dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, dims: Any, x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
        return reinterpreted(x, dtype), dims[0]


def reinterpreted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    mapped = compat.func_transforms() and compat.is_transformed()
    return _Reinterpreted.apply(x, dtype) if mapped else x.view(dtype)


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """float32 for a biased `exponent` from 0, where it is subnormal, to 254. NaN outside those."""
    bits = torch.where(exponent == 0, 1 << 22, exponent << 23)
    return torch.where((exponent < 0) | (exponent > 254), math.nan, reinterpreted(bits, torch.float32))


def _spread(scales: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    return scales.repeat_interleave(BLOCK, axis).narrow(axis, 0, size)


def dequantized(codes: torch.Tensor, scales: torch.Tensor, axis: int, dtype: torch.dtype) -> torch.Tensor:
    """A finite value may have been rounded up to a code that `dtype` cannot hold."""
    scales, largest = _spread(scales.int(), axis, codes.shape[axis]), torch.finfo(dtype).max
    values = codes.float() * _power_of_two(scales)
    return torch.where(scales < mxfp8_rules.INFINITE_SCALE, values.clamp(-largest, largest), values).to(dtype)


def quantized(x: torch.Tensor, axis: int) -> Tensors:
    size, magnitudes = x.shape[axis], reinterpreted(x, torch.int32) & 0x7FFFFFFF
    padded = torch.nn.functional.pad(magnitudes, [0, 0] * (x.ndim - 1 - axis) + [0, -size % BLOCK])
    bits = padded.unflatten(axis, ((size + BLOCK - 1) // BLOCK, BLOCK)).amax(axis + 1)
    finite = torch.where(bits <= mxfp8_rules.LAST_AT_ZERO, 0, ((bits + mxfp8_rules.CARRY) >> 23) - mxfp8_rules.SHIFT)
    scales = torch.where(
        bits < mxfp8_rules.INFINITY, finite, mxfp8_rules.INFINITE_SCALE + (bits > mxfp8_rules.INFINITY).int()
    )
    scaled = (x * _spread(_power_of_two(254 - scales), axis, size)).clamp(
        -mxfp8_rules.LARGEST_CODE, mxfp8_rules.LARGEST_CODE
    )
    codes = torch.where(
        scaled.isnan(), mxfp8_rules.NAN_CODE, reinterpreted(scaled.to(torch.float8_e4m3fn), torch.uint8)
    )
    return reinterpreted(codes, torch.float8_e4m3fn).contiguous(), scales.to(torch.uint8).contiguous()


def _offsets(shape: Sequence[int], token_axis: int, axis: int, device: torch.device) -> torch.Tensor:
    return blocked_scales.offsets(shape, token_axis, axis, lambda count: torch.arange(count, device=device))


def to_blocked(scales: torch.Tensor, shape: Sequence[int], token_axis: int, axis: int) -> torch.Tensor:
    """`shape` is that of the codes, whose blocks run along `axis`."""
    zeros = scales.new_zeros(blocked_scales.size(*blocked_scales.grid(shape, token_axis, axis)))
    return zeros.scatter(0, _offsets(shape, token_axis, axis, scales.device).flatten(), scales.flatten())


def from_blocked(scales: torch.Tensor, shape: Sequence[int], token_axis: int, axis: int) -> torch.Tensor:
    return scales[_offsets(shape, token_axis, axis, scales.device)]
