"""Rotary position embedding for PyTorch, in Triton."""

from shared_specs import (
    INVALID_POSITION,
    DynamicNTK,
    Linear,
    Llama3,
    LongRope,
    Proportional,
    RopeSpec,
    UnsupportedError,
    Yarn,
    mrope_axes,
)
from torch_rope._api import apply, explain

__all__ = [
    "INVALID_POSITION",
    "DynamicNTK",
    "Linear",
    "Llama3",
    "LongRope",
    "Proportional",
    "RopeSpec",
    "UnsupportedError",
    "Yarn",
    "apply",
    "explain",
    "mrope_axes",
]
