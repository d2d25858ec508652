"""Rotary position embedding for PyTorch, in Triton."""

import importlib
import sys
from types import ModuleType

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
from torch_rope import mhc, mla, mxfp8, nn
from torch_rope._ops.positions.api import make_positions, shard, unshard
from torch_rope._ops.qk_norm.api import rms_norm_apply
from torch_rope._ops.rotate.api import apply, apply_angles, apply_cos_sin, explain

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
    "nn",
    "rms_norm_apply",
    "shard",
    "unshard",
]

# Pickles name a function by its module. Those of the first release name these, and later ones the public modules.
for _old, _public in {
    "_api": "",
    "_norm": "",
    "_packing": "",
    "_split": ".mla",
    "_project": ".mla",
    "_mxfp8": ".mxfp8",
}.items():
    sys.modules[f"{__name__}.{_old}"] = sys.modules[__name__ + _public]
for _module in (sys.modules[__name__], mhc, mla, mxfp8):
    for _value in map(vars(_module).get, _module.__all__):
        if getattr(_value, "__module__", "").startswith(f"{__name__}._"):
            _value.__module__ = _module.__name__


def __getattr__(name: str) -> ModuleType:
    if name in ("bridge", "integrations"):  # Loaded on first use, because the bridge needs JAX.
        return importlib.import_module(f"torch_rope.{name}")
    raise AttributeError(f"module 'torch_rope' has no attribute {name!r}")
