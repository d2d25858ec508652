"""Quantisation and its inverse. Neither has a gradient, which goes by an anchor instead."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._ops import blocked_scales
from shared_specs._ops import mxfp8 as mxfp8_rules
from torch_rope._ops.anchor.op import Single
from torch_rope._ops.mxfp8 import portable
from torch_rope._runtime import backends
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Labels, Op, Tensors


@dataclass(frozen=True)
class Quantize(Op[Single]):
    """Its results are the codes and the scales of each direction in `which`."""

    name, takes = "mxfp8_quantize", Single
    which: str
    axis: int
    scale_layout: str = "plain"

    def labels(self, given: Single) -> Labels:
        dims = _layouts.leading_labels(given.x.ndim)
        return {"x": dims}, self.result_labels(dims)

    def result_labels(self, dims: str) -> list[str]:
        return [dims, "." if self.scale_layout == "blocked" else dims] * (2 if self.which == "both" else 1)

    def portable(self, given: Single) -> Tensors:
        x, parts = given.x.float(), list[torch.Tensor]()
        for axis in mxfp8_rules.block_axes(self.which, x.ndim, self.axis):
            codes, scales = portable.quantized(x, axis)
            if self.scale_layout == "blocked":
                scales = portable.to_blocked(scales, x.shape, self.axis, axis)
            parts += codes, scales
        return parts

    def obstacle(self, given: Single) -> Obstacle | None:
        return backends.capability_obstacle(given.x.device, 9)

    def outputs(self, given: Single) -> list[torch.Tensor]:
        return self.empty(given.x, given.x.shape)

    def empty(self, like: torch.Tensor, shape: Any) -> list[torch.Tensor]:
        return [
            like.new_empty(size, dtype=dtype)
            for axis in mxfp8_rules.block_axes(self.which, len(shape), self.axis)
            for size, dtype in ((shape, torch.float8_e4m3fn), (self._scales_shape(shape, axis), torch.uint8))
        ]

    def _scales_shape(self, shape: Any, axis: int) -> tuple[int, ...]:
        if self.scale_layout == "blocked":
            return (blocked_scales.size(*blocked_scales.grid(shape, self.axis, axis)),)
        return mxfp8_rules.scales_shape(shape, axis)

    def zero_padding(self, plan: Plan, outs: Tensors) -> None:
        """A kernel writes only the scales of blocks that exist. Whole tiles need no such step."""
        shape = outs[0].shape
        for axis, scales in zip(mxfp8_rules.block_axes(self.which, len(shape), self.axis), outs[1::2], strict=True):
            if scales.numel() > math.prod(mxfp8_rules.scales_shape(shape, axis)):
                plan.call(torch.Tensor.zero_, scales)

    def kernel(self, plan: Plan, given: Single, outs: Tensors) -> None:
        from torch_rope._ops.mxfp8 import kernel

        self.zero_padding(plan, outs)
        kernel.launch(plan, given.x, outs, self.which, self.axis, self.scale_layout == "blocked")


class Blocks(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


@dataclass(frozen=True)
class Dequantize(Op[Blocks]):
    """It has no kernel."""

    name, takes = "mxfp8_dequantize", Blocks
    axis: int
    dtype: str
    scale_layout: str = "plain"
    token_axis: int = 0  # Only blocked scales depend on it.

    def labels(self, given: Blocks) -> Labels:
        if self.scale_layout == "blocked":
            return {}, ["." * given.codes.ndim]
        dims = _layouts.leading_labels(given.codes.ndim)
        return {"codes": dims, "scales": dims}, [dims]

    def portable(self, given: Blocks) -> Tensors:
        codes, scales = given
        if self.scale_layout == "blocked":
            scales = portable.from_blocked(scales, codes.shape, self.token_axis, self.axis)
        return [portable.dequantized(codes, scales, self.axis, getattr(torch, self.dtype))]
