"""`qkv.join`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._ops.heads.api import rms_norm_apply
from jax_rope._runtime import arguments
from shared_specs import QkNorm, RopeSpec, Tables
from shared_specs._ops import join as join_rules


@arguments.unwrapping
def join(
    streams: Sequence[Sequence[Any]],
    spec: Sequence[RopeSpec | Tables | None],
    positions: Sequence[Any] | None = None,
    *,
    norm: Sequence[QkNorm],
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalises and rotates the q and k of several streams, such as text and image, and joins them into one sequence.

    It is `rms_norm_apply` on each stream and then `jnp.concatenate`, so unlike in PyTorch it saves no pass.

    Args:
        streams: A `(q, k, v)` in `layout` for each stream, in the order in which they join. Only their lengths differ.
        spec, positions: One entry for each stream, as in `apply`. A stream whose spec is None does not rotate.
        norm: One for each stream.

    Returns:
        q, k and v in `layout`.
    """
    check_arrays = functools.partial(arguments.check_arrays, backend)
    found = join_rules.checked(streams, spec, positions, norm, layout, check_arrays, _zeros)
    join_rules.check_rotations(found, layout, arguments.sources)
    return join_rules.in_steps(found, rms_norm_apply, jnp.concatenate, layout, backend=backend)


def _zeros(_: Any, shape: tuple[int, int]) -> jax.Array:
    return jnp.zeros(shape, jnp.float32)
