"""The norm's block sizes."""

from jax_rope._device.tiling import Tuning

TUNING = Tuning()
BACKWARD_STEPS = 16  # how many blocks a program takes in turn, and so adds up of the weight's gradient
