"""What a call's angles come from: positions, tables with a row per token, or tables and rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shared_specs import _layouts
from shared_specs._ops import factor as factor_rules
from shared_specs._rotation import INVALID_POSITION, POSITION_LIMIT, Rotation, wrap


class Positions(NamedTuple):
    """Positions or rows as `[axes or 1, ...]`: the int32 whole part, and the remainder if they are floats."""

    whole: Any
    fraction: Any = None

    def map(self, function: Callable[..., Any]) -> "Positions":
        return Positions(*(function(part) for part in self if part is not None))


class Rates(NamedTuple):
    """How fast each pair turns. JAX has no 64-bit integers by default, so a turn's 64 bits come in two parts."""

    high: Any  # int32, in 2**-32 turns per position
    low: Any  # the rest, in the same unit and within +-0.5
    radians: Any  # per position, for a position's fraction

    @classmethod
    def of(cls, turns: Sequence[int], radians: Sequence[float], working: Any) -> "Rates":
        low = [wrap(word, 32) for word in turns]
        high = [wrap((word - rest) >> 32, 32) for word, rest in zip(turns, low, strict=True)]
        return cls(np.array(high, np.int32), (np.array(low) / 2**32).astype(working), np.array(radians, working))


class Sources(NamedTuple):
    """A table is `[axes or 1, ..., W]`, where `...` is its rows if there are `positions` and otherwise the tokens."""

    tables: tuple[Any, ...]
    positions: Positions | None
    rates: Rates | None = None  # in place of the rotation's own frequencies, so that one program serves many
    factor: Any = None  # shaped like positions, for the members that have one

    @property
    def axes(self) -> int:
        return int((self.tables or self.positions or ())[0].shape[0])

    @property
    def picks_rows(self) -> bool:
        return bool(self.tables and self.positions)

    @property
    def token_shape(self) -> tuple[int, ...]:
        """It broadcasts against `x.shape[:-1]`."""
        return tuple(self.positions.whole.shape[1:] if self.positions else self.tables[0].shape[1:-1])

    def map(self, per_token: Callable[[Any], Any], shared: Callable[[Any], Any] = lambda table: table) -> "Sources":
        """Maps the arrays that follow the tokens, and the tables that all tokens pick rows from."""
        factor = None if self.factor is None else per_token(self.factor)
        if self.positions is None:
            return Sources(tuple(map(per_token, self.tables)), None, factor=factor)
        return Sources(tuple(map(shared, self.tables)), self.positions.map(per_token), self.rates, factor)

    def labels(self, dims: str) -> "Sources":
        """For `Op.labels`, where the array that is rotated has the labels `dims`."""
        tokens = "".join("." if size == 1 else letter for letter, size in zip(dims, self.token_shape, strict=False))
        labels = self.map(lambda part: f".{tokens}."[: part.ndim], lambda _: "...")
        return labels._replace(rates=self.rates and Rates(".", ".", "."))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unaligned:
    """A call's rotation, and its checked sources in the caller's shapes. `jit` takes it as one argument."""

    rotation: Rotation = dataclasses.field(metadata={"static": True})
    layout: str = dataclasses.field(metadata={"static": True})
    tables: tuple[Any, ...]
    per_token: Any  # the positions, the rows or None
    rates: Rates | None = None
    factor: Any = None

    def with_rates(self, dtypes: Sequence[Any]) -> "Unaligned":
        """With its frequencies as operands. As constants, each length's would take a program of their own."""
        rotation, rates = _apart(self.rotation, np.float64 if np.float64 in dtypes else np.float32)
        return dataclasses.replace(self, rotation=rotation, rates=jax.device_put(rates))

    def aligned(self) -> Sources:
        given, has_axes = jax.lax.stop_gradient(self.per_token), bool(self.rotation.axes)
        if given is not None and not isinstance(given, Positions):
            given = split_positions(given, jnp)

        def aligned(part: Any) -> jax.Array:
            if given is None:
                return _layouts.align_table(jnp.asarray(part), self.layout, has_axes, self.rotation.per_head)
            return _layouts.align_positions(jnp.asarray(part), self.layout, has_axes)

        sources = Sources(self.tables, given, jax.lax.stop_gradient(self.rates))
        sources = sources.map(aligned, lambda table: jnp.asarray(table if has_axes else table[None]))
        if self.factor is None:
            return sources
        return _with_factor(sources, _layouts.align_positions(_constant(jnp.asarray(self.factor)), self.layout, False))


def _with_factor(sources: Sources, factor: jax.Array) -> Sources:
    """Kernels index all that follows the tokens alike, so if one has a batch then all get one."""
    tokens = jnp.broadcast_shapes(sources.token_shape, factor.shape[1:])
    return sources._replace(factor=factor).map(
        lambda part: jnp.broadcast_to(part, (len(part), *tokens, *part.shape[1 + len(tokens) :]))
    )


@jax.custom_jvp
def _constant(factor: jax.Array) -> jax.Array:
    return factor


@_constant.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise ValueError(factor_rules.NO_GRADIENT.replace("detach it", "use jax.lax.stop_gradient"))


@functools.lru_cache(maxsize=16)
def _apart(rotation: Rotation, working: Any) -> tuple[Rotation, Rates]:
    bare = dataclasses.replace(rotation, frequencies=(1.0,) * rotation.pairs)
    return bare, Rates.of(rotation.turns, rotation.frequencies, working)


def split_positions(positions: Any, xp: Any) -> Positions:
    """Splits positions of any dtype, with NumPy or `jax.numpy`. One out of range becomes `INVALID_POSITION`."""
    dtype = positions.dtype
    if np.can_cast(dtype, np.int32):
        return Positions(positions.astype(np.int32))
    valid = positions < dtype.type(POSITION_LIMIT)
    if dtype.kind != "u":
        valid &= positions > dtype.type(-POSITION_LIMIT)
    safe = xp.where(valid, positions, dtype.type(0))
    whole = safe.astype(np.int32)
    fraction = safe - whole.astype(dtype) if dtype.kind == "f" else None
    return Positions(xp.where(valid, whole, np.int32(INVALID_POSITION)), fraction)


def picked(sources: Sources) -> Sources:
    """With a row for each token in place of tables that they pick from."""
    if sources.positions is None or not sources.tables:
        return sources
    rows = sources.positions.whole
    by_axis = ([pick(plane, rows[axis % len(rows)]) for axis, plane in enumerate(table)] for table in sources.tables)
    return Sources(tuple(map(jnp.stack, by_axis)), None, factor=sources.factor)


def pick(table: jax.Array, rows: jax.Array) -> jax.Array:
    if table.shape[0] == 0:  # Then there are no tokens either.
        return jnp.zeros((*rows.shape, table.shape[-1]), table.dtype)
    # An Explicit mesh asks where a gather's result goes: where the rows are.
    sharding = jax.typeof(rows).sharding
    return table.at[rows].get(
        mode="fill", wrap_negative_indices=False, out_sharding=sharding if any(sharding.spec) else None
    )
