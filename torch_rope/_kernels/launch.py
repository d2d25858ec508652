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
_Tensors = Sequence[torch.Tensor]

_MAX_PROGRAMS = 2**31 - 1


def geometries(*tensors: torch.Tensor) -> tuple[_Geometry, ...]:
    return tuple([(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in tensors])


def _stand_in(geometry: _Geometry) -> torch.Tensor:
    return torch.empty_strided(*geometry[:2], dtype=geometry[2], device="meta")


def _resolved(tensors: _Tensors) -> tuple[torch.Tensor, ...]:
    """torch can negate a tensor lazily, and then its memory holds the opposite values."""
    return tuple([tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in tensors])


class Launcher:
    """The kernel with every argument bound but its tensors."""

    def __init__(self, key: str, programs: int, arguments: tuple[Any, ...], warps: int) -> None:
        self.key, self.grid, self.arguments, self.warps = key, (programs, 1, 1), arguments, warps
        self._compiled: Any = None

    def __call__(self, xs: _Tensors, outs: _Tensors, sources: _Tensors) -> None:
        """Triton takes only tuples."""
        if not self.grid[0]:
            return
        device, stream = xs[0].device, None
        if xs[0].is_cuda:
            if device.index != torch.cuda.current_device():
                with torch.cuda.device(device):
                    return self(xs, outs, sources)
            stream = _compat.current_stream(device.index)
        arguments = (xs, outs, sources, _tables.lookup(self.key, device, stream), *self.arguments)
        if self._compiled is not None:
            self._compiled(*arguments, stream=stream)
            return
        # Triton's own dispatch takes longer than a decode step's kernel, so only the first call goes through it.
        compiled = rope_rotate[self.grid](*arguments, num_warps=self.warps)
        if compiled is not None:  # The interpreter compiles nothing.
            self._compiled = compiled[self.grid]


def plan(
    members: Sequence[_Geometry],
    sources: Sequence[_Geometry],
    rotation: Rotation,
    layout: str,
    inplace: bool,
    tuning: Tuning,
) -> Launcher:
    """`members` describes the inputs and then their outputs."""
    count = len(members) // 2
    shape, strides, _, _ = members[0]
    head_dim = layout.index("h")
    token_dims = [dim for dim in range(len(layout) - 1) if dim != head_dim and shape[dim] > 1]
    token_dims.sort(key=lambda dim: -strides[dim])
    outer, inner = [None, None, *token_dims][-2:]

    def steps(tensor: torch.Tensor, *dims: int | None) -> list[int]:
        return [0 if dim is None or tensor.shape[dim] == 1 else tensor.stride(dim) for dim in dims]

    def strides_of(tensor: torch.Tensor, *dims: int | None) -> tuple[int, ...]:
        return *(step * tensor.itemsize for step in steps(tensor, *dims)), tensor.stride(-1)

    def aligned(source: torch.Tensor, trailing: int) -> torch.Tensor:
        """With the token dimensions numbered as in x, and the axes after them."""
        return _checks.align_positions(source, layout, bool(rotation.axes), trailing).movedim(0, len(layout) - 1)

    member_strides = tuple(strides_of(_stand_in(member), outer, inner, head_dim) for member in members)
    tables = [_stand_in(source) for source in sources[: rotation.tables]]
    if len(sources) > rotation.tables:
        positions = aligned(_stand_in(sources[-1]), 0)
        position_strides = steps(positions, -1, outer, inner)
        table_strides = tuple(strides_of(table, None, -2, 0 if rotation.axes else None) for table in tables)
    else:
        position_strides = [0, 0, 0]
        table_strides = tuple(strides_of(aligned(table, 1), outer, inner, -2) for table in tables)
    form = choose_form(
        [(sizes[head_dim], sizes[-1]) for sizes, _, _, _ in members[:count]],
        max(dtype.itemsize for _, _, dtype, _ in members),
        rotation,
        max(rotation.axes, default=0) + 1 if tables else positions.shape[-1],
        any(table.shape[-1] > rotation.pairs for table in tables),
        inplace,
        tuning,
    )
    batch, length = _checks.batch_and_length(shape, layout)
    programs = -(-batch * length // form.block_tokens) * form.blocks
    if programs > _MAX_PROGRAMS:
        raise ValueError(f"x of shape {tuple(shape)} needs more than 2**31 thread blocks; rotate it in parts")
    arguments = (
        member_strides[:count],
        member_strides[count:],
        table_strides,
        tables[0].shape[-2] if tables else 0,
        *position_strides,
        batch * length,
        1 if inner is None else shape[inner],
        rotation.amplitude,
        rotation.sin_scale,
        form,
    )
    return Launcher(rotation.key, programs, arguments, form.warps)


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    members: tuple[_Geometry, ...], sources: tuple[_Geometry, ...], key: str, layout: str, inplace: bool, device: int
) -> Launcher:
    """`device` is in the cache's key because a compiled kernel is loaded on one device."""
    return plan(members, sources, decode(key), layout, inplace, Tuning())


def prepared(xs: _Tensors, outs: _Tensors, sources: _Tensors, key: str, layout: str) -> Launcher:
    return _cached_plan(geometries(*xs, *outs), geometries(*sources), key, layout, outs is xs, xs[0].get_device())


def rotate(xs: _Tensors, sources: _Tensors, key: str, layout: str, inplace: bool = False) -> _Tensors:
    """Rotates all of `xs` in one launch."""
    xs, sources = _resolved(xs), _resolved(sources)
    outs = xs if inplace else tuple([torch.empty_like(x) for x in xs])
    prepared(xs, outs, sources, key, layout)(xs, outs, sources)
    return outs
