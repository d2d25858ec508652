"""Where a layout such as `"bshd"` puts the tokens and the heads."""

from collections.abc import Sequence
from typing import Any

from shared_specs._values import choice

LAYOUTS = ("bshd", "sbhd", "bhsd", "thd")


def check_rank(name: str, array: Any, layout: str) -> None:
    if len(array.shape) != len(layout):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, but layout={layout!r} needs {len(layout)} dimensions; "
            f"reshape it, or name its layout from {LAYOUTS}"
        )


def check_rank_without_heads(name: str, array: Any, layout: str) -> None:
    if len(array.shape) != len(choice("layout", layout, LAYOUTS)) - 1:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, but layout={layout!r} without its heads needs {len(layout) - 1} "
            "dimensions; flatten its heads and channels into the last, or name its layout"
        )


def batch_and_length(shape: Sequence[int], layout: str) -> tuple[int, int]:
    return (1, shape[0]) if layout == "thd" else (shape[layout.index("b")], shape[layout.index("s")])


def align_positions(positions: Any, layout: str, has_axes: bool, trailing: int = 0) -> Any:
    """A view of checked positions as `[axes or 1, ...]`, where `...` broadcasts against `x.shape[:-1]`.

    A table with a row per token aligns in the same way, and keeps its one `trailing` dimension.
    """
    if not positions.ndim:
        positions = positions[None]
    if positions.ndim - trailing == 1 or not has_axes:
        positions = positions[None]
    if layout == "thd":
        return positions[:, :, None]
    if positions.ndim - trailing == 2:
        positions = positions[:, None]
    if layout == "sbhd":
        positions = positions.swapaxes(1, 2)
    return positions[:, :, None] if layout == "bhsd" else positions[:, :, :, None]


def align_table(table: Any, layout: str, has_axes: bool, per_head: bool) -> Any:
    """Likewise for a checked table with a row for each token, or for each of their heads."""
    return table[None] if per_head else align_positions(table, layout, has_axes, trailing=1)


def resized(shape: Sequence[int], layout: str, heads: int, width: int) -> tuple[int, ...]:
    """The shape for the same tokens, with other heads."""
    at = layout.index("h")
    return (*shape[:at], heads, *shape[at + 1 : -1], width)


def query_shape(x_shape: Sequence[int], layout: str, heads: int, width: int) -> tuple[int, ...]:
    at = layout.index("h")
    return (*x_shape[:at], heads, *x_shape[at:-1], width)


def token_axis(layout: str) -> int:
    return 0 if layout == "thd" else layout.index("s")


def labels(layout: str) -> str:
    """A letter for each dimension that a mesh may split, and otherwise a dot."""
    return layout.replace("d", ".")


def head_labels(layout: str, letter: str = "h") -> str:
    """Where it may split only the heads. Every copy of a cache needs every token."""
    return "".join([letter if each == "h" else "." for each in layout])


def leading_labels(ndim: int) -> str:
    return "".join([chr(ord("A") + dim) for dim in range(ndim - 1)]) + "."
