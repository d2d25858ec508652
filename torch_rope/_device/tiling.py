"""How a kernel cuts heads into blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch

from shared_specs._ops.qkv import Window
from shared_specs._rotation import Rotation
from torch_rope._runtime.sources import Sources


@dataclass(frozen=True)
class Tuning:
    """From `benchmarks.tune` on an H200: smaller blocks wait for the block scheduler, and more warps gain nothing."""

    block_bytes: int = 2048
    max_heads: int = 32
    warps: int = 1
    max_kept: int = 1024  # the most channels outside the pairs that a block holds at once
    steps: int = 1  # how many blocks of tokens a program takes in turn
    stages: int = 1  # how many of those it loads at once
    copied_steps: int = 4  # how many blocks of tokens a program takes at once, if it only copies them
    least_bytes: int = 0  # that a program moves on average, if larger blocks can make it so
    joins: bool = False  # whether a store may take both halves of a head, which mostly slows the norm
    by_head: bool = False  # whether the rotation finishes some heads' tokens before it goes to the next heads
    across_heads: bool = False  # whether a block holds all of a token's heads, with `block_bytes` for each warp


@dataclass(frozen=True)
class Tile:
    """One member's share of the work."""

    heads: int
    start: int  # the first rotated channel
    kept_start: int
    kept: int  # how many channels to copy
    block_heads: int
    block_kept: int
    first_block: int
    end_block: int
    read: Window | None = None  # where its heads lie in a packed source
    written: Window | None = None  # and in a packed target
    rotates: bool = True  # Otherwise all its channels are `kept`.


@dataclass(frozen=True)
class Form:
    """All that the kernel knows at compile time. It holds no token count, so new lengths compile nothing."""

    tiles: tuple[Tile, ...]
    pairs: int
    axes: int
    reads_adjacent: bool
    writes_adjacent: bool
    tables: int
    per_channel: bool  # whether a table has an entry for each channel, or one for each pair
    table_adjacent: bool
    adjoint: bool
    table_use: str
    inplace: bool
    joined: bool  # whether one store takes both halves of a head
    blocks: int
    block_tokens: int
    block_pairs: int
    warps: int
    steps: int
    stages: int
    copied_steps: int
    by_head: bool
    across_heads: bool
    # If a head is cut into several vectors, `block_tokens` counts those, and a thread has heads of every member.
    vectors: int = 1
    in_pairs: bool = False  # whether a vector's thread writes both channels of its pairs

    def runs(self, tokens: int) -> int:
        """How many runs of `block_tokens * steps` it takes to cover `tokens`."""
        return -(-tokens // (self.block_tokens * self.steps))


def power_above(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def choose_form(
    xs: Sequence[torch.Tensor], layout: str, sources: Sources, rotation: Rotation, tuning: Tuning, inplace: bool = False
) -> Form:
    """Block sizes are powers of two."""
    members, itemsize = [(x.shape[layout.index("h")], x.shape[-1]) for x in xs], max(x.itemsize for x in xs)
    is_text = sources.positions is not None and sources.positions.ndim == 1
    axes = 1 if is_text else max(rotation.axes, default=0) + 1
    per_channel = any(table.shape[-1] > rotation.pairs for table in sources.tables)
    block_pairs = power_above(rotation.pairs)
    moved = 2 * rotation.pairs if inplace else max(width for _, width in members)
    rows = max(1, tuning.block_bytes // (power_above(moved) * itemsize))
    tiles, blocks = [], 0
    for heads, width in members:
        block_heads = min(rows, tuning.max_heads, power_above(heads))
        # Masked heads move no bytes, but they take registers from those that do.
        while block_heads > 1 and -heads % block_heads > heads / 4:
            block_heads //= 2
        block_heads = power_above(heads) if tuning.across_heads else block_heads
        kept = 0 if inplace else width - 2 * rotation.pairs
        tiles.append(
            Tile(
                heads,
                rotation.start(width),
                rotation.kept_start(),
                kept,
                block_heads,
                block_kept=min(power_above(kept), tuning.max_kept),
                first_block=blocks,
                end_block=blocks - (-heads // block_heads),
            )
        )
        blocks = tiles[-1].end_block
    most_heads = max(tile.block_heads for tile in tiles)
    block_tokens, row_warps = (
        1 if tuning.across_heads else max(1, rows // most_heads),
        most_heads * power_above(moved) * itemsize // tuning.block_bytes,
    )
    per_token = itemsize * sum(tile.heads * (2 * rotation.pairs + tile.kept) for tile in tiles)
    # Halves that do not lie on 8 bytes take many loads, so their blocks gain less from growing.
    least_bytes = tuning.least_bytes * 3 // 4 if rotation.pairs * itemsize % 8 else tuning.least_bytes
    if block_tokens * per_token < blocks * least_bytes:
        # More heads share their cos and sin, where more tokens would each need their own.
        larger = replace(tuning, block_bytes=2 * tuning.block_bytes, max_heads=2 * tuning.max_heads, least_bytes=0)
        return choose_form(xs, layout, sources, rotation, larger, inplace)
    return Form(
        tuple(tiles),
        rotation.pairs,
        axes,
        rotation.reads_adjacent,
        rotation.writes_adjacent,
        rotation.tables,
        per_channel,
        per_channel and rotation.table_adjacent,
        per_channel and rotation.adjoint,
        rotation.table_use,
        inplace,
        # Halves that are stored apart both write to any 32-byte sector that they share, and the L2 cache falls behind.
        joined=tuning.joins and rotation.pairs * itemsize % 32 != 0 and block_pairs <= 128,
        blocks=blocks,
        block_tokens=block_tokens,
        block_pairs=block_pairs,
        warps=min(
            16,
            max(
                tuning.warps,
                block_pairs // 256,
                row_warps * tuning.across_heads,
                *(tile.block_kept // 1024 for tile in tiles),
            ),
        ),
        steps=tuning.steps,
        stages=tuning.stages if rows > 1 else 1,  # Wide heads would not fit in shared memory.
        copied_steps=tuning.copied_steps,
        by_head=tuning.by_head,
        across_heads=tuning.across_heads,
    )


def packed(form: Form, read: Sequence[Window] = (), written: Sequence[Window] = ()) -> Form:
    """`form` for q and k, and perhaps v, which are `read` from a packed array or `written` to one. v is only copied."""
    tiles = [replace(tile, read=a, written=b) for tile, a, b in zip_longest(form.tiles, read, written)]
    for at, tile in enumerate(tiles[2:] if written else (), start=2):
        width = 2 * form.pairs + tile.kept
        tiles[at] = replace(tile, rotates=False, kept_start=0, kept=width, block_kept=min(power_above(width), 1024))
    return replace(form, tiles=tuple(tiles))
