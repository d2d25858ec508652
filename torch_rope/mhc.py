"""Manifold-constrained hyper-connections: a residual of several streams, mixed by learned maps around each layer."""

from shared_specs._mhc import Carry, ShiftedCarry
from torch_rope._ops.mhc.api.chain import advance, enter, hyper_connect, leave
from torch_rope._ops.mhc.api.steps import aggregate, coefficients, combine, sinkhorn

__all__ = [
    "Carry",
    "ShiftedCarry",
    "advance",
    "aggregate",
    "coefficients",
    "combine",
    "enter",
    "hyper_connect",
    "leave",
    "sinkhorn",
]
