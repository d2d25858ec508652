"""Manifold-constrained hyper-connections: a residual of several streams, mixed by learned maps around each layer."""

from jax_rope._ops.mhc.api import aggregate, coefficients, combine, hyper_connect, sinkhorn

__all__ = ["aggregate", "coefficients", "combine", "hyper_connect", "sinkhorn"]
