"""What a call's angles come from: positions, tables with a row per token, or tables and rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shared_specs._rotation import INVALID_POSITION, POSITION_LIMIT


class Positions(NamedTuple):
    """Positions or rows as `[axes or 1, ...]`: the int32 whole part, and the remainder if they are floats."""

    whole: Any
    fraction: Any = None

    def map(self, function: Callable[..., Any]) -> "Positions":
        return Positions(*(function(part) for part in self if part is not None))


class Sources(NamedTuple):
    """A table is `[axes or 1, ..., W]`, where `...` is its rows if there are `positions` and otherwise the tokens."""

    tables: tuple[Any, ...]
    positions: Positions | None

    @property
    def axes(self) -> int:
        return int((self.tables or self.positions or ())[0].shape[0])

    @property
    def token_shape(self) -> tuple[int, ...]:
        """It broadcasts against `x.shape[:-1]`."""
        return tuple(self.positions.whole.shape[1:] if self.positions else self.tables[0].shape[1:-1])

    def map(self, per_token: Callable[[Any], Any], shared: Callable[[Any], Any] = lambda table: table) -> "Sources":
        """Maps the arrays that follow the tokens, and the tables that all tokens pick rows from."""
        if self.positions is None:
            return Sources(tuple(map(per_token, self.tables)), None)
        return Sources(tuple(map(shared, self.tables)), self.positions.map(per_token))

    def labels(self, dims: str) -> "Sources":
        """For `Op.labels`, where the array that is rotated has the labels `dims`."""
        tokens = "".join("." if size == 1 else letter for letter, size in zip(dims, self.token_shape, strict=False))
        return self.map(lambda part: f".{tokens}."[: part.ndim], lambda _: "...")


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
