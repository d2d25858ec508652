"""The rotation's block for widths that are no power of two, where whole heads would leave up to half the threads idle.

A thread writes a vector of channels, wherever in a token it falls, and the same vector of a few more heads of each
member, which share its angles. Those heads are `FORM.blocks` apart. With `FORM.in_pairs` it writes both channels of
its pairs. Otherwise it only reads the partners, and another thread writes them.
"""

import triton
import triton.language as tl

from torch_rope._device import angles, indexing, rotate


@triton.jit
def _locate(end: tl.tensor, inner_size: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Each thread's token as `indexing.locate` gives it, its first head, and its vector within that head.

    Threads go through the first `FORM.blocks` heads as they lie in memory, so few stores end inside a 32-byte sector.
    """
    index = tl.program_id(0).to(tl.uint32) * FORM.block_tokens + tl.arange(0, FORM.block_tokens).to(tl.uint32)
    row, inner_size = index // FORM.vectors, inner_size.to(tl.uint32)
    if FORM.by_head:
        outer, head, inner = row // inner_size // FORM.blocks, row // inner_size % FORM.blocks, row % inner_size
    else:
        outer, inner, head = row // FORM.blocks // inner_size, row // FORM.blocks % inner_size, row % FORM.blocks
    tokens = outer.to(tl.int64), inner.to(tl.int64), row < end.to(tl.uint32) * FORM.blocks
    return tokens, head.to(tl.int32)[:, None, None], (index % FORM.vectors).to(tl.int32)


@triton.jit
def _channels(vector: tl.tensor, ADJACENT: tl.constexpr, JOINED: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """The two runs of channels that hold each vector's pairs, as `[vectors, 1, channels]`. `JOINED`, the first is both.

    A single load of adjacent pairs would make Triton move them between threads.
    """
    SIZE: tl.constexpr = (1 if FORM.in_pairs else 2) * FORM.pairs // FORM.vectors
    first = vector[:, None, None] * (2 * SIZE if ADJACENT else SIZE)
    first += tl.arange(0, 2 * SIZE if JOINED else SIZE)[None, None, :]
    second = first + (SIZE if ADJACENT else FORM.pairs)
    if not FORM.in_pairs:
        first, second = first % (2 * FORM.pairs) if ADJACENT else first, second % (2 * FORM.pairs)
    return first, second


@triton.jit
def _pointers(x: tl.tuple, tokens: tl.tuple, head: tl.tensor, channels: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """To both runs of a thread's first head, and the step to its next one."""
    start, step = indexing.heads(x, tokens, head)
    first, second = start + channels[0].to(tl.int64) * step, start + channels[1].to(tl.int64) * step
    return first, second, tl.full([], FORM.blocks, tl.int64) * indexing.in_elements(x, x.head)


@triton.jit
def _load_pairs(first: tl.tensor, second: tl.tensor, mask: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    u, v = tl.load(first, mask), tl.load(second, mask)
    if FORM.reads_adjacent:
        u, v = tl.split(tl.reshape(tl.permute(tl.join(u, v), 0, 1, 3, 2), u.shape[0], 1, u.shape[2], 2))
    return u, v


@triton.jit
def _load(pointers: tl.tuple, live: tl.tensor, head: tl.tensor, MEMBER: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """With heads as a dimension, Triton would give the angles another layout than the data, and index both."""
    HEADS: tl.constexpr = FORM.tiles[MEMBER].block_heads
    TOTAL: tl.constexpr = FORM.tiles[MEMBER].heads
    first, second, step = pointers
    loaded: tl.tuple = ()
    for index in tl.static_range(HEADS):
        mask = live if (index + 1) * FORM.blocks <= TOTAL else live & (head + index * FORM.blocks < TOTAL)
        loaded += ((_load_pairs(first, second, mask, FORM), mask),)
        first, second = first + step, second + step
    return loaded


@triton.jit
def _store(pointers: tl.tuple, loaded: tl.tuple, factors: tl.tuple, FORM: tl.constexpr) -> None:
    first, second, step = pointers
    for index in tl.static_range(len(loaded)):
        pairs, mask = loaded[index]
        u, v = rotate.rotate_pairs(pairs[0], pairs[1], factors)
        tl.store(first, tl.interleave(u, v) if FORM.writes_adjacent else u, mask)
        if FORM.in_pairs and not FORM.writes_adjacent:
            tl.store(second, v, mask)
        first, second = first + step, second + step


@triton.jit
def _factors(by: tl.tuple, tokens: tl.tuple, vector: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Those with which `rotate.rotate_pairs` gives the vector's own channels first."""
    channel = _channels(vector, False, False, FORM)[0]
    pair = channel if FORM.in_pairs else channel % FORM.pairs
    column = tokens[0][:, None, None], tokens[1][:, None, None], tokens[2][:, None, None]
    cos, sin = angles.from_positions(by, column, pair, FORM)
    is_first = True if FORM.in_pairs else channel < FORM.pairs
    if FORM.reads_adjacent and not FORM.in_pairs:  # A pair's second channel is its first, a quarter turn earlier.
        cos, sin = cos * by.cos_scale, sin * by.sin_scale
        cos, sin = tl.where(is_first, cos, sin), tl.where(is_first, sin, -cos)
    else:  # Seen from its second channel, a pair turns the other way.
        cos, sin = cos * by.cos_scale, sin * tl.where(is_first, by.sin_scale, -by.sin_scale)
    return cos, sin, cos, sin


@triton.jit
def rotate_block(
    xs: tl.tuple, outs: tl.tuple, by: tl.tuple, end: tl.tensor, inner_size: tl.tensor, FORM: tl.constexpr
) -> None:
    tokens, head, vector = _locate(end, inner_size, FORM)
    read = _channels(vector, FORM.reads_adjacent, False, FORM)
    written = _channels(vector, FORM.writes_adjacent, FORM.writes_adjacent, FORM)
    loaded: tl.tuple = ()
    for member in tl.static_range(len(FORM.tiles)):
        source = _pointers(xs[member], tokens, head, read, FORM)
        loaded += (_load(source, tokens[2][:, None, None], head, member, FORM),)
    tl.debug_barrier()  # Without it, the assembler puts off some loads until the first ones have been rotated.
    factors = _factors(by, tokens, vector, FORM)
    for member in tl.static_range(len(FORM.tiles)):
        target = _pointers(outs[member], tokens, head, written, FORM)
        _store(target, loaded[member], factors, FORM)
