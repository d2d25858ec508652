"""`inplace=True`. Everything that can refuse the call does so before the first write."""

import functools
import itertools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from shared_specs._rotation import decode
from shared_specs._table_checks import NAMES
from torch_rope import _compat, _dispatch, _ops
from torch_rope._ops import Tensors

# A tensor's shape, strides and item size.
_Extent = tuple[tuple[int, ...], tuple[int, ...], int]


def rotate(xs: Tensors, sources: Tensors, key: str, layout: str, backend: str) -> None:
    rotation = decode(key)
    use_kernel = _ops.uses_kernel(xs, sources, key, backend)
    real = _compat.has_addresses((*xs, *sources))
    _refuse_overlap(xs, dict(zip(NAMES[rotation.tables], sources, strict=False)), real)
    if real and not torch.is_inference_mode_enabled() and any(x.is_inference() for x in xs):
        raise ValueError("x was made in inference mode, so inplace=True cannot write to it outside; clone it first")
    # A compiler turns the write into a new value, so nothing that autograd saved can change.
    if torch.is_grad_enabled() and _compat.saved_tensors_are_hooked() and not torch.compiler.is_compiling():
        raise ValueError(
            "under non-reentrant checkpointing or other saved-tensor hooks, autograd cannot notice that "
            "inplace=True has overwritten a value that it needs; use inplace=False"
        )
    tracked = [x for x in xs if x.requires_grad] if torch.is_grad_enabled() else []
    if real and not _compat.transforms_active():
        for x in tracked:
            try:
                _Overwritten.apply(x, None, key, layout)
            except RuntimeError as error:
                raise ValueError(f"autograd does not allow inplace=True on x, so use inplace=False: {error}") from error

    direct = _compat.has_memory((*xs, *sources)) and not _compat.transforms_active()
    if direct and use_kernel and not any(x.is_neg() for x in xs):
        for x in tracked:
            _Overwritten.apply(x, [source.detach() for source in sources], key, layout)
        _ops.launch().rotate(xs, sources, key, layout, True)
        torch.autograd.graph.increment_version([x for x in xs if not (tracked and x.requires_grad)])
        return
    windows = [(rotation.start(x.shape[-1]), 2 * rotation.pairs) for x in xs]
    inner = [x.narrow(-1, *window) for x, window in zip(xs, windows, strict=True)]
    if _dispatch.tables_need_gradients(sources, key):
        inner = [x.clone() for x in inner]  # Those gradients need the values that are about to be overwritten.
    for x, window, rotated in zip(xs, windows, _ops.rotate(inner, sources, key, layout, backend), strict=True):
        x.narrow(-1, *window).copy_(rotated)


class _Overwritten(torch.autograd.Function):
    """Tells autograd that x is about to be rotated. Without sources it only asks whether that is allowed.

    One function cannot mark two views, so each member gets its own and the launch follows them all.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sources: Tensors | None, key: str, layout: str) -> torch.Tensor:
        ctx.mark_dirty(x)
        if sources is not None:
            _ops.save(ctx, sources, key, layout)
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _ops.backward(ctx, [grad])[0] if hasattr(ctx, "key") else grad, None, None, None


def _refuse_overlap(xs: Tensors, sources: dict[str, torch.Tensor], real: bool) -> None:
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


def _repeats_memory(x: torch.Tensor) -> bool:
    """False if each dimension steps over all the smaller ones, as in any slice or permutation of a dense tensor."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return x.numel() > 0
        reach += stride * (size - 1)
    return False


def _overlap(first: torch.Tensor, second: torch.Tensor, real: bool) -> bool:
    one: _Extent
    other: _Extent
    if real:
        one, other = ((tensor.shape, tensor.stride(), tensor.itemsize) for tensor in (first, second))
        return _extents_overlap(one, other, second.data_ptr() - first.data_ptr())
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
