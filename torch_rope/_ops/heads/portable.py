"""A head's steps in plain differentiable PyTorch."""

from collections.abc import Sequence

import torch

from shared_specs import _layouts
from shared_specs._members import Members
from shared_specs._ops import qk_norm as qk_norm_rules
from shared_specs._qk_norm import Options
from torch_rope._ops.rotate.portable import rotate
from torch_rope._runtime.op import Tensors, working_dtype
from torch_rope._runtime.sources import Sources


def finish(
    members: Members,
    xs: Tensors,
    weights: Sequence[torch.Tensor | None],
    sources: Sources,
    key: str,
    layout: str,
    factor: torch.Tensor | float = 1.0,
) -> list[torch.Tensor]:
    """Each result has the dtype of its `x`, and is rounded to it once. `factor` multiplies that of `sources`."""
    heads = [x if member.at_most_rotates else widened(x) for member, x in zip(members, xs, strict=True)]
    for at, member in enumerate(members):
        if member.norm is not None:
            heads[at] = _normalised(heads[at], weights[at], member.norm, layout)
    rotating = [at for at, member in enumerate(members) if member.rotates]
    rotated = rotate([heads[at] for at in rotating], sources, key, layout) if rotating else []
    for at, head in zip(rotating, rotated, strict=True):
        heads[at] = head
    if sources.factor is not None:
        factor = factor * _layouts.align_positions(widened(sources.factor), layout, False)[0, ..., None]
    for at, member in enumerate(members):
        if member.has_factor:
            heads[at] = heads[at] * factor
        if member.scale != 1:
            heads[at] = heads[at] * member.scale
    return [head.to(x.dtype) for head, x in zip(heads, xs, strict=True)]


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(working_dtype(x))


def _normalised(x: torch.Tensor, weight: torch.Tensor | None, norm: Options, layout: str) -> torch.Tensor:
    unit = x / torch.sqrt(x.square().mean(qk_norm_rules.axes(layout, norm.across_heads), keepdim=True) + norm.eps)
    if weight is None:
        return unit
    gain = weight.to(x.dtype).reshape(qk_norm_rules.gain_shape(x.shape, layout, norm.across_heads))
    return unit * (gain + 1 if norm.zero_centered else gain)
