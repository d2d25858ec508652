"""The MXFP8 format: E4M3 codes, and one E8M0 scale for each block of 32."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shared_specs import _checks
from shared_specs._values import choice, integer

BLOCK = 32
LARGEST_CODE = 448.0
NAN_CODE = 0x7F
DIRECTIONS = ("rowwise", "columnwise")
WHICH = (*DIRECTIONS, "both")

# A scale byte b stands for 2**(b - 127), and is the least at which the block's largest magnitude is at most 448.
# With that magnitude's float32 bits, b = (bits + CARRY >> 23) - SHIFT, since 448 is 1.75 * 2**8.
CARRY, SHIFT = 0x1FFFFF, 8
LAST_AT_ZERO = 0x04600001  # the largest bits that take byte 0
INFINITY = 0x7F800000
INFINITE_SCALE, NAN_SCALE = 254, 255


@dataclass(frozen=True, eq=False)
class Fields:
    """What every framework's `Mxfp8` holds. A direction that was not asked for is None."""

    rowwise: Any
    rowwise_scales: Any
    columnwise: Any
    columnwise_scales: Any
    _axis: int  # along which a columnwise block runs
    # An object that was pickled without this field finds the default on its class.
    scale_layout: str = field(default="plain", kw_only=True)

    def _pick(self, which: str) -> tuple[Any, Any, int]:
        """The codes, their scales, and the axis of their blocks."""
        rowwise = choice("which", which, DIRECTIONS) == "rowwise"
        codes = self.rowwise if rowwise else self.columnwise
        if codes is None:
            raise ValueError(f"which={which!r} was not quantised; ask for the other direction, or quantise 'both'")
        scales, axis = (self.rowwise_scales, -1) if rowwise else (self.columnwise_scales, self._axis)
        return codes, scales, axis % codes.ndim


def fields(which: str, arrays: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    """The four public fields, from the codes and scales of the directions in `which`."""
    rowwise = (None, None) if which == "columnwise" else (arrays[0], arrays[1])
    columnwise = (None, None) if which == "rowwise" else (arrays[-2], arrays[-1])
    return *rowwise, *columnwise


def block_axes(which: str, ndim: int, axis: int) -> list[int]:
    return [each for each, skip in ((ndim - 1, "columnwise"), (axis, "rowwise")) if which != skip]


def scales_shape(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], (shape[axis] + BLOCK - 1) // BLOCK, *shape[axis + 1 :])


def check(name: str, x: Any, which: Any, axis: Any) -> int:
    """Returns the token axis, counted from the front."""
    choice("which", which, WHICH)
    shape = tuple(x.shape)
    if _checks.dtype_name(x) not in ("float16", "bfloat16", "float32"):
        raise TypeError(f"{name} has dtype {_checks.dtype_name(x)}; MXFP8 is made from float16, bfloat16 or float32")
    least = 1 if which == "rowwise" else 2
    if len(shape) < least:
        raise ValueError(f"{name} has shape {shape}, but {which!r} needs at least {least} dimensions")
    if which != "columnwise" and shape[-1] % BLOCK:
        raise ValueError(f"{name} has shape {shape}, but rowwise blocks need a width that is a multiple of {BLOCK}")
    if axis is None:
        return max(len(shape) - 3, 0)
    if not -len(shape) <= integer("axis", axis, least=-64) < len(shape) or axis % len(shape) == len(shape) - 1:
        raise ValueError(f"axis must be a dimension of {name} {shape} other than the last, got {axis}")
    return int(axis) % len(shape)
