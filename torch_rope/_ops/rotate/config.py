"""The rotation's block sizes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton

from shared_specs import _layouts
from shared_specs._rotation import Rotation
from torch_rope._device import tiling
from torch_rope._device.tiling import Blocks, Located, Tuning

_MAX_PAIRS_IN_32_BITS = 2**30  # of one head. Such a count may run a sequence past the end.
_MAX_VECTORS = 2**31  # Threads count their first vectors in 32 bits.
_MAX_VECTOR_HEADS = 16  # More would not fit a thread's registers.
_VECTOR_HEADS = 4  # what a block of vectors aims for, though it has one of each member
_VECTOR_WARPS = 2

# On an H200, small blocks ran no faster than 1.5 programs a nanosecond, in which a copy moves about 2,100 bytes.
BY_TOKEN = Tuning(least_bytes=1400, merges_halves=True)
BY_HEAD = replace(BY_TOKEN, max_heads=2, by_head=True)


def choose(xs: Sequence[torch.Tensor], layout: str, rotation: Rotation, heads_outside: bool, inplace: bool) -> Blocks:
    tokens = math.prod(_layouts.batch_and_length(xs[0].shape, layout))
    # Memory is fastest in the order in which it lies, but then each head would read the tables again.
    by_head = heads_outside and not rotation.tables and tokens * rotation.pairs <= _MAX_PAIRS_IN_32_BITS
    members = (tiling.ROTATED,) * len(xs)
    blocks = tiling.choose(members, [*map(Located, xs)], layout, rotation, BY_HEAD if by_head else BY_TOKEN, inplace)
    if inplace or not _wants_vectors(blocks, rotation):
        return blocks
    return _in_vectors(blocks, rotation, tokens, max(x.itemsize for x in xs))


def programs(blocks: Blocks, tokens: int, inner_size: int) -> int:
    if blocks.vectors > 1:
        return blocks.runs(tokens * blocks.count * blocks.vectors)
    span = blocks.runs(inner_size) if blocks.by_head else 1
    return triton.cdiv(blocks.runs(tokens), span) * span * blocks.count


def _wants_vectors(blocks: Blocks, rotation: Rotation) -> bool:
    """Whole heads idle threads unless their width is a power of two. Only full blocks of one token can afford that."""
    most = max(tile.block_heads for tile in blocks.tiles)
    full = blocks.tokens == 1 and not any(tile.heads % max(tile.block_heads, most // 2) for tile in blocks.tiles)
    return rotation.pairs.bit_count() > 1 and (blocks.by_head or not full)


def _in_vectors(blocks: Blocks, rotation: Rotation, tokens: int, itemsize: int) -> Blocks:
    """Cuts heads into vectors of 16 bytes, if `vectors` can do the job."""
    vectors, rest = divmod(2 * rotation.pairs * itemsize, 16)
    if rest or rotation.tables or any(tile.kept for tile in blocks.tiles) or not blocks.count:
        return blocks
    shares = max(1, sum(tile.heads for tile in blocks.tiles) // _VECTOR_HEADS)
    tiles = tuple(replace(tile, block_heads=triton.cdiv(tile.heads, shares)) for tile in blocks.tiles)
    count = max(triton.cdiv(tile.heads, tile.block_heads) for tile in tiles if tile.heads)
    heads = sum(tile.block_heads for tile in tiles)
    if heads > _MAX_VECTOR_HEADS or tokens * count * vectors > _MAX_VECTORS:
        return blocks
    # A lone head has no other to share its angles with, so its two halves do.
    if heads == 1 and not rotation.writes_adjacent:
        vectors = rotation.pairs // math.gcd(rotation.pairs, 16 // itemsize)
    return replace(
        blocks,
        tiles=tuple(replace(tile, first_block=0, end_block=count) for tile in tiles),
        count=count,
        tokens=32 * _VECTOR_WARPS * (1 if heads > 2 else 2),
        warps=_VECTOR_WARPS,
        vectors=vectors,
        in_pairs=heads == 1 or rotation.writes_adjacent,
    )
