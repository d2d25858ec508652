"""mHC's block sizes."""

from dataclasses import dataclass, replace

import torch

from torch_rope._device.tiling import Tuning, padded


@dataclass(frozen=True)
class Skinny:
    """A block of the streams, in a product with mHC's few logits."""

    tokens: int
    width: int
    warps: int
    stages: int = 1
    per_processor: int = 0  # programs, in a backward pass

    def for_at_most(self, tokens: int) -> "Skinny":
        return replace(self, tokens=max(16, min(self.tokens, padded(tokens))))


STREAMS = Tuning(warps=4)
STREAM_DOTS = Tuning(warps=4, stages=3)
SINKHORN_ENTRIES = 128
GATHER_WARPS = 8
WIDEST_GATHER = 8192  # channels that stay in registers
PROJECT = Skinny(128, 64, 4, stages=4)
FLAT_CHUNK = 4  # blocks of `PROJECT` in a chunk of the `Tree`
MIX_AND_PROJECT = Skinny(32, 64, 4, stages=2)
PROJECT_BACKWARD = Skinny(32, 128, 4, per_processor=3)
BLOCK_BACKWARD = Skinny(32, 64, 8, per_processor=1)
SEAM_BACKWARD = Skinny(16, 64, 4, per_processor=2)


def along_a_token(x: torch.Tensor, tuning: Tuning) -> tuple[int, int]:
    """The threads and the stages of a program in which each thread takes 8 channels of all streams at a time."""
    streams, width = x.shape[-2:]
    # The stages of more than four 16-bit streams would leave room for few blocks on a processor.
    return max(32, min(32 * tuning.warps, padded(width) // 8)), tuning.stages if streams * x.itemsize <= 8 else 1
