"""`make_positions`, `shard` and `unshard`."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope._runtime.sources import split_positions
from shared_specs import _checks, _token_order
from shared_specs._ops import positions as position_rules
from shared_specs._parallel import ContextParallel
from shared_specs._values import integer

_ON_DEVICE = (jax.Array,)
# Unrolled, the binary search fuses with the arithmetic around it; as a loop it is a kernel per step.
_XP = SimpleNamespace(
    where=jnp.where,
    clip=jnp.clip,
    argsort=jnp.argsort,
    searchsorted=functools.partial(jnp.searchsorted, method="scan_unrolled"),
)


def make_positions(
    tokens: int, *, offset: Any = 0, cu_seqlens: Any = None, cp: ContextParallel | None = None
) -> jax.Array:
    """The int32 positions of this rank's tokens. Call it once per step, and share the result among the layers.

    Args:
        tokens: The number of tokens on this rank. Static.
        offset: The first position: a scalar, or one per sequence. Without `cu_seqlens`, one per sequence
            gives `[B, tokens]`.
        cu_seqlens: The global start of each packed sequence and the end of the last, padding included.
            Tokens past that end get position 0. A defect raises in a list or NumPy array, and in a JAX array
            it makes every position `INVALID_POSITION`, which `apply` turns into NaN.
        cp: This rank's share of the pack.
    """
    if not jax.export.is_symbolic_dim(tokens):
        tokens = integer("tokens", tokens, least=0)
    offset, cu, cp = position_rules.check_positions(tokens, offset, cu_seqlens, cp, _ON_DEVICE)
    return _positions(_operand(offset), _operand(cu), *_apart(cp), tokens)


def shard(x: Any, cp: ContextParallel | None, *, axis: int, cu_seqlens: Any = None) -> jax.Array:
    """The tokens along `axis` that this rank holds.

    A defect that only the device can see fills floats with NaN, and int32 or int64 with `INVALID_POSITION`.
    """
    x = _array(x)
    axis, cu, cp = position_rules.check_shard(x.shape, cp, axis, cu_seqlens, _ON_DEVICE)
    return _gather(x, _operand(cu), *_apart(cp), axis, undo=False)


def unshard(x: Any, cp: ContextParallel | None, *, axis: int, cu_seqlens: Any = None) -> jax.Array:
    """Puts all ranks' shards, concatenated along `axis` in rank order, back in token order."""
    x = _array(x)
    axis, cu, cp = position_rules.check_shard(x.shape, cp, axis, cu_seqlens, _ON_DEVICE)
    return _gather(x, _operand(cu), None, dataclasses.replace(cp, rank=0), axis, undo=True)


def _array(x: Any) -> jax.Array:
    if isinstance(x, jax.Array):
        return x
    host = _checks.host_array("x", x)
    narrow = host.astype(jax.dtypes.canonicalize_dtype(host.dtype))
    if narrow.dtype != host.dtype and not np.array_equal(narrow, host, equal_nan=True):
        raise ValueError(f"x has {host.dtype} values that JAX would change; cast it, or set jax_enable_x64")
    return jnp.asarray(narrow)


def _operand(value: Any) -> Any:
    return value if value is None or isinstance(value, jax.Array) else np.array(value, np.int32)


def _apart(cp: ContextParallel) -> tuple[Any, ContextParallel]:
    """A traced rank as an operand, and the rest as a static argument."""
    return (None, cp) if isinstance(cp.rank, int) else (cp.rank, dataclasses.replace(cp, rank=0))


def _together(rank: Any, cp: ContextParallel) -> ContextParallel:
    return cp if rank is None else dataclasses.replace(cp, rank=_int32(rank))


def _int32(array: Any) -> Any:
    return None if array is None else split_positions(jnp.asarray(array), jnp).whole


@functools.partial(jax.jit, static_argnums=(3, 4))
def _positions(offset: Any, cu: Any, rank: Any, cp: ContextParallel, tokens: int) -> jax.Array:
    local = jnp.arange(tokens, dtype=jnp.int32)
    return _token_order.positions(_XP, local, _int32(offset), _int32(cu), _together(rank, cp)).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=(3, 4), static_argnames="undo")
def _gather(x: jax.Array, cu: Any, rank: Any, cp: ContextParallel, axis: int, *, undo: bool) -> jax.Array:
    find, count = (
        (_token_order.unshard_rows, x.shape[axis]) if undo else (_token_order.shard_rows, x.shape[axis] // cp.size)
    )
    rows, sound = find(_XP, jnp.arange(count, dtype=jnp.int32), _int32(cu), _together(rank, cp))
    # An Explicit mesh asks where a gather's result goes: where x was.
    sharding = jax.typeof(x).sharding
    out = x.at[(slice(None),) * axis + (rows,)].get(out_sharding=sharding if any(sharding.spec) else None)
    return out if sound is True else jnp.where(sound, out, np.array(_token_order.poison(x.dtype.name), x.dtype))
