"""MXFP8: E4M3 codes, with one power-of-two scale for each block of 32."""

from jax_rope._ops.mxfp8.api import Mxfp8, quantize

__all__ = ["Mxfp8", "quantize"]
