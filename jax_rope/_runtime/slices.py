"""Heads that are sliced from a wider array, such as q from a packed QKV.

JAX has no views, and XLA would copy a slice before a kernel reads it. So lowering looks at the operations that made an
operand, and gives the kernel the array that they began with.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from shared_specs._members import Window

# XLA must compute all of an array that a kernel reads, and might otherwise have computed the slice alone.
_LEAST_SHARE = 1 / 512
_VECTOR = 8  # the most elements that a kernel loads at once
_SLICE = "start_indices", "limit_indices", "strides"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sliced:
    """A window on the heads of an array or a reference, which are its last dimension but one.

    With a window `in_channels`, that dimension holds the window's rows, and `channels` is those of its first head.
    """

    array: Any
    window: Window = dataclasses.field(metadata={"static": True})
    channels: range | None = dataclasses.field(default=None, metadata={"static": True})  # unless it is all of them

    @property
    def shape(self) -> tuple[int, ...]:
        *tokens, heads, width = self.array.shape
        heads *= self.window.total if self.window.in_channels else 1
        return (*tokens, self.window.heads(heads), len(self.channels or range(width)))

    @property
    def dtype(self) -> Any:
        return self.array.dtype


Heads = jax.Array | Sliced


def through(cuts: Sequence[Sliced | None], arrays: Sequence[Any]) -> list[Any]:
    """A cut is a `Sliced` that has no array yet."""
    return [dataclasses.replace(cut, array=array) if cut else array for array, cut in zip(arrays, cuts, strict=True)]


def window_of(x: Heads) -> Window | None:
    """How far apart the heads lie. One that is cut from a wider row counts as the first of the heads that cover it."""
    if isinstance(x, Sliced) and x.channels and not x.window.in_channels:
        return Window(0, 1, math.ceil(x.array.shape[-1] / len(x.channels)))
    return x.window if isinstance(x, Sliced) else None


def alignment(x: Any) -> int:
    """A number of channels that divides the distance to every head."""
    is_counted = isinstance(x, Sliced) and x.window.in_channels
    return math.gcd(x.shape[-1], x.window.first, x.window.total, x.window.step) if is_counted else int(x.shape[-1])


def copied(x: Heads) -> jax.Array:
    if not isinstance(x, Sliced):
        return x
    if x.channels:
        return x.array[..., x.channels.start : x.channels.stop]
    first, size, total, *_ = x.window
    return x.array.reshape(-1, total, x.shape[-1])[:, first : first + size].reshape(x.shape)


def source(value: Any) -> tuple[Any, Sliced | None]:
    """An array and the cut of it that equals the lowered `value`; or `value` and None."""
    *tokens, heads, width = value.type.shape
    for array, elements in reversed(list(_windows(value))):
        first, size, total, *_ = elements
        if size < total * _LEAST_SHARE or heads * width % size:
            continue
        if first % width == size % width == total % width == 0:
            window = Window(first // width, size // width, total // width)
            shape, cut = (heads // window.size * window.total, width), Sliced(None, window)
        elif size == width and first % _VECTOR == total % _VECTOR == 0:  # such as MLA's latent, beside its `k_rope`
            shape, cut = (heads, total), Sliced(None, Window(0, 1, 1), range(first, first + size))
        else:
            continue
        return stablehlo.reshape(ir.RankedTensorType.get([*tokens, *shape], value.type.element_type), array), cut
    return value, None


def _only_adds_dimensions(operation: Any) -> bool:
    """As `x[:, None]` does."""
    if operation.name != "stablehlo.broadcast_in_dim":
        return False
    dims, arrays = list(operation.attributes["broadcast_dimensions"]), (operation.operands[0], operation.result)
    return dims == sorted(dims) and len({math.prod(each.type.shape) for each in arrays}) == 1


def _windows(value: Any) -> Iterator[tuple[Any, Window]]:
    """Each earlier array on whose elements `value` is one window, nearest first."""
    window = None
    while isinstance(value, ir.OpResult) and all(value.type.shape):
        operation = value.owner.operation
        if operation.name not in ("stablehlo.reshape", "stablehlo.broadcast_in_dim", "stablehlo.slice"):
            return
        value = operation.operands[0]
        if not value.type.has_static_shape:
            return
        if operation.name == "stablehlo.reshape" or _only_adds_dimensions(operation):
            continue
        if operation.name != "stablehlo.slice":
            return
        starts, stops, steps = (list(operation.attributes[name]) for name in _SLICE)
        sizes = value.type.shape
        for dim in reversed(range(len(sizes))):
            stride = math.prod(sizes[dim + 1 :])
            cut = Window(starts[dim] * stride, (stops[dim] - starts[dim]) * stride, sizes[dim] * stride)
            if steps[dim] != 1 or (window and cut.size not in (cut.total, window.total)):
                return
            if cut.size != cut.total:
                window = Window(cut.first + window.first, window.size, cut.total) if window else cut
        if window:
            yield value, window
