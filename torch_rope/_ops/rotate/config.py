"""The rotation's block sizes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from shared_specs import _layouts
from shared_specs._rotation import Rotation
from torch_rope._device.tiling import Form, Tuning, choose_form
from torch_rope._runtime.sources import Sources

MAX_ROTARY_DIM = 32768  # A block holds all the pairs of its heads in registers.
_MAX_PAIRS_IN_32_BITS = 2**30  # of one head. Such a count may run a sequence past the end.
_MAX_VECTORS = 2**31  # Threads count their first vectors in 32 bits.
_MAX_VECTOR_HEADS = 16  # More would not fit a thread's registers.
_VECTOR_HEADS = 4  # what a block of vectors aims for, though it has one of each member
_VECTOR_WARPS = 2

# On an H200, small blocks ran no faster than 1.5 programs a nanosecond, in which a copy moves about 2,100 bytes.
BY_TOKEN = Tuning(least_bytes=1400, joins=True)
BY_HEAD = replace(BY_TOKEN, max_heads=2, by_head=True)


def choose(
    xs: Sequence[torch.Tensor], layout: str, sources: Sources, rotation: Rotation, heads_outside: bool, inplace: bool
) -> Form:
    tokens = math.prod(_layouts.batch_and_length(xs[0].shape, layout))
    # Memory is fastest in the order in which it lies, but then each head would read the tables again.
    by_head = heads_outside and not rotation.tables and tokens * rotation.pairs <= _MAX_PAIRS_IN_32_BITS
    form = choose_form(xs, layout, sources, rotation, BY_HEAD if by_head else BY_TOKEN, inplace)
    return _in_vectors(form, tokens, max(x.itemsize for x in xs)) if _wants_vectors(form) else form


def programs(form: Form, tokens: int, inner_size: int) -> int:
    if form.vectors > 1:
        return form.runs(tokens * form.blocks * form.vectors)
    span = form.runs(inner_size) if form.by_head else 1
    return -(-form.runs(tokens) // span) * span * form.blocks


def _wants_vectors(form: Form) -> bool:
    """Whole heads idle threads unless their width is a power of two. Only full blocks of one token can afford that."""
    most = max(tile.block_heads for tile in form.tiles)
    full = form.block_tokens == 1 and not any(tile.heads % max(tile.block_heads, most // 2) for tile in form.tiles)
    return form.pairs < form.block_pairs and (form.by_head or not full)


def _in_vectors(form: Form, tokens: int, itemsize: int) -> Form:
    """Cuts heads into vectors of 16 bytes, if `vectors` can do the job."""
    vectors, rest = divmod(2 * form.pairs * itemsize, 16)
    plain = not (form.inplace or form.tables or any(tile.kept for tile in form.tiles))
    if rest or not plain or not form.blocks:
        return form
    shares = max(1, sum(tile.heads for tile in form.tiles) // _VECTOR_HEADS)
    tiles = tuple(replace(tile, block_heads=-(-tile.heads // shares)) for tile in form.tiles)
    blocks = max(-(-tile.heads // tile.block_heads) for tile in tiles if tile.heads)
    tiles = tuple(replace(tile, first_block=0, end_block=blocks) for tile in tiles)
    heads = sum(tile.block_heads for tile in tiles)
    if heads > _MAX_VECTOR_HEADS or tokens * blocks * vectors > _MAX_VECTORS:
        return form
    # A lone head has no other to share its angles with, so its two halves do.
    if heads == 1 and not form.writes_adjacent:
        vectors = form.pairs // math.gcd(form.pairs, 16 // itemsize)
    size = 32 * _VECTOR_WARPS * (1 if heads > 2 else 2)
    form = replace(form, tiles=tiles, blocks=blocks, block_tokens=size, warps=_VECTOR_WARPS)
    return replace(form, vectors=vectors, in_pairs=heads == 1 or form.writes_adjacent)
