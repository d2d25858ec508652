"""The rules of `make_positions`, `shard` and `unshard`.

Each takes a framework's own array types, whose values it leaves to the device. Any other value is on the host:
it is checked in full and returned as an int or a tuple of ints. Symbolic sizes are left to the device too.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shared_specs._checks import check_integers, host_integers
from shared_specs._parallel import ContextParallel
from shared_specs._rotation import POSITION_LIMIT
from shared_specs._values import entries, integer, variable_integer


def _group(cp: Any) -> ContextParallel:
    if cp is None:
        return ContextParallel(1, 0)
    if not isinstance(cp, ContextParallel):
        raise TypeError(
            f"cp must be a ContextParallel or None, got {type(cp).__name__}; see ContextParallel.from_group"
        )
    return cp


def _integers(name: str, array: Any, ranks: tuple[int, ...]) -> None:
    check_integers(name, array)
    if array.ndim not in ranks:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; its number of dimensions must be one of {ranks}")


def _cu_seqlens(cu: Any, total: int, cp: ContextParallel, device_types: tuple[type, ...]) -> Any:
    if isinstance(total, int) and total >= POSITION_LIMIT:
        raise ValueError(f"the pack has {total} tokens over all ranks; it must have fewer than 2**31")
    if cu is None:
        return None
    if isinstance(cu, device_types):
        _integers("cu_seqlens", cu, (1,))
    else:
        cu = tuple(
            [variable_integer("cu_seqlens", value, least=0) for value in entries("cu_seqlens", cu, POSITION_LIMIT)]
        )
    if len(cu) == 0:
        raise ValueError("cu_seqlens is empty; it must start with 0")
    if isinstance(cu, tuple):
        _host_cu_seqlens(cu, total, cp)
    return cu


def _host_cu_seqlens(cu: tuple[int, ...], total: int, cp: ContextParallel) -> None:
    if cu[0] != 0:
        raise ValueError(f"cu_seqlens must start with 0, got {cu[0]}; pass cumulative lengths, not lengths")
    for sequence in range(len(cu) - 1):
        length = cu[sequence + 1] - cu[sequence]
        if length < 0:
            raise ValueError(f"cu_seqlens gives sequence {sequence} a length of {length}; it must never decrease")
        if length % cp.size and cp.split != "contiguous":
            raise ValueError(
                f"cu_seqlens gives sequence {sequence} a length of {length}, which {cp.size} ranks cannot split "
                f"as {cp.split!r}; pad each sequence to a multiple of {cp.size}"
            )
    if isinstance(total, int) and cu[-1] > total:
        raise ValueError(
            f"cu_seqlens ends at {cu[-1]}, but the pack has {total} tokens over {cp.size} rank(s); check tokens and cp"
        )


def _offset(offset: Any, cu: Any, total: int, device_types: tuple[type, ...]) -> Any:
    on_device = isinstance(offset, device_types)
    if on_device:
        _integers("offset", offset, (0, 1))
        count = offset.shape[0] if offset.ndim else None
    else:
        if isinstance(offset, np.ndarray):
            offset = offset.tolist()
        if isinstance(offset, (list, tuple, range)):
            offset = tuple([variable_integer("offset", value, least=1 - POSITION_LIMIT) for value in offset])
            count = len(offset)
        else:
            offset, count = variable_integer("offset", offset, least=1 - POSITION_LIMIT), None
    if cu is not None and count is not None and count != len(cu) - 1:
        raise ValueError(f"offset has {count} entries for {len(cu) - 1} sequences; pass a scalar or one per sequence")
    if not on_device:
        _host_offset(offset, cu, total)
    return offset


def _host_offset(offset: Any, cu: Any, total: int) -> None:
    if isinstance(cu, tuple):
        lengths = [cu[index + 1] - cu[index] for index in range(len(cu) - 1)] or [0]
    else:  # Lengths on the device are checked there.
        lengths = [total if cu is None and isinstance(total, int) else 1]
    offsets = offset if isinstance(offset, tuple) else (offset,) * len(lengths)
    for sequence, first in enumerate(offsets):
        if first + max(lengths[sequence % len(lengths)], 1) > POSITION_LIMIT:
            raise ValueError(f"offset {first} takes sequence {sequence} to position 2**31 or beyond; use a smaller one")


def check_positions(
    tokens: Any, offset: Any, cu: Any, cp: Any, device_types: tuple[type, ...]
) -> tuple[Any, Any, ContextParallel]:
    """Returns `offset`, `cu_seqlens` and `cp`. The caller has checked `tokens`, which may be symbolic."""
    cp = _group(cp)
    cu = _cu_seqlens(cu, tokens * cp.size, cp, device_types)
    return _offset(offset, cu, tokens * cp.size, device_types), cu, cp


def check_segments(
    segments: Any, tokens: Any, offset: Any, cu: Any, cp: Any, device_types: tuple[type, ...]
) -> tuple[Any, Any, ContextParallel]:
    """Returns `segments`, as a NumPy array if they are on the host, then `offset` and `cp`."""
    if cu is not None:
        raise ValueError("segments and cu_seqlens both say where sequences start; pass only one")
    if not isinstance(segments, device_types):
        segments = host_integers("segments", segments)
    _integers("segments", segments, (1, 2))
    cp, total = _group(cp), segments.shape[-1]
    _cu_seqlens(None, total, cp, ())
    if total % cp.size or (tokens is not None and tokens * cp.size != total):
        share = "each of" if tokens is None else f"tokens={tokens} on each of"
        raise ValueError(
            f"segments has rows of {total} tokens, which does not give {share} {cp.size} rank(s) an equal share; "
            "pass the ids of whole rows, before any split over ranks"
        )
    offset = _offset(offset, None, total, device_types)
    per_row = (len(offset),) if isinstance(offset, tuple) else () if isinstance(offset, int) else tuple(offset.shape)
    if per_row and per_row != tuple(segments.shape[:-1]):
        raise ValueError(
            f"offset has {per_row[0]} entries for segments of shape {tuple(segments.shape)}; "
            "pass a scalar or one per row"
        )
    return segments, offset, cp


def check_shard(
    shape: Sequence[int], cp: Any, axis: int, cu: Any, device_types: tuple[type, ...]
) -> tuple[int, Any, ContextParallel]:
    """Returns `axis` counted from the front, `cu_seqlens` and `cp`."""
    cp = _group(cp)
    if integer("axis", axis, least=-len(shape)) >= len(shape):
        raise ValueError(f"axis={axis} is not a dimension of x, whose shape is {tuple(shape)}")
    if shape[axis] % cp.size:
        raise ValueError(
            f"x has {shape[axis]} tokens on axis {axis}, which {cp.size} ranks cannot split evenly; "
            f"pad it to a multiple of {cp.size}"
        )
    return int(axis) % len(shape), _cu_seqlens(cu, shape[axis], cp, device_types), cp
