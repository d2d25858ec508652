"""How a kernel cuts heads into blocks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton

from shared_specs import _members
from shared_specs._members import Member, Members, Window
from shared_specs._rotation import Rotation

ROTATED = Member(rotates=True)
_MOST_WARPS = 16
_MOST_KEPT_PARTS = 6


@dataclass(frozen=True)
class Tuning:
    """From `benchmarks.tune` on an H200: smaller blocks wait for the block scheduler, and more warps gain nothing."""

    block_bytes: int = 2048  # For a norm across heads, a block holds a whole token, with this many for each warp.
    max_heads: int = 32
    warps: int = 1
    max_kept: int = 1024  # the most channels outside the pairs that a block holds at once
    steps: int = 1  # how many blocks of tokens a program takes in turn
    stages: int = 1  # how many of those it loads at once
    least_bytes: int = 0  # that a program moves on average, if larger blocks can make it so
    merges_halves: bool = False  # whether a store may take both halves of a head, which mostly slows the norm
    by_head: bool = False  # whether the rotation finishes some heads' tokens before it goes to the next heads


class Located(NamedTuple):
    """A member's heads: all those of a tensor, or those in a window."""

    tensor: torch.Tensor
    window: Window | None = None

    def heads(self, layout: str) -> int:
        every = self.tensor.shape[layout.index("h")]
        return every if self.window is None else self.window.heads(every)


@dataclass(frozen=True)
class Tile:
    """One member's share of the work. Its channels are those of the pairs, and those that are `kept` as they are."""

    member: Member  # A kernel reads it through the tile. By itself, Triton 3.9 would take it for a plain tuple.
    heads: int
    width: int
    start: int = 0  # the first rotated channel
    kept_start: int = 0
    kept: int = 0
    block_heads: int = 1
    block_kept: int = 1
    kept_parts: int = 1  # how many blocks hold those. If several, each is shaped like one channel of the pairs.
    merges_halves: bool = False
    first_block: int = 0
    end_block: int = 0
    read: Window | None = None  # where its heads lie in a packed source
    written: Window | None = None  # and in a packed target


@dataclass(frozen=True)
class Blocks:
    """It holds no count of tokens, so new lengths compile nothing. Block sizes are powers of two."""

    tiles: tuple[Tile, ...]
    count: int  # for each run of tokens
    with_steps: int  # how many of those, which come first, are of members that take a step
    tokens: int  # of one block
    warps: int
    steps: int
    stages: int
    by_head: bool
    # If a head is cut into several vectors, `tokens` counts those, and a thread has heads of every member.
    vectors: int = 1
    in_pairs: bool = False  # whether a vector's thread writes both channels of its pairs

    @property
    def arguments(self) -> dict[str, Any]:
        return {"BLOCKS": self, "num_warps": self.warps}

    def runs(self, tokens: int) -> int:
        """How many programs it takes to cover `tokens` for one block of heads."""
        return triton.cdiv(tokens, self.tokens * self.steps)


def padded(size: int) -> int:
    return triton.next_power_of_2(max(size, 1))


