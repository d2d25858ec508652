"""`make_positions`, `shard` and `unshard`."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope._runtime import arguments
from jax_rope._runtime.sources import split_positions
from shared_specs import ContextParallel, _checks, _token_order
from shared_specs._ops import positions as position_rules
from shared_specs._values import integer

_ON_DEVICE = (jax.Array,)
# Unrolled, the binary search fuses with the arithmetic around it; as a loop it is a kernel per step.
_XP = SimpleNamespace(
    where=jnp.where,
    clip=jnp.clip,
    argsort=jnp.argsort,
    searchsorted=functools.partial(jnp.searchsorted, method="scan_unrolled"),
)


@arguments.unwrapping
def make_positions(
    tokens: int | None = None,
    *,
    offset: Any = 0,
    cu_seqlens: Any = None,
    segments: Any = None,
    cp: ContextParallel | None = None,
) -> jax.Array:
    """The int32 positions of this rank's tokens. Call it once per step, and share the result among the layers.

    Args:
        tokens: The number of tokens on this rank. Static.
        offset: The first position: a scalar, or one per sequence. Without `cu_seqlens`, one per sequence
            gives `[B, tokens]`.
        cu_seqlens: The global start of each packed sequence and the end of the last, padding included.
            Tokens past that end get position 0. A defect raises in a list or NumPy array, and in a JAX array
            it makes every position `INVALID_POSITION`, which `apply` turns into NaN.
        segments: In place of `cu_seqlens`, the document id of each token of whole rows, as `[B, S]` or `[S]`.
            Positions restart wherever the id changes. `tokens` may be left out, and `offset` may be one per row.
        cp: This rank's share of the pack.
    """
    offset, cu_seqlens, segments = map(arguments.stacked, (offset, cu_seqlens, segments))
    if not jax.export.is_symbolic_dim(cast(int, tokens)) and (tokens is not None or segments is None):
        tokens = integer("tokens", tokens, least=0)
    if segments is not None:
        segments, offset, cp = position_rules.check_segments(segments, tokens, offset, cu_seqlens, cp, _ON_DEVICE)
        _warn_of_defects(1, offset, None, None)
        # Compared where they are, since JAX would narrow the host's 64-bit ids.
        starts = _token_order.document_starts(jnp if isinstance(segments, jax.Array) else np, segments)
        return _document_positions(starts, _operand(offset), *_apart(cp))
    offset, cu, cp = position_rules.check_positions(tokens, offset, cu_seqlens, cp, _ON_DEVICE)
    _warn_of_defects(tokens, offset, cu, cp)
    return _positions(_operand(offset), _operand(cu), *_apart(cp), tokens)


@arguments.unwrapping
def shard(x: Any, cp: ContextParallel | None, *, axis: int, cu_seqlens: Any = None) -> jax.Array:
    """The tokens along `axis` that this rank holds.

    A defect that only the device can see fills floats with NaN, and int32 or int64 with `INVALID_POSITION`.
    """
    axis, cu, cp = _checked(x := _array(x), cp, axis, cu_seqlens)
    return _gather(x, _operand(cu), *_apart(cp), axis, undo=False)


@arguments.unwrapping
def unshard(x: Any, cp: ContextParallel | None, *, axis: int, cu_seqlens: Any = None) -> jax.Array:
    """Puts all ranks' shards, concatenated along `axis` in rank order, back in token order."""
    axis, cu, cp = _checked(x := _array(x), cp, axis, cu_seqlens)
    return _gather(x, _operand(cu), None, dataclasses.replace(cp, rank=0), axis, undo=True)


def _checked(x: jax.Array, cp: Any, axis: int, cu: Any) -> tuple[int, Any, ContextParallel]:
    axis, cu, cp = position_rules.check_shard(x.shape, cp, axis, arguments.stacked(cu), _ON_DEVICE)
    if arguments.is_visible(cu):
        _checks.warn_if_refused(position_rules.check_shard, x.shape, cp, axis, np.asarray(cu), ())
    return axis, cu, cp


def _warn_of_defects(tokens: Any, *rest: Any) -> None:
    """`rest` is the offset, `cu_seqlens` and `cp`."""
    if any(map(arguments.is_visible, rest)):
        seen = [np.asarray(each) if arguments.is_visible(each) else each for each in rest]
        _checks.warn_if_refused(position_rules.check_positions, tokens, *seen, _ON_DEVICE)


def _array(x: Any) -> jax.Array:
    if isinstance(x := arguments.stacked(x), jax.Array):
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


@functools.partial(jax.jit, static_argnums=3)
def _document_positions(starts: jax.Array, offset: Any, rank: Any, cp: ContextParallel) -> jax.Array:
    every = jnp.expand_dims(jnp.arange(starts.shape[-1], dtype=jnp.int32), range(starts.ndim - 1))
    running_max = functools.partial(jax.lax.cummax, axis=starts.ndim - 1)
    return _token_order.document_positions(_XP, every, starts, _int32(offset), _together(rank, cp), running_max)


@functools.partial(jax.jit, static_argnums=(3, 4), static_argnames="undo")
def _gather(x: jax.Array, cu: Any, rank: Any, cp: ContextParallel, axis: int, *, undo: bool) -> jax.Array:
    find = _token_order.unshard_rows if undo else _token_order.shard_rows
    count = x.shape[axis] if undo else x.shape[axis] // cp.size
    rows, sound = find(_XP, jnp.arange(count, dtype=jnp.int32), _int32(cu), _together(rank, cp))
    # An Explicit mesh asks where a gather's result goes: where x was.
    sharding = jax.typeof(x).sharding
    out = x.at[(slice(None),) * axis + (rows,)].get(out_sharding=sharding if any(sharding.spec) else None)
    return out if sound is True else jnp.where(sound, out, np.array(_token_order.poison(x.dtype.name), x.dtype))
