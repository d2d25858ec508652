"""The block sizes of heads that are held whole, measured on an H200."""

from shared_specs._ops.qk_norm import MAX_WIDTH
from torch_rope._device.tiling import Tuning

FORWARD = Tuning(max_kept=MAX_WIDTH)
BACKWARD = Tuning(max_kept=MAX_WIDTH, steps=16, stages=4)
FORWARD_BY_TABLES = Tuning(block_bytes=4096, max_heads=8, max_kept=MAX_WIDTH)
# Every warp of a token computes its cos and sin again, so these take as few warps as their registers allow.
ACROSS_FORWARD = Tuning(block_bytes=8192, max_kept=MAX_WIDTH)
ACROSS_BACKWARD = Tuning(max_kept=MAX_WIDTH, steps=32, stages=3)
COPIED_STEPS = 4  # how many blocks of tokens a backward program takes at once, if it only copies them


def forward(across_heads: bool, by_tables: bool) -> Tuning:
    return ACROSS_FORWARD if across_heads else FORWARD_BY_TABLES if by_tables else FORWARD


def backward(across_heads: bool) -> Tuning:
    return ACROSS_BACKWARD if across_heads else BACKWARD
