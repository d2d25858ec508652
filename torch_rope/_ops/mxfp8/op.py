"""Quantisation and its inverse. Neither has a gradient, which goes by an anchor instead."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_specs import _layouts
from shared_specs._backends import Obstacle
from shared_specs._ops import mxfp8 as mxfp8_rules
from torch_rope._ops.anchor.op import Single
from torch_rope._ops.mxfp8 import portable
from torch_rope._runtime import backends
from torch_rope._runtime.launch import Plan
from torch_rope._runtime.op import Labels, Op, Tensors, flatten


@dataclass(frozen=True)
class Quantize(Op[Single]):
    """Its results are the codes and the scales of each direction in `which`."""

    name, takes = "mxfp8_quantize", Single
    which: str
    axis: int

    def labels(self, given: Single) -> Labels:
        dims = _layouts.leading_labels(given.x.ndim)
        return {"x": dims}, [dims] * (4 if self.which == "both" else 2)

    def portable(self, given: Single) -> Tensors:
        x = given.x.float()
        return flatten([portable.quantized(x, axis) for axis in mxfp8_rules.block_axes(self.which, x.ndim, self.axis)])

    def obstacle(self, given: Single) -> Obstacle | None:
        return backends.capability_obstacle(given.x.device, 9)

    def outputs(self, given: Single) -> list[torch.Tensor]:
        return self.empty(given.x, given.x.shape)

    def empty(self, like: torch.Tensor, shape: Any) -> list[torch.Tensor]:
        return [
            like.new_empty(size, dtype=dtype)
            for axis in mxfp8_rules.block_axes(self.which, len(shape), self.axis)
            for size, dtype in ((shape, torch.float8_e4m3fn), (mxfp8_rules.scales_shape(shape, axis), torch.uint8))
        ]

    def kernel(self, plan: Plan, given: Single, outs: Tensors) -> None:
        from torch_rope._ops.mxfp8 import kernel

        kernel.launch(plan, given.x, outs, self.which, self.axis)


class Blocks(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


@dataclass(frozen=True)
class Dequantize(Op[Blocks]):
    """It has no kernel."""

    name, takes = "mxfp8_dequantize", Blocks
    axis: int
    dtype: str

    def labels(self, given: Blocks) -> Labels:
        dims = _layouts.leading_labels(given.codes.ndim)
        return {"codes": dims, "scales": dims}, [dims]

    def portable(self, given: Blocks) -> Tensors:
        return [portable.dequantized(*given, self.axis).to(getattr(torch, self.dtype))]
