"""Whether tensors share memory."""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from torch_rope._runtime import compat

# A tensor's shape, strides and item size.
_Extent = tuple[tuple[int, ...], tuple[int, ...], int]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def detector(tensors: Sequence[torch.Tensor], pairs: Sequence[tuple[int, int]]) -> Callable[[Any], bool]:
    """Whether any of these pairs would overlap, if the tensors started where some others do."""
    extents = list(map(_extent, tensors))
    spans = [span(shape, strides) * itemsize for shape, strides, itemsize in extents]

    def overlap(others: Sequence[torch.Tensor]) -> bool:
        addresses = list(map(torch.Tensor.data_ptr, others))
        for first, second in pairs:
            distance = addresses[second] - addresses[first]
            if -spans[second] < distance < spans[first] and _extents_overlap(extents[first], extents[second], distance):
                return True
        return False

    return overlap


def _extent(tensor: torch.Tensor) -> _Extent:
    return tensor.shape, tensor.stride(), tensor.itemsize


def repeats_memory(x: torch.Tensor) -> bool:
    """False if each dimension steps over all the smaller ones, as in any slice or permutation of a dense tensor."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return x.numel() > 0
        reach += stride * (size - 1)
    return False


def is_dense(x: torch.Tensor) -> bool:
    """Whether it fills its storage from the start, without gaps."""
    shape, strides, (offset,) = map(compat.examples, (x.shape, x.stride(), [x.storage_offset()]))
    return offset == 0 and span(shape, strides) == math.prod(shape) and not repeats_memory(x)


def are_apart(tensors: Sequence[torch.Tensor]) -> bool:
    """For real tensors, of which there may be hundreds. Each is compared only with those that reach past its start."""
    reaching: list[tuple[int, torch.Tensor]] = []
    for x in sorted(tensors, key=torch.Tensor.data_ptr):
        start = x.data_ptr()
        reaching = [(end, y) for end, y in reaching if end > start]
        if any(share_memory(y, x, real=True) for _, y in reaching):
            return False
        reaching.append((start + (x.nbytes if x.is_contiguous() else span(x.shape, x.stride()) * x.itemsize), x))
    return True


def share_memory(first: torch.Tensor, second: torch.Tensor, real: bool) -> bool:
    if real:
        return _extents_overlap(_extent(first), _extent(second), second.data_ptr() - first.data_ptr())
    # A traced tensor has no address, but views of one tensor can still be compared.
    if compat.base(first) is not compat.base(second):
        return False
    one, other = (
        (compat.examples(tensor.shape), compat.examples(tensor.stride()), tensor.itemsize) for tensor in (first, second)
    )
    starts = compat.examples([tensor.storage_offset() * tensor.itemsize for tensor in (first, second)])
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
