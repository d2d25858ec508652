"""What a call's angles come from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shared_specs._rotation import key_has_axes, key_is_per_head


class Sources(NamedTuple):
    """Either `positions`, or the caller's tables and perhaps the `rows` to pick from them, or neither."""

    angles: Any = None
    cos: Any = None
    sin: Any = None
    rows: Any = None
    positions: Any = None
    factor: Any = None  # for each token, of the members that have one

    @property
    def tables(self) -> list[torch.Tensor]:
        return [table for table in (self.angles, self.cos, self.sin) if table is not None]

    @property
    def per_token(self) -> torch.Tensor | None:
        """The positions or the rows."""
        return self.positions if self.rows is None else self.rows

    def detached(self) -> "Sources":
        return Sources(*[None if each is None else each.detach() for each in self])

    def labels(self, layout: str, key: str) -> list[str]:
        """For a mesh. With rows, every rank needs all of a table."""
        has_axes = key_has_axes(key)

        def tokens(shape: Sequence[int], has_axes: bool = has_axes) -> str:
            batch = "b" if len(shape) == 2 + has_axes and shape[-2] > 1 else ""
            return (batch + ("t" if layout == "thd" else "s")).rjust(len(shape), ".")

        def heads(shape: Sequence[int]) -> str:
            return "".join(["." if size == 1 else letter for letter, size in zip(layout, shape, strict=False)])

        factor = [] if self.factor is None else [tokens(self.factor.shape, has_axes=False)]
        if self.per_token is None:
            rows = heads if key_is_per_head(key) else tokens
            return [*[rows(table.shape[:-1]) + "." for table in self.tables], *factor]
        return [*["." * table.ndim for table in self.tables], tokens(self.per_token.shape), *factor]
