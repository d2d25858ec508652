"""Which steps each piece of the product's columns takes."""

from dataclasses import dataclass
from typing import Any

from shared_specs._members import Members
from shared_specs._rotation import Rotation
from torch_rope._device.tiling import Tile


@dataclass(frozen=True)
class Share:
    """The channels from `low` to before `high` of a member's heads. Its window is in the product's columns."""

    tile: Tile  # describes one piece
    member: int
    first: int
    size: int
    total: int
    step: int
    low: int
    high: int


def shares(members: Members, rotation: Rotation, piece: int) -> tuple[Share, ...]:
    """A head that is cut into several pieces has its pairs in the first or the last."""
    found = []
    for at, member in enumerate(members):
        window: Any = member.window
        width: Any = member.width
        steps = member.steps.changed(is_copied=False)
        spans = [(steps, 0, width)]
        if member.rotates and width > piece:
            unrotated = steps.changed(rotates=False)
            is_leading = rotation.placement == "leading"
            cut = piece if is_leading else width - piece
            spans = [(steps if is_leading else unrotated, 0, cut), (unrotated if is_leading else steps, cut, width)]
        place = window.first * member.unit, window.size, window.total * member.unit, window.step * member.unit
        for taken, low, high in spans:
            kept = piece - 2 * rotation.pairs * taken.rotates
            tile = Tile(taken, 1, piece, rotation.start(piece), rotation.kept_start(), kept)
            found.append(Share(tile, at, *place, low, high))
    return tuple(found)
