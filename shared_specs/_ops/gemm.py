"""The rules of the fused product: which heads it takes, how it cuts its columns, and when it repays.

A tile's columns are cut into pieces of one width. A norm needs a whole head in one piece, and a rotation all its pairs.
"""

import math
from dataclasses import dataclass
from typing import Any

from shared_specs import _members
from shared_specs._checks import dtype_name
from shared_specs._members import Member, Members
from shared_specs._ops.mxfp8 import BLOCK
from shared_specs._rotation import Rotation

ROWS, COLUMNS = 128, 256  # of a tile
STAGES = 3  # of the operands in shared memory. The finished tile leaves room for no more.
_WIDE_ENOUGH = 64  # columns, whose 128 bytes fill a line of the cache
_MOST_TOGETHER = 4
# Two times, each as the columns of x that would add as much to a product. They are fitted to timings on an H200.
_PASS_DEPTH = 360  # of a pass over the product's results
_FINISH_DEPTH = 280  # of finishing a program's last tile, which nothing hides


@dataclass(frozen=True)
class Share:
    """The pieces that take the same `steps`: the channels from `low` to before `high` of a member's heads.

    Of every `total` columns of the product, `size` of those heads lie `step` apart from `first` on.
    """

    steps: Member
    member: int
    width: int  # of its heads
    first: int
    size: int
    total: int
    step: int
    low: int
    high: int
    together: int  # A tile's pieces are its own in runs of so many, whose loads can then overlap.


def piece_width(members: Members, rotation: Rotation, is_quantised: bool) -> int:
    """A power of two that divides every head. One that is quantised is all pairs, or has none."""
    widths: Any = [member.width for member in members]
    normalised: Any = [member.width for member in members if member.norm is not None]
    holds_pairs = 1 << (2 * rotation.pairs - 1).bit_length()
    wanted = 2 * rotation.pairs if is_quantised else max(_WIDE_ENOUGH, holds_pairs, *normalised)
    return math.gcd(COLUMNS, wanted, *widths)


def fits(x: Any, members: Members, rotation: Rotation, is_quantised: bool = False) -> bool:
    if dtype_name(x) not in ("bfloat16", "float16") or not x.shape[-1] or _members.across_heads(members):
        return False
    piece = piece_width(members, rotation, is_quantised)
    holds_norms = all(member.width == piece for member in members if member.norm is not None)
    return holds_norms and piece >= max(BLOCK, 2 * rotation.pairs) and any(each.has_steps for each in members)


def shares(members: Members, rotation: Rotation, piece: int) -> tuple[Share, ...]:
    """`members` have their windows in the product. A head of several pieces has its pairs in the first or the last."""
    found = []
    for at, member in enumerate(members):
        window: Any = member.window
        width: Any = member.width
        steps = member.steps.changed(is_copied=False)
        spans = [(steps, 0, width)]
        if member.rotates and width > piece and rotation.placement == "leading":
            spans = [(steps, 0, piece), (steps.changed(rotates=False), piece, width)]
        elif member.rotates and width > piece:
            spans = [(steps.changed(rotates=False), 0, width - piece), (steps, width - piece, width)]
        first, total, step = (each * member.unit for each in (window.first, window.total, window.step))
        for taken, low, high in spans:
            edges = (window.size * step,) if high - low == step else (step, low, high)
            together = math.gcd(COLUMNS, _MOST_TOGETHER * piece, first, total, *edges) // piece
            found.append(Share(taken, at, width, first, window.size, total, step, low, high, together))
    return tuple(found)


def repays(tokens: int, depth: int, columns: int, passed: int, processors: int) -> bool:
    """Whether fusing beats the vendor's product and then a pass over `passed` columns of it.

    Each processor takes whole tiles, so some idle in the last round. The vendor chooses tiles that waste almost none.
    """
    tiles = -(-tokens // ROWS) * -(-columns // COLUMNS)
    rounds = -(-tiles // processors)
    fused = (rounds * depth + _FINISH_DEPTH) * processors * ROWS * COLUMNS
    return fused <= tokens * (columns * depth + passed * _PASS_DEPTH)
