"""`mxfp8.quantize`, and its result."""

import dataclasses

import torch

from shared_specs._ops import mxfp8 as mxfp8_rules
from shared_specs._ops.mxfp8 import BLOCK
from torch_rope._ops.anchor import op as anchor
from torch_rope._ops.anchor.op import Anchor, Single
from torch_rope._ops.mxfp8.op import Blocks, Dequantize, Quantize
from torch_rope._runtime import arguments, backends, compat, entry, sharding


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
        op = Dequantize(axis, str(self._dtype).removeprefix("torch."))
        (values,) = entry.run(op, Blocks(codes, scales), backends.PORTABLE)
        return values if self._anchor is None else values + self._anchor


def quantize(x: torch.Tensor, which: str = "rowwise", *, axis: int | None = None, backend: str = "auto") -> Mxfp8:
    """Quantises `x`, bit for bit as the reference does.

    Args:
        which: `"rowwise"` blocks run along the last dimension, which must be a multiple of 32. `"columnwise"` ones
            run along `axis`, and the last may be short. `"both"` makes each from `x`.
        axis: The dimension of the tokens. By default that of `[tokens, width]`, `"thd"` or `"bshd"`.
    """
    arguments.check_tensors(x=x)
    axis = mxfp8_rules.check("x", x, which, compat.constant(axis))
    sharding.require_whole_blocks("x", x, [] if which == "rowwise" else [axis], BLOCK)
    parts = entry.run(Quantize(which, axis), Single(x.detach()), backend)
    zeros = entry.run(Anchor(), Single(x), backend)[0] if anchor.is_needed(x) else None
    return Mxfp8(*mxfp8_rules.fields(which, parts), axis, x.dtype, zeros)  # type: ignore[call-arg]
