"""Rotary position embedding for JAX, in Pallas."""

from jax_rope._api import apply, explain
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
