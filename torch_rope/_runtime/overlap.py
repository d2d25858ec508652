"""Whether tensors share memory."""

import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from torch_rope._ops.rotate.op import Tensors
from torch_rope._runtime import compat as _compat

# A tensor's shape, strides and item size.
_Extent = tuple[tuple[int, ...], tuple[int, ...], int]


def refuse(xs: Tensors, sources: dict[str, torch.Tensor], real: bool) -> None:
    names = [f"x[{index}]" for index in range(len(xs))] if len(xs) > 1 else ["x"]
    for name, x in zip(names, xs, strict=True):
        if _repeats_memory(x):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)} and strides {x.stride()}, so it is expanded or overlaps itself; "
                "clone it, or use inplace=False"
            )
    named = [*zip(names, xs, strict=True), *sources.items()]
    for (first_name, first), (second_name, second) in itertools.combinations(named, 2):
        if first_name not in sources and _overlap(first, second, real):
            raise ValueError(f"{first_name} and {second_name} overlap in memory; clone one, or use inplace=False")


def detector(xs: Tensors, sources: Tensors) -> Callable[[Tensors], bool]:
    """For members and then sources with the same geometry as these: whether a member overlaps any other."""
    extents = [_extent(tensor) for tensor in (*xs, *sources)]
    spans = [size * (1 + sum((n - 1) * step for n, step in zip(*sizes, strict=True))) for *sizes, size in extents]
    pairs = [pair for pair in itertools.combinations(range(len(extents)), 2) if pair[0] < len(xs)]

    def overlap(tensors: Tensors) -> bool:
        addresses = [tensor.data_ptr() for tensor in tensors]
        for first, second in pairs:
            distance = addresses[second] - addresses[first]
            if -spans[second] < distance < spans[first] and _extents_overlap(extents[first], extents[second], distance):
                return True
        return False

    return overlap


def _extent(tensor: torch.Tensor) -> _Extent:
    return tensor.shape, tensor.stride(), tensor.itemsize


def _repeats_memory(x: torch.Tensor) -> bool:
    """False if each dimension steps over all the smaller ones, as in any slice or permutation of a dense tensor."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return x.numel() > 0
        reach += stride * (size - 1)
    return False


def _overlap(first: torch.Tensor, second: torch.Tensor, real: bool) -> bool:
    if real:
        return _extents_overlap(_extent(first), _extent(second), second.data_ptr() - first.data_ptr())
    # A traced tensor has no address, but views of one tensor can still be compared.
    if _compat.base(first) is not _compat.base(second):
        return False
    one, other = (
        (_compat.examples(tensor.shape), _compat.examples(tensor.stride()), tensor.itemsize)
        for tensor in (first, second)
    )
    starts = _compat.examples([tensor.storage_offset() * tensor.itemsize for tensor in (first, second)])
    return _extents_overlap(one, other, starts[1] - starts[0])


@functools.lru_cache(maxsize=4096)
def _extents_overlap(first: _Extent, second: _Extent, distance: int) -> bool:
    """Exact, because q and k cut from one projection interleave without touching. NumPy only reads the addresses."""

    def view(extent: _Extent, address: int) -> Any:
        shape, strides, size = extent
        interface = {
            "version": 3,
            "data": (address, True),
            "typestr": f"|V{size}",
            "shape": tuple(shape),
            "strides": tuple(stride * size for stride in strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(np.shares_memory(view(first, 2**62), view(second, 2**62 + distance)))
