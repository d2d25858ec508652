"""The block sizes of heads that are held whole, measured on an H200."""

from jax_rope._device.tiling import Tuning
from shared_specs._rotation import Rotation

FORWARD = Tuning(block_bytes=8192, max_heads=8)  # Each thread takes two heads, which share their trigonometry.
FORWARD_BY_TABLES = Tuning()
BACKWARD = Tuning()
# How many blocks a program takes in turn, and so adds up of the weight's gradient.
STEPS, STEPS_ACROSS_HEADS = 16, 32


def tuning(rotation: Rotation, backward: bool) -> Tuning:
    return BACKWARD if backward else FORWARD_BY_TABLES if rotation.tables else FORWARD


def backward_steps(across_heads: bool) -> int:
    return STEPS_ACROSS_HEADS if across_heads else STEPS
