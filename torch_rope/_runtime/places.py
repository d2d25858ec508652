"""Where a view lies in the tensor that it was cut from, for a write that torch.compile traces.

Dynamo knows that, so `placing` adds it to the call. The compiler's next stage does not: it loses a view that has
another dtype, and changes the strides and offset of a tensor once that has been written.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from torch_rope._runtime.op import Tensors


class Place(NamedTuple):
    whole: torch.Tensor
    offset: Any  # from the start of `whole`, in elements of the view
    strides: Sequence[Any]
    whole_strides: Sequence[Any]


class _Note(NamedTuple):
    key: str = ""  # what else Inductor's disk cache must tell programs apart by
    storage_offset: Any = -1
    place: Place | None = None


_notes = WeakTensorKeyDictionary()


def numbers(x: torch.Tensor, whole: torch.Tensor) -> list[Any] | None:
    """The rest of a `Place`, as one list. None if `whole` starts inside an element of `x`."""
    distance = x.storage_offset() * x.itemsize - whole.storage_offset() * whole.itemsize
    if x.itemsize > whole.itemsize and distance % x.itemsize != 0:
        return None
    return [distance // x.itemsize, *x.stride(), *whole.stride()]


def note(targets: Tensors, offsets: Sequence[Any], wholes: Sequence[Any], all_numbers: Sequence[Any], key: str) -> None:
    """Each target has an offset in its storage, and a whole or None. Each whole has `numbers`."""
    rest = iter(all_numbers)
    for x, offset, whole in zip(targets, offsets, wholes, strict=True):
        place = None
        if whole is not None:
            place = Place(whole, next(rest), *([next(rest) for _ in y.shape] for y in (x, whole)))
        # `contiguous` and `to` may return their argument.
        _notes[x] = _Note(key, offset, None if whole is x else place)


def note_only(tensors: Tensors, key: str) -> None:
    """For a call that `placing` has not seen. What an earlier call noted of these may no longer hold."""
    for x in tensors:
        _notes[x] = _Note(key)


def of(x: torch.Tensor) -> Place | None:
    return _notes.get(x, _Note()).place


def comment(x: torch.Tensor) -> str:
    """The key, to follow the text of a call that writes x."""
    return f"  # {_notes.get(x, _Note()).key}"


def storage_offset(x: torch.Tensor) -> Any:
    """None if it is not known. Inductor would read a view's own symbolic offset from a copy, and get 0."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if isinstance(offset := x.storage_offset(), int):
        return offset
    noted = _notes.get(x, _Note()).storage_offset
    return noted if statically_known_true(noted == offset) else None


def has_strides(whole: torch.Tensor, strides: Sequence[int]) -> bool:
    return all(size < 2 or a == b for size, a, b in zip(whole.shape, whole.stride(), strides, strict=True))


def view(
    whole: torch.Tensor, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    start = whole if whole.dtype == dtype else whole.as_strided([0], [1]).view(dtype)
    return start.as_strided(shape, strides, start.storage_offset() + offset)
