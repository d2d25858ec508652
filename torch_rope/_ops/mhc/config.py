"""mHC's block sizes."""

from dataclasses import dataclass

from torch_rope._device.tiling import Tuning


@dataclass(frozen=True)
class Skinny:
    """A block of the streams, in a product with mHC's few logits."""

    tokens: int
    width: int
    warps: int
    stages: int
    per_processor: int  # programs


STREAMS = Tuning(warps=4)
STREAM_DOTS = Tuning(warps=4, stages=3)
SINKHORN_ENTRIES = 128
PROJECT = Skinny(128, 64, 4, 4, 2)
PROJECT_BACKWARD = Skinny(32, 128, 4, 2, 4)
BLOCK_BACKWARD = Skinny(32, 64, 4, 2, 2)
