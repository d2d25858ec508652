"""Launching the rotation kernel with little work on the host."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from shared_specs import _checks
from shared_specs._rotation import Rotation, decode
from torch_rope import _compat, _tables
from torch_rope._kernels.rotate import rope_rotate
from torch_rope._kernels.tiling import Tuning, choose_form

# A tensor's shape, strides and dtype, and whether its address is a multiple of 16.
_Geometry = tuple[torch.Size, tuple[int, ...], torch.dtype, bool]

_MAX_PROGRAMS = 2**31 - 1


def _geometry(tensor: torch.Tensor) -> _Geometry:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
    """torch can negate a tensor lazily, and then its memory holds the opposite values."""
    return tensor.resolve_neg() if tensor.is_neg() else tensor


class Launcher:
    """The kernel with every argument bound but its tensors."""

    def __init__(self, key: str, programs: int, arguments: tuple[Any, ...], warps: int) -> None:
        self.key, self.grid, self.arguments, self.warps = key, (programs, 1, 1), arguments, warps
        self._compiled: Any = None

    def __call__(self, xs: tuple[torch.Tensor, ...], outs: tuple[torch.Tensor, ...], positions: torch.Tensor) -> None:
        if not self.grid[0]:
            return
        device, stream = positions.device, None
        if positions.is_cuda:
            if device.index != torch.cuda.current_device():
                with torch.cuda.device(device):
                    return self(xs, outs, positions)
            stream = _compat.current_stream(device.index)
        arguments = (xs, outs, positions, _tables.lookup(self.key, device, stream), *self.arguments)
        if self._compiled is not None:
            self._compiled(*arguments, stream=stream)
            return
        # Triton's own dispatch takes longer than a decode step's kernel, so only the first call goes through it.
        compiled = rope_rotate[self.grid](*arguments, num_warps=self.warps)
        if compiled is not None:  # The interpreter compiles nothing.
            self._compiled = compiled[self.grid]


def plan(geometries: Sequence[_Geometry], rotation: Rotation, layout: str, inplace: bool, tuning: Tuning) -> Launcher:
    """`geometries` describes the members, then their outputs, then the positions."""
    count = len(geometries) // 2
    shape, strides, _, _ = geometries[0]
    head_dim = layout.index("h")
    token_dims = [dim for dim in range(len(layout) - 1) if dim != head_dim and shape[dim] > 1]
    token_dims.sort(key=lambda dim: -strides[dim])
    outer, inner = [None, None, *token_dims][-2:]

    def stride(sizes: Sequence[int], strides: Sequence[int], dim: int | None) -> int:
        return 0 if dim is None or sizes[dim] == 1 else strides[dim]

    member_strides = tuple(
        (*(stride(sizes, strides, dim) * dtype.itemsize for dim in (outer, inner, head_dim)), strides[-1])
        for sizes, strides, dtype, _ in geometries[:-1]
    )
    positions = torch.empty_strided(*geometries[-1][:2], device="meta")
    positions = _checks.align_positions(positions, layout, bool(rotation.axes)).movedim(0, -1)
    members = [(sizes[head_dim], sizes[-1]) for sizes, _, _, _ in geometries[:count]]
    itemsize = max(dtype.itemsize for _, _, dtype, _ in geometries[:count])
    form = choose_form(members, itemsize, rotation, positions.shape[-1], inplace, tuning)
    batch, length = _checks.batch_and_length(shape, layout)
    programs = -(-batch * length // form.block_tokens) * form.blocks
    if programs > _MAX_PROGRAMS:
        raise ValueError(f"x of shape {tuple(shape)} needs more than 2**31 thread blocks; rotate it in parts")
    arguments = (
        member_strides[:count],
        member_strides[count:],
        *(stride(positions.shape, positions.stride(), dim) for dim in (-1, outer, inner)),
        batch * length,
        1 if inner is None else shape[inner],
        rotation.amplitude,
        rotation.sin_scale,
        form,
    )
    return Launcher(rotation.key, programs, arguments, form.warps)


@functools.lru_cache(maxsize=4096)
def _cached_plan(geometries: tuple[_Geometry, ...], key: str, layout: str, inplace: bool, device: int) -> Launcher:
    """`device` is in the cache's key because a compiled kernel is loaded on one device."""
    return plan(geometries, decode(key), layout, inplace, Tuning())


def prepared(
    xs: Sequence[torch.Tensor], outs: Sequence[torch.Tensor], positions: torch.Tensor, key: str, layout: str
) -> Launcher:
    geometries = tuple([_geometry(tensor) for tensor in (*xs, *outs, positions)])
    return _cached_plan(geometries, key, layout, outs is xs, positions.get_device())


def rotate(
    xs: Sequence[torch.Tensor], positions: torch.Tensor, key: str, layout: str, inplace: bool = False
) -> Sequence[torch.Tensor]:
    """Rotates all of `xs` in one launch."""
    xs, positions = tuple([_resolved(x) for x in xs]), _resolved(positions)
    outs = xs if inplace else tuple([torch.empty_like(x) for x in xs])
    prepared(xs, outs, positions, key, layout)(xs, outs, positions)
    return outs
