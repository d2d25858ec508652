"""The block sizes of mHC."""

import math
from typing import NamedTuple

STREAMS = 256  # channels in a block
HELD = 8  # blocks of a token's gathered streams that stay in registers


class Skinny(NamedTuple):
    """A block of the streams, in a product with mHC's few logits."""

    tokens: int
    runs: int  # of 32 channels, loaded at once
    blocks: int  # the least to launch, if there is work for so many

    def steps(self, runs: int, rows: int) -> tuple[int, int]:
        """How many of `runs` a block loads at once, and how often it does, if the tokens make `rows` blocks."""
        at_once = math.gcd(runs, self.runs)
        most = max(runs * rows // self.blocks // at_once, 1)
        return at_once, max(size for size in range(1, most + 1) if runs // at_once % size == 0)


PROJECT = Skinny(128, 8, 132)
MIX_AND_PROJECT = Skinny(64, 1, 132)
CHUNK = 256  # channels of all streams, in a chunk of the `Tree`
PROJECT_BACKWARD = Skinny(64, 1, 8192)
SEAM_BACKWARD = Skinny(32, 1, 8192)
