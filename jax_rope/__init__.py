"""Rotary position embedding for JAX, in Pallas."""

import importlib
import sys
from types import ModuleType

from jax_rope import mhc, mla, mxfp8
from jax_rope._ops.positions.api import make_positions, shard, unshard
from jax_rope._ops.qk_norm.api import rms_norm_apply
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
    RopeSpec,
    UnsupportedError,
    Yarn,
    mrope_axes,
)

__all__ = [
    "INVALID_POSITION",
    "ContextParallel",
    "DynamicNTK",
    "Linear",
    "Llama3",
    "LongRope",
    "MhcSpec",
    "Proportional",
    "RopeSpec",
    "UnsupportedError",
    "Yarn",
    "apply",
    "apply_angles",
    "apply_cos_sin",
    "explain",
    "make_positions",
    "mhc",
    "mla",
    "mrope_axes",
    "mxfp8",
    "rms_norm_apply",
    "shard",
    "unshard",
]


def _publish(module: ModuleType, *former_names: str) -> None:
    """Pickles name a function by its module. New ones get the public name, and the first release's still open."""
    for name in module.__all__:
        if getattr(value := getattr(module, name), "__module__", "").startswith("jax_rope._"):
            value.__module__ = module.__name__
    sys.modules.update({f"jax_rope.{name}": module for name in former_names})


_publish(sys.modules[__name__], "_api", "_norm", "_packing")
_publish(mla, "_project", "_split")
_publish(mxfp8, "_mxfp8")
_publish(mhc)


def __getattr__(name: str) -> ModuleType:
    if name in ("nnx", "integrations"):  # Loaded on first use, because flax is optional.
        return importlib.import_module(f"jax_rope.{name}")
    raise AttributeError(f"module 'jax_rope' has no attribute {name!r}")
