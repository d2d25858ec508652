"""`mxfp8.quantize`, and its result."""

import dataclasses
from typing import Any

import torch

from shared_specs import stored
from shared_specs._ops import blocked_scales
from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK
from torch_rope._ops.anchor import op as anchor
from torch_rope._ops.anchor.op import Anchor, Single
from torch_rope._ops.mxfp8 import portable
from torch_rope._ops.mxfp8.op import Blocks, Dequantize, Quantize
from torch_rope._runtime import arguments, backends, compat, entry, sharding
from torch_rope._runtime.op import Tensors


@dataclasses.dataclass(frozen=True, eq=False)
class Mxfp8(mxfp8_rules.Fields):
    """A quantised tensor. Its fields have no gradient, and those of a direction that was not asked for are None.

    Attributes:
        rowwise, columnwise: `float8_e4m3fn` codes, in the tensor's own shape.
        rowwise_scales, columnwise_scales: `float8_e8m0fnu` powers of two, one for each block.
        scale_layout: `"plain"` scales lie as their blocks do. `"blocked"` ones are flat, in the order of a GEMM.
    """

    _dtype: torch.dtype
    _anchor: torch.Tensor | None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(stored.with_typed_scales(state, lambda scales: scales.view(torch.float8_e8m0fnu)))

    def dequantize(self, which: str = "rowwise") -> torch.Tensor:
        """The values, in the dtype that they came from. Their gradient goes straight through the quantisation."""
        codes, scales, axis = self._pick(which)
        op = Dequantize(axis, str(self._dtype).removeprefix("torch."), self.scale_layout, self._axis)
        (values,) = entry.run(op, Blocks(codes, portable.reinterpreted(scales, torch.uint8)), backends.PORTABLE)
        return values if self._anchor is None else values + self._anchor


def quantize(
    x: torch.Tensor,
    which: str = "rowwise",
    *,
    axis: int | None = None,
    scale_layout: str = "plain",
    backend: str = "auto",
) -> Mxfp8:
    """Quantises `x`, bit for bit as the reference does.

    Args:
        which: `"rowwise"` blocks run along the last dimension, which must be a multiple of 32. `"columnwise"` ones
            run along `axis`, and the last may be short. `"both"` makes each from `x`.
        axis: The dimension of the tokens. By default that of `[tokens, width]`, `"thd"` or `"bshd"`.
        scale_layout: `"blocked"` writes the scales as cuBLAS reads them, for the matrix of tokens by channels if they
            are rowwise, and for its transpose if they are columnwise.
    """
    arguments.check_tensors(x=x)
    given_axis, axis = axis, mxfp8_rules.check("x", x, which, compat.constant(axis))
    blocked_scales.check_quantize(x, which, given_axis, axis, scale_layout)
    refuse_shards(scale_layout, x=x)
    sharding.require_whole_blocks("x", x, [] if which == "rowwise" else [axis], BLOCK)
    parts = entry.run(Quantize(which, axis, scale_layout), Single(x.detach()), backend)
    zeros = entry.run(Anchor(), Single(x), backend)[0] if anchor.is_needed(x) else None
    return assembled(Quantize(which, axis, scale_layout), parts, x.dtype, zeros)


def assembled(op: Quantize, parts: Tensors, dtype: torch.dtype, zeros: torch.Tensor | None) -> Mxfp8:
    """The ops give scales as bytes, which is how stored programs hold them."""
    typed = [portable.reinterpreted(each, torch.float8_e8m0fnu) if at % 2 else each for at, each in enumerate(parts)]
    return Mxfp8(*mxfp8_rules.fields(op.which, typed), op.axis, dtype, zeros, scale_layout=op.scale_layout)


def refuse_shards(scale_layout: str, **tensors: Any) -> None:
    """The blocked scales of a shard are no slice of the whole matrix's, so no placement describes them."""
    for name, x in tensors.items():
        if scale_layout == "blocked" and sharding.among([x]) and any(each.is_shard() for each in x.placements):
            raise ValueError(
                f"{name} is split as {x.placements}, but scale_layout='blocked' describes one rank's matrix; "
                "pass local tensors, from to_local()"
            )
