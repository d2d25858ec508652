"""The block sizes of MLA's split, and of the reverse copy."""

from jax_rope._device.tiling import Tuning

SPLIT = Tuning(block_bytes=6144)
JOIN = Tuning()
