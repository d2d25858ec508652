"""The rotation's block for heads that lie outside their tokens, at a width that is no power of two.

Whole heads would leave up to half the threads idle. Here each thread takes one vector of channels, wherever in a token
it falls, and the same vector of a few more heads, which share its angles.
"""

import triton
import triton.language as tl

from torch_rope._kernels import maths, walk


@triton.jit
def _pointers(x: tl.tuple, tokens: tl.tuple, head: tl.tensor, channel: tl.tensor) -> tl.tuple:
    """To `[vectors, 1, channels]` of one head, and the step to the next head."""
    first, step = walk.heads(x[0], x[1], tokens, head)
    return first + channel.to(tl.int64) * step, walk.in_elements(x[0], x[1][2])


@triton.jit
def _swapped(value: tl.tensor) -> tl.tensor:
    u, v = tl.split(tl.reshape(value, value.shape[0], 1, value.shape[2] // 2, 2))
    return tl.interleave(v, u)


@triton.jit
def rotate_block(
    x: tl.tuple,
    out: tl.tuple,
    block: tl.tensor,
    tokens: tl.tuple,
    vector: tl.tensor,
    angles: tl.tuple,
    MEMBER: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """`vector` numbers each of `tokens`' vectors within its head."""
    TILE: tl.constexpr = FORM.tiles[MEMBER]
    HEADS: tl.constexpr = TILE.block_heads
    SIZE: tl.constexpr = 2 * FORM.pairs // FORM.vectors
    head, live = (block - TILE.first_block) * HEADS, tokens[2][:, None, None]
    channel = vector[:, None, None] * SIZE + tl.arange(0, SIZE)[None, None, :]
    own, step = _pointers(x, tokens, head, channel)
    other, _ = _pointers(x, tokens, head, (channel + FORM.pairs) % (2 * FORM.pairs))

    # With heads as a dimension, Triton would give the angles another layout than the data, and index both.
    loaded: tl.tuple = ()
    for index in tl.static_range(HEADS):
        mask = live if TILE.heads % HEADS == 0 else live & (head + index < TILE.heads)
        value = tl.load(own, mask)
        loaded += ((value, _swapped(value) if FORM.reads_adjacent else tl.load(other, mask), mask),)
        own, other = own + step, other + step

    sources, constants, _, _, axis_stride, outer_stride, inner_stride, cos_scale, sin_scale = angles
    if FORM.reads_adjacent:
        pair, is_first = channel // 2, channel % 2 == 0
    else:
        pair, is_first = channel % FORM.pairs, channel < FORM.pairs
    positions = sources[0] + (tokens[0] * outer_stride + tokens[1] * inner_stride)[:, None, None]
    cos, sin = maths.cos_sin(positions, axis_stride, live, constants, pair, FORM.pairs, FORM.axes)
    # Seen from its second channel, a pair turns the other way.
    cos, sin = cos * cos_scale, sin * tl.where(is_first, sin_scale, -sin_scale)

    target, target_step = _pointers(out, tokens, head, channel)
    for index in tl.static_range(HEADS):
        value, partner, mask = loaded[index]
        tl.store(target, maths.rotate_pairs(value, partner, (cos, sin, cos, sin))[0], mask)
        target += target_step
