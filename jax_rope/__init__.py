"""Rotary position embedding for JAX, in Pallas."""

import importlib
import sys
from types import ModuleType

from jax_rope import cache, mhc, mla, mxfp8, qkv
from jax_rope._ops.heads.api import rms_norm_apply
from jax_rope._ops.positions.api import make_positions, shard, unshard
from jax_rope._ops.rotate.api import apply, apply_angles, apply_cos_sin, explain
from shared_specs import (
    INVALID_POSITION,
    ContextParallel,
    DynamicNTK,
    Linear,
    Llama3,
    LongRope,
    MhcSpec,
    Proportional,
    QkNorm,
    RopeSpec,
    Tables,
    UnsupportedError,
    Yarn,
    mrope_axes,
)
from shared_specs import __version__ as __version__
from shared_specs._exports import publish
from shared_specs.stored import keep_module_names

__all__ = [
    "INVALID_POSITION",
    "ContextParallel",
    "DynamicNTK",
    "Linear",
    "Llama3",
    "LongRope",
    "MhcSpec",
    "Proportional",
    "QkNorm",
    "RopeSpec",
    "Tables",
    "UnsupportedError",
    "Yarn",
    "apply",
    "apply_angles",
    "apply_cos_sin",
    "cache",
    "explain",
    "make_positions",
    "mhc",
    "mla",
    "mrope_axes",
    "mxfp8",
    "qkv",
    "rms_norm_apply",
    "shard",
    "unshard",
]


publish(sys.modules[__name__], cache, mhc, mla, mxfp8, qkv)
keep_module_names(sys.modules[__name__])


def __getattr__(name: str) -> ModuleType:
    if name in ("nnx", "integrations"):  # Loaded on first use, because flax is optional.
        return importlib.import_module(f"jax_rope.{name}")
    raise AttributeError(f"module 'jax_rope' has no attribute {name!r}")