def choose(
    members: Members, xs: Sequence[Located], layout: str, rotation: Rotation, tuning: Tuning, inplace: bool = False
) -> Blocks:
    """The members that lead set the size of a block, which the others then fill. In place, no channel is kept."""
    itemsize = max(x.tensor.itemsize for x in xs)
    tiles = [_tile(member, x, layout, rotation, tuning, inplace) for member, x in zip(members, xs, strict=True)]
    leads = _leading(members)
    widest = 2 * rotation.pairs if inplace else max(tile.width for tile in itertools.compress(tiles, leads))
    head_bytes = padded(widest) * itemsize
    rows = max(1, tuning.block_bytes // head_bytes)
    tiles = [replace(tile, block_heads=_block_heads(tile, rows, tuning)) for tile in tiles]

    leading = list(itertools.compress(tiles, leads))
    most_heads = max(tile.block_heads for tile in leading)
    is_across = _members.across_heads(members)
    tokens = 1 if is_across else max(1, rows // most_heads)
    warps = max(
        tuning.warps,
        padded(rotation.pairs) // 256,
        most_heads * head_bytes // tuning.block_bytes if is_across else 1,
        *(tile.block_kept // 1024 for tile in leading),
    )
    warps = min(warps, _MOST_WARPS)
    room = tuning.block_bytes * warps // (tokens * itemsize)
    tiles = _numbered(
        [tile if is_leading else _filling(tile, room) for tile, is_leading in zip(tiles, leads, strict=True)]
    )

    count = max(tile.end_block for tile in tiles)
    channels = sum(tile.heads * (2 * rotation.pairs if inplace else tile.width) for tile in tiles)
    # Halves that do not lie on 8 bytes take many loads, so their blocks gain less from growing.
    least_bytes = tuning.least_bytes * 3 // 4 if rotation.pairs * itemsize % 8 else tuning.least_bytes
    if tokens * channels * itemsize < count * least_bytes:
        # More heads share their cos and sin, where more tokens would each need their own.
        larger = replace(tuning, block_bytes=2 * tuning.block_bytes, max_heads=2 * tuning.max_heads, least_bytes=0)
        return choose(members, xs, layout, rotation, larger, inplace)
    with_steps = max((tile.end_block for tile in _members.with_steps(members, tiles)), default=0)
    stages = tuning.stages if rows > 1 else 1  # Wide heads would not fit in shared memory.
    return Blocks(tuple(tiles), count, with_steps, tokens, warps, tuning.steps, stages, tuning.by_head)


def _leading(members: Members) -> list[bool]:
    """Those that rotate, or else those that take a step, or else all."""
    kinds = [each.rotates for each in members], [each.has_steps for each in members], [True] * len(members)
    return next(filter(any, kinds))


def _tile(member: Member, x: Located, layout: str, rotation: Rotation, tuning: Tuning, inplace: bool) -> Tile:
    width = member.width or x.tensor.shape[-1]
    kept = 0 if inplace else width - 2 * rotation.pairs if member.rotates else width
    # Halves that are stored apart both write to any 32-byte sector that they share, and the L2 cache falls behind.
    share_sectors = rotation.pairs * x.tensor.itemsize % 32 != 0 and rotation.pairs <= 128
    # Parts of one shape share a layout, so a norm moves nothing between threads, and 192 channels need no padding.
    is_cut = member.norm is not None and member.rotates and rotation.pairs in (32, 64) and kept % rotation.pairs == 0
    kept_parts = kept // rotation.pairs if is_cut and 0 < kept <= _MOST_KEPT_PARTS * rotation.pairs else 1
    return Tile(
        member,
        x.heads(layout),
        width,
        start=rotation.start(width),
        kept_start=rotation.kept_start() if member.rotates else 0,
        kept=kept,
        block_kept=min(padded(kept // kept_parts), tuning.max_kept),
        kept_parts=kept_parts,
        merges_halves=tuning.merges_halves and share_sectors,
        read=x.window,
    )


def _block_heads(tile: Tile, rows: int, tuning: Tuning) -> int:
    if tile.member.across_heads:
        return padded(tile.heads)
    found = min(rows, tuning.max_heads, padded(tile.heads))
    # Masked heads move no bytes, but they take registers from those that do.
    while found > 1 and -tile.heads % found > tile.heads / 4:
        found //= 2
    return found


def _filling(tile: Tile, channels: int) -> Tile:
    """With as many heads in a block as have so many channels."""
    return replace(tile, block_heads=max(1, min(channels // tile.block_kept, padded(tile.heads))))


def _numbered(tiles: Sequence[Tile]) -> list[Tile]:
    numbered, blocks = list(tiles), 0
    for at in sorted(range(len(tiles)), key=lambda at: not tiles[at].member.has_steps):
        end = blocks + triton.cdiv(tiles[at].heads, tiles[at].block_heads)
        numbered[at] = replace(tiles[at], first_block=blocks, end_block=end)
        blocks = end
    return numbered


def between(blocks: Blocks, read: Sequence[Located], written: Sequence[Located]) -> Blocks:
    """`blocks`, with the windows of these sources and targets."""
    ends = zip(blocks.tiles, read, written, strict=True)
    return replace(blocks, tiles=tuple(replace(tile, read=x.window, written=out.window) for tile, x, out in ends))
