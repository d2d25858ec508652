"""MXFP8: E4M3 codes, with one power-of-two scale for each block of 32."""

import dataclasses
import math
from typing import Any

import torch

from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK
from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import arguments as _arguments
from torch_rope._runtime import backends as _dispatch
from torch_rope._runtime import compat as _compat
from torch_rope._runtime import entry as _entry
from torch_rope._runtime import op as _fusion
from torch_rope._runtime import sharding as _dtensor


@dataclasses.dataclass(frozen=True, eq=False)
class Mxfp8(mxfp8_rules.Fields):
    """A quantised tensor. Its fields have no gradient, and those of a direction that was not asked for are None.

    Attributes:
        rowwise, columnwise: `float8_e4m3fn` codes, in the tensor's own shape.
        rowwise_scales, columnwise_scales: `uint8` exponents with a bias of 127, one for each block.
    """

    _dtype: torch.dtype
    _anchor: torch.Tensor | None

    def dequantize(self, which: str = "rowwise") -> torch.Tensor:
        """The values, in the dtype that they came from. Their gradient goes straight through the quantisation."""
        codes, scales, axis = self._pick(which)

        def run(tensors: Tensors, _: Any) -> Tensors:
            return [_dequantized(tensors[0], tensors[1], axis).to(self._dtype)]

        dims = _layouts.leading_labels(codes.ndim)
        (values,) = _dtensor.on_shards(run, (codes, scales), [dims, dims], [dims])
        return values if self._anchor is None else values + self._anchor


Mxfp8.__module__ = "torch_rope.mxfp8"  # Pickles name a class by its module.


def quantize(x: torch.Tensor, which: str = "rowwise", *, axis: int | None = None, backend: str = "auto") -> Mxfp8:
    """Quantises `x`, bit for bit as the reference does.

    Args:
        which: `"rowwise"` blocks run along the last dimension, which must be a multiple of 32. `"columnwise"` ones
            run along `axis`, and the last may be short. `"both"` makes each from `x`.
        axis: The dimension of the tokens. By default that of `[tokens, width]`, `"thd"` or `"bshd"`.
    """
    _arguments.check_tensors(x=x)
    axis = mxfp8_rules.check("x", x, which, _compat.constant(axis))
    dims = _layouts.leading_labels(x.ndim)
    _dtensor.require_whole_blocks("x", x, [] if which == "rowwise" else [axis], BLOCK)

    def on_shards(step: type[_fusion.Step], settings: tuple[Any, ...], x: torch.Tensor, count: int) -> Tensors:
        return _dtensor.on_shards(lambda xs, _: _entry.fused(step, settings, xs, backend), [x], [dims], [dims] * count)

    parts = on_shards(Quantize, (which, axis), x.detach(), 4 if which == "both" else 2)
    anchor = on_shards(_fusion.Anchor, (), x, 1)[0] if tracked(x) else None
    return Mxfp8(*mxfp8_rules.fields(which, parts), axis, x.dtype, anchor)  # type: ignore[call-arg]


def tracked(*tensors: torch.Tensor) -> bool:
    return _compat.transforms_active() or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))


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
        return _as(x, dtype), dims[0]


def _as(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    mapped = _compat.func_transforms() and not _compat.only_functionalizing()
    return _Reinterpreted.apply(x, dtype) if mapped else x.view(dtype)


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """float32 for a biased `exponent` from 0, where it is subnormal, to 254. NaN outside those."""
    bits = torch.where(exponent == 0, 1 << 22, exponent << 23)
    return torch.where((exponent < 0) | (exponent > 254), math.nan, _as(bits, torch.float32))


def _spread(scales: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    return scales.repeat_interleave(BLOCK, axis).narrow(axis, 0, size)


def _dequantized(codes: torch.Tensor, scales: torch.Tensor, axis: int) -> torch.Tensor:
    return codes.float() * _spread(_power_of_two(scales.int()), axis, codes.shape[axis])


def _quantized(x: torch.Tensor, axis: int) -> Tensors:
    size, magnitudes = x.shape[axis], _as(x, torch.int32) & 0x7FFFFFFF
    padded = torch.nn.functional.pad(magnitudes, [0, 0] * (x.ndim - 1 - axis) + [0, -size % BLOCK])
    bits = padded.unflatten(axis, ((size + BLOCK - 1) // BLOCK, BLOCK)).amax(axis + 1)
    finite = torch.where(bits <= mxfp8_rules.LAST_AT_ZERO, 0, ((bits + mxfp8_rules.CARRY) >> 23) - mxfp8_rules.SHIFT)
    scales = torch.where(
        bits < mxfp8_rules.INFINITY, finite, mxfp8_rules.INFINITE_SCALE + (bits > mxfp8_rules.INFINITY).int()
    )
    scaled = (x * _spread(_power_of_two(254 - scales), axis, size)).clamp(
        -mxfp8_rules.LARGEST_CODE, mxfp8_rules.LARGEST_CODE
    )
    codes = torch.where(scaled.isnan(), mxfp8_rules.NAN_CODE, _as(scaled.to(torch.float8_e4m3fn), torch.uint8))
    return _as(codes, torch.float8_e4m3fn).contiguous(), scales.to(torch.uint8).contiguous()


@dataclasses.dataclass(frozen=True)
class Quantize(_fusion.Step):
    name = "mxfp8_quantize"
    which: str
    axis: int

    def portable(self, *tensors: torch.Tensor) -> Tensors:
        x = tensors[0].float()
        return [part for axis in mxfp8_rules.block_axes(self.which, x.ndim, self.axis) for part in _quantized(x, axis)]

    def obstacle(self, *tensors: torch.Tensor) -> Obstacle | None:
        return _dispatch.capability_obstacle(tensors[0].device, 9)

    def outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self.empty(tensors[0], tensors[0].shape)

    def empty(self, like: torch.Tensor, shape: Any) -> list[torch.Tensor]:
        return [
            like.new_empty(size, dtype=dtype)
            for axis in mxfp8_rules.block_axes(self.which, len(shape), self.axis)
            for size, dtype in ((shape, torch.float8_e4m3fn), (mxfp8_rules.scales_shape(shape, axis), torch.uint8))
        ]

    def launch(self, tensors: Tensors, outs: Tensors) -> None:
        from torch_rope._ops.mxfp8 import kernel as mxfp8
        from torch_rope._runtime import launch

        bits = [out.view(torch.uint8) for out in outs]
        launch.run(mxfp8.plan, [tensors[0].contiguous()], bits, (), self.which, self.axis)
