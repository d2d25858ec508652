"""The rotation's block for widths that are no power of two, where whole heads would leave up to half the threads idle.

A thread writes a vector of channels, wherever in a token it falls, and the same vector of a few more heads of each
member, which share its angles. Those heads are `BLOCKS.count` apart. With `BLOCKS.in_pairs` it writes both channels of
its pairs. Otherwise it only reads the partners, and another thread writes them.
"""

import triton
import triton.language as tl

from torch_rope._device import angles, indexing, rotate
from torch_rope._device.angles import Angles
from torch_rope._device.indexing import Strided, Tokens


@triton.jit
def _locate(end: tl.tensor, inner_size: tl.tensor, BLOCKS: tl.constexpr) -> tl.tuple:
    """Each thread's token, its first head, and its vector within that head.

    Threads go through the first `BLOCKS.count` heads as they lie in memory, so few stores end inside a 32-byte sector.
    """
    index = tl.program_id(0).to(tl.uint32) * BLOCKS.tokens + tl.arange(0, BLOCKS.tokens).to(tl.uint32)
    row, inner_size = index // BLOCKS.vectors, inner_size.to(tl.uint32)
    if BLOCKS.by_head:
        outer, head, inner = row // inner_size // BLOCKS.count, row // inner_size % BLOCKS.count, row % inner_size
    else:
        outer, inner, head = row // BLOCKS.count // inner_size, row // BLOCKS.count % inner_size, row % BLOCKS.count
    tokens = Tokens(outer.to(tl.int64), inner.to(tl.int64), row < end.to(tl.uint32) * BLOCKS.count)
    return tokens, head.to(tl.int32)[:, None, None], (index % BLOCKS.vectors).to(tl.int32)


@triton.jit
def _channels(
    vector: tl.tensor, ADJACENT: tl.constexpr, MERGED: tl.constexpr, BLOCKS: tl.constexpr, TURN: tl.constexpr
) -> tl.tuple:
    """The two runs of channels that hold each vector's pairs, as `[vectors, 1, channels]`. `MERGED`, the first is both.

    A single load of adjacent pairs would make Triton move them between threads.
    """
    SIZE: tl.constexpr = (1 if BLOCKS.in_pairs else 2) * TURN.pairs // BLOCKS.vectors
    first = vector[:, None, None] * (2 * SIZE if ADJACENT else SIZE)
    first += tl.arange(0, 2 * SIZE if MERGED else SIZE)[None, None, :]
    second = first + (SIZE if ADJACENT else TURN.pairs)
    if not BLOCKS.in_pairs:
        first, second = first % (2 * TURN.pairs) if ADJACENT else first, second % (2 * TURN.pairs)
    return first, second


@triton.jit
def _pointers(x: Strided, tokens: Tokens, head: tl.tensor, channels: tl.tuple, BLOCKS: tl.constexpr) -> tl.tuple:
    """To both runs of a thread's first head, and the step to its next one."""
    start, step = indexing.heads(x, tokens, head)
    first, second = start + channels[0].to(tl.int64) * step, start + channels[1].to(tl.int64) * step
    return first, second, tl.full([], BLOCKS.count, tl.int64) * indexing.in_elements(x, x.head)


@triton.jit
def _load_pairs(first: tl.tensor, second: tl.tensor, mask: tl.tensor, TURN: tl.constexpr) -> tl.tuple:
    u, v = tl.load(first, mask), tl.load(second, mask)
    if TURN.reads_adjacent:
        u, v = tl.split(tl.reshape(tl.permute(tl.join(u, v), 0, 1, 3, 2), u.shape[0], 1, u.shape[2], 2))
    return u, v


@triton.jit
def _load(
    pointers: tl.tuple, live: tl.tensor, head: tl.tensor, MEMBER: tl.constexpr, BLOCKS: tl.constexpr, TURN: tl.constexpr
) -> tl.tuple:
    """With heads as a dimension, Triton would give the angles another layout than the data, and index both."""
    HEADS: tl.constexpr = BLOCKS.tiles[MEMBER].block_heads
    TOTAL: tl.constexpr = BLOCKS.tiles[MEMBER].heads
    first, second, step = pointers
    loaded: tl.tuple = ()
    for index in tl.static_range(HEADS):
        mask = live if (index + 1) * BLOCKS.count <= TOTAL else live & (head + index * BLOCKS.count < TOTAL)
        loaded += ((_load_pairs(first, second, mask, TURN), mask),)
        first, second = first + step, second + step
    return loaded


@triton.jit
def _store(pointers: tl.tuple, loaded: tl.tuple, cos_sin: tl.tuple, BLOCKS: tl.constexpr, TURN: tl.constexpr) -> None:
    first, second, step = pointers
    for index in tl.static_range(len(loaded)):
        pairs, mask = loaded[index]
        u, v = rotate.rotate_pairs(pairs[0], pairs[1], cos_sin)
        tl.store(first, tl.interleave(u, v) if TURN.writes_adjacent else u, mask)
        if BLOCKS.in_pairs and not TURN.writes_adjacent:
            tl.store(second, v, mask)
        first, second = first + step, second + step


@triton.jit
def _cos_sin(by: Angles, tokens: Tokens, vector: tl.tensor, BLOCKS: tl.constexpr, TURN: tl.constexpr) -> tl.tuple:
    """Those with which `rotate.rotate_pairs` gives the vector's own channels first."""
    channel = _channels(vector, False, False, BLOCKS, TURN)[0]
    pair = channel if BLOCKS.in_pairs else channel % TURN.pairs
    column = Tokens(tokens.outer[:, None, None], tokens.inner[:, None, None], tokens.live[:, None, None])
    cos, sin = angles.from_positions(by, column, pair, TURN)
    is_first = True if BLOCKS.in_pairs else channel < TURN.pairs
    if TURN.reads_adjacent and not BLOCKS.in_pairs:  # A pair's second channel is its first, a quarter turn earlier.
        cos, sin = cos * by.cos_scale, sin * by.sin_scale
        cos, sin = tl.where(is_first, cos, sin), tl.where(is_first, sin, -cos)
    else:  # Seen from its second channel, a pair turns the other way.
        cos, sin = cos * by.cos_scale, sin * tl.where(is_first, by.sin_scale, -by.sin_scale)
    return cos, sin, cos, sin


@triton.jit
def rotate_block(
    xs: tl.tuple,
    outs: tl.tuple,
    by: Angles,
    end: tl.tensor,
    inner_size: tl.tensor,
    BLOCKS: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    tokens, head, vector = _locate(end, inner_size, BLOCKS)
    read = _channels(vector, TURN.reads_adjacent, False, BLOCKS, TURN)
    written = _channels(vector, TURN.writes_adjacent, TURN.writes_adjacent, BLOCKS, TURN)
    loaded: tl.tuple = ()
    for member in tl.static_range(len(BLOCKS.tiles)):
        source = _pointers(xs[member], tokens, head, read, BLOCKS)
        loaded += (_load(source, tokens.live[:, None, None], head, member, BLOCKS, TURN),)
    tl.debug_barrier()  # Without it, the assembler puts off some loads until the first ones have been rotated.
    cos_sin = _cos_sin(by, tokens, vector, BLOCKS, TURN)
    for member in tl.static_range(len(BLOCKS.tiles)):
        target = _pointers(outs[member], tokens, head, written, BLOCKS)
        _store(target, loaded[member], cos_sin, BLOCKS, TURN)
