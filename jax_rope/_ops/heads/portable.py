"""A head's steps in plain XLA."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._device.reduce import widened
from jax_rope._ops.rotate.portable import rotate_differentiably
from jax_rope._runtime.sources import Sources
from shared_specs._members import Member
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._qk_norm import Options
from shared_specs._rotation import Rotation


def finish(
    member: Member,
    x: jax.Array,
    weight: jax.Array | None,
    sources: Sources,
    rotation: Rotation,
    layout: str,
    factor: Any = None,
) -> jax.Array:
    """The result has the dtype of `x`, and is rounded to it once. `factor` multiplies that of `sources`."""
    heads = x if member.at_most_rotates else widened(x)
    if member.norm is not None:
        heads = _normalised(heads, weight, member.norm, layout)
    if member.rotates:
        heads = rotate_differentiably(heads, sources, rotation)
    factors = [factor, None if sources.factor is None else sources.factor[0, ..., None]] if member.has_factor else []
    for each in factors:
        heads = heads if each is None else heads * each.astype(heads.dtype)
    if member.scale != 1:
        heads = heads * member.scale
    return heads.astype(x.dtype)


def _normalised(x: jax.Array, weight: jax.Array | None, norm: Options, layout: str) -> jax.Array:
    unit = x / jnp.sqrt(jnp.square(x).mean(qk_norm_rules.axes(layout, norm.across_heads), keepdims=True) + norm.eps)
    if weight is None:
        return unit
    gain = weight.astype(x.dtype) + int(norm.zero_centered)
    return unit * gain.reshape(qk_norm_rules.gain_shape(x.shape, layout, norm.across_heads))
