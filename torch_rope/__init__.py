"""Rotary position embedding for PyTorch, in Triton."""

import importlib
import sys
from types import ModuleType

import torch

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
from shared_specs._scaling import Scaling as _Scaling
from shared_specs.stored import keep_module_names
from torch_rope import cache, mhc, mla, mxfp8, nn, qkv
from torch_rope import stored as _stored  # noqa: F401  It defines operators.
from torch_rope._ops.heads.api import rms_norm_apply
from torch_rope._ops.positions.api import make_positions, shard, unshard
from torch_rope._ops.rotate.api import apply, apply_angles, apply_cos_sin, explain
from torch_rope._runtime.saving import allow_scales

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
    "nn",
    "qkv",
    "rms_norm_apply",
    "shard",
    "unshard",
]


publish(sys.modules[__name__], cache, mhc, mla, mxfp8, qkv)
keep_module_names(sys.modules[__name__])
torch.serialization.add_safe_globals([RopeSpec, MhcSpec, ContextParallel, *_Scaling.__subclasses__()])
allow_scales()


def __getattr__(name: str) -> ModuleType:
    if name in ("bridge", "integrations"):  # Loaded on first use, because the bridge needs JAX.
        return importlib.import_module(f"torch_rope.{name}")
    raise AttributeError(f"module 'torch_rope' has no attribute {name!r}")
