"""The norm's block sizes."""

from torch_rope._device.tiling import Tuning

MAX_WIDTH = 8192  # A block holds whole heads.
FORWARD = Tuning(max_kept=MAX_WIDTH)
BACKWARD = Tuning(max_kept=MAX_WIDTH, steps=16, stages=3)
