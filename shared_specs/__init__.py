"""The framework-free definition of rotary position embedding."""

import sys

from shared_specs import reference
from shared_specs._axes import mrope_axes
from shared_specs._backends import UnsupportedError
from shared_specs._exports import publish
from shared_specs._mhc import MhcSpec
from shared_specs._parallel import ContextParallel
from shared_specs._porting import reordering
from shared_specs._qk_norm import QkNorm
from shared_specs._rotation import INVALID_POSITION
from shared_specs._scaling import DynamicNTK, Linear, Llama3, LongRope, Proportional, Yarn
from shared_specs._spec import RopeSpec
from shared_specs._tables import Tables

__version__ = "0.2.0"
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
    "mrope_axes",
    "reference",
    "reordering",
]

publish(sys.modules[__name__])
