"""Where members lie in a packed tensor, which has one dimension for all the channels of a token."""

from collections.abc import Sequence
from typing import Any

import torch

from shared_specs import _layouts
from shared_specs._members import Members


def as_heads(flat: torch.Tensor, width: Any, layout: str) -> torch.Tensor:
    return _in_layout(flat.unflatten(-1, (flat.shape[-1] // width, width)), layout)


def _in_layout(heads_last: torch.Tensor, layout: str) -> torch.Tensor:
    return heads_last.movedim(-2, layout.index("h"))


def _groups(member: Any, packed: torch.Tensor) -> torch.Tensor:
    """It ends in `[groups, a group's heads, width]`."""
    group = member.window.total, member.width
    return packed.unflatten(-1, (packed.shape[-1] // (group[0] * group[1]), *group))


def view(member: Any, packed: torch.Tensor, layout: str) -> torch.Tensor:
    """For a member whose heads are evenly spaced."""
    heads = _groups(member, packed).narrow(-2, member.window.first, member.window.size)
    return _in_layout(heads.flatten(-3, -2), layout)


def cut(members: Sequence[Any], packed: torch.Tensor, layout: str) -> list[torch.Tensor]:
    """Every member's heads. Unlike views, these have a backward pass that writes the packed gradient once."""
    parts = _groups(members[0], packed).split([member.window.size for member in members], -2)
    return [_in_layout(part.flatten(-3, -2), layout) for part in parts]


def heads_shape(member: Any, flat_shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """Of a member's heads, from that of its packed tensor, or of one that holds it alone."""
    heads = flat_shape[-1] // member.width
    heads = heads if member.window is None else member.window.heads(heads)
    return _layouts.query_shape(flat_shape, layout, heads, member.width)


def packed_shape(members: Members, heads: torch.Tensor, layout: str) -> tuple[int, ...]:
    """From the `heads` of the first of `members`."""
    *tokens, count, width = heads.movedim(layout.index("h"), -2).shape
    window: Any = members[0].window
    return *tokens, count // window.size * window.total * width


def empty_heads(like: torch.Tensor, shape: Sequence[int], layout: str) -> torch.Tensor:
    """Heads stay inside their tokens in memory, as they are in a packed tensor."""
    at = layout.index("h")
    return _in_layout(like.new_empty(*shape[:at], *shape[at + 1 : -1], shape[at], shape[-1]), layout)
