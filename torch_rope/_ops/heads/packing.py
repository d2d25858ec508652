"""Where members lie in a packed tensor, which has one dimension for all the channels of a token."""

from collections.abc import Sequence
from typing import Any

import torch

from shared_specs import _layouts
from shared_specs._members import Members
from shared_specs._ops import packing as packing_rules
from shared_specs._ops.packing import Span


def as_heads(flat: torch.Tensor, width: Any, layout: str) -> torch.Tensor:
    return _in_layout(flat.unflatten(-1, (flat.shape[-1] // width, width)), layout)


def _in_layout(heads_last: torch.Tensor, layout: str) -> torch.Tensor:
    return heads_last.movedim(-2, layout.index("h"))


def _groups(member: Any, packed: torch.Tensor) -> torch.Tensor:
    """It ends in `[groups, a group's channels]`."""
    channels = member.group_channels
    return packed.unflatten(-1, (packed.shape[-1] // channels, channels))


def view(member: Any, packed: torch.Tensor, layout: str) -> torch.Tensor:
    """For a member whose heads are evenly spaced."""
    first, count, step, offset = Span.of(member)
    slots = _groups(member, packed).narrow(-1, first, count * step).unflatten(-1, (count, step))
    return _in_layout(slots.narrow(-1, offset, member.width).flatten(-3, -2), layout)


def cut(members: Sequence[Any], packed: torch.Tensor, layout: str) -> list[torch.Tensor]:
    """Every member's heads. Unlike views, these have a backward pass that writes the packed gradient once."""
    parts = packing_rules.cut(members, _groups(members[0], packed), lambda x, sizes: x.split(sizes, -1))
    return [_in_layout(part.flatten(-3, -2), layout) for part in parts]


def with_copies(members: Sequence[Any], has_groups: bool) -> Members:
    """A run of heads in each of several groups cannot be a view."""
    return tuple(
        [each.changed(is_copied=has_groups and each.window.size > 1 and not each.has_steps) for each in members]
    )


def heads_shape(member: Any, flat_shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """Of a member's heads, from that of its packed tensor, or of one that holds it alone."""
    units = flat_shape[-1] // member.unit
    heads = units if member.window is None else member.window.heads(units)
    return _layouts.query_shape(flat_shape, layout, heads, member.width)


def packed_shape(members: Members, heads: torch.Tensor, layout: str) -> tuple[int, ...]:
    """From the `heads` of the first of `members`."""
    *tokens, count, _ = heads.movedim(layout.index("h"), -2).shape
    window: Any = members[0].window
    return *tokens, count // window.size * window.total * members[0].unit


def empty_heads(like: torch.Tensor, shape: Sequence[int], layout: str) -> torch.Tensor:
    """Heads stay inside their tokens in memory, as they are in a packed tensor."""
    at = layout.index("h")
    return _in_layout(like.new_empty(*shape[:at], *shape[at + 1 : -1], shape[at], shape[-1]), layout)
