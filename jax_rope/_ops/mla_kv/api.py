"""`mla.split_kv`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_rope._ops.mla_kv.op import SplitKv, Unsplit
from jax_rope._runtime import arguments, dispatch
from jax_rope._runtime.sources import Unaligned
from shared_specs import RopeSpec, Tables
from shared_specs._ops import mla_kv as mla_kv_rules


@arguments.unwrapping
def split_kv(
    kv: Any,
    k_rope: Any,
    spec: RopeSpec | Tables,
    positions: Any = None,
    *,
    v_dim: int,
    layout: str = "bshd",
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Splits `kv` into key and value, and appends the rotated `k_rope` to every head of the key.

    Args:
        kv: In `layout`. The last `v_dim` channels of a head are its value, and the others begin its key.
        k_rope: The same tokens and dtype, with one head of `spec.rotary_dim` channels.
        spec: With `placement="trailing"`.
    """
    arguments.check_arrays(backend, kv=kv, k_rope=k_rope)
    mla_kv_rules.mla_key(spec)
    v_dim = mla_kv_rules.check_split(kv, k_rope, spec.rotary_dim, v_dim, layout)
    by = arguments.sources({"k_rope": k_rope}, spec, positions, layout)
    return _run(kv, k_rope, by, SplitKv(by.rotation, layout, v_dim), backend)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _run(kv: Any, k_rope: Any, by: Unaligned, op: SplitKv, backend: str) -> tuple[jax.Array, jax.Array]:
    return dispatch.call(op, Unsplit(jnp.asarray(kv), jnp.asarray(k_rope), by.aligned()), backend)
