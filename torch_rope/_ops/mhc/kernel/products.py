"""Products with mHC's few logits.

Tensor cores multiply bfloat16, so a wider number goes in as two parts, which together hold 16 bits of it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from torch_rope._device import intrinsics, tiling
from torch_rope._ops.mhc.config import Skinny


@dataclass(frozen=True)
class Sizes:
    streams: int
    padded_streams: int
    width: int
    logits: int
    block_tokens: int
    block_width: int
    block_logits: int

    @classmethod
    def of(cls, x: torch.Tensor, logits: int, tile: Skinny) -> "Sizes":
        """More logits and wider numbers take more registers and shared memory, so their blocks are narrower."""
        block_logits = max(16, tiling.padded(logits))
        block_width = max(16, tile.width * 64 // max(64, block_logits * x.itemsize, 32 * x.itemsize))
        return cls(x.shape[1], tiling.padded(x.shape[1]), x.shape[2], logits, tile.tokens, block_width, block_logits)


@triton.jit
def parts(value: tl.tensor, BOTH: tl.constexpr = True) -> tl.tuple:
    if value.dtype == tl.bfloat16:
        found: tl.tuple = (value,)
    else:
        wide = value.to(tl.float32)
        found = (intrinsics.narrow(wide, tl.bfloat16),)
        if BOTH:
            found += (intrinsics.narrow(wide - found[0].to(tl.float32), tl.bfloat16),)
    return found


@triton.jit
def dot(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """Of two matrices' `parts`."""
    if len(a) > 1:
        total = intrinsics.dot(a[1], b[0], total)
    if len(b) > 1:
        total = intrinsics.dot(a[0], b[1], total)
    return intrinsics.dot(a[0], b[0], total)


@triton.jit
def weight_columns(first: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Those for each stream's block from channel `first`, with the blocks side by side. And which of them exist."""
    index = tl.arange(0, SIZES.padded_streams * SIZES.block_width)[None, :]
    stream, channel = index // SIZES.block_width, first + index % SIZES.block_width
    return stream * SIZES.width + channel, (stream < SIZES.streams) & (channel < SIZES.width)
