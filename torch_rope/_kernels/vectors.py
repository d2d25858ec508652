"""The rotation's block for widths that are no power of two, where heads are few or lie outside their tokens.

Whole heads would leave up to half the threads idle. Here each thread takes one vector of channels, wherever in a token
it falls, and the same vector of a few more heads of each member, which share its angles.
"""

import triton
import triton.language as tl

from torch_rope._kernels import maths, walk


@triton.jit
def _pointers(base: tl.tensor, strides: tl.tuple, tokens: tl.tuple, head: tl.tensor, channels: tl.tuple) -> tl.tuple:
    """To one head's vectors and to their partners, as `[vectors, 1, channels]`, and the step to the next head."""
    first, step = walk.heads(base, strides, tokens, head)
    own, other = first + channels[0].to(tl.int64) * step, first + channels[1].to(tl.int64) * step
    return own, other, walk.in_elements(base, strides[2])


@triton.jit
def _swapped(value: tl.tensor) -> tl.tensor:
    u, v = tl.split(tl.reshape(value, value.shape[0], 1, value.shape[2] // 2, 2))
    return tl.interleave(v, u)


@triton.jit
def _load(pointers: tl.tuple, live: tl.tensor, block: tl.tensor, MEMBER: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """With heads as a dimension, Triton would give the angles another layout than the data, and index both."""
    HEADS: tl.constexpr = FORM.tiles[MEMBER].block_heads
    TOTAL: tl.constexpr = FORM.tiles[MEMBER].heads
    own, other, step = pointers
    loaded: tl.tuple = ()
    for index in tl.static_range(HEADS):
        mask = live if (FORM.blocks - 1) * HEADS + index < TOTAL else live & (block * HEADS + index < TOTAL)
        value = tl.load(own, mask)
        loaded += ((value, _swapped(value) if FORM.reads_adjacent else tl.load(other, mask), mask),)
        own, other = own + step, other + step
    return loaded


@triton.jit
def _store(pointers: tl.tuple, loaded: tl.tuple, factors: tl.tuple, FORM: tl.constexpr) -> None:
    own, other, step = pointers
    for index in tl.static_range(len(loaded)):
        value, partner, mask = loaded[index]
        value, partner = maths.rotate_pairs(value, partner, factors)
        tl.store(own, value, mask)
        if FORM.with_partners:
            tl.store(other, partner, mask)
        own, other = own + step, other + step


@triton.jit
def _factors(angles: tl.tuple, tokens: tl.tuple, channel: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    sources, constants, _, _, axis_stride, outer_stride, inner_stride, cos_scale, sin_scale = angles
    if FORM.reads_adjacent:
        pair, is_first = channel // 2, channel % 2 == 0
    elif FORM.with_partners:
        pair, is_first = channel, True
    else:
        pair, is_first = channel % FORM.pairs, channel < FORM.pairs
    positions = sources[0] + walk.offsets(tokens, outer_stride, inner_stride)[:, None, None]
    cos, sin = maths.cos_sin(positions, axis_stride, tokens[2][:, None, None], constants, pair, FORM.pairs, FORM.axes)
    # Seen from its second channel, a pair turns the other way.
    cos, sin = cos * cos_scale, sin * tl.where(is_first, sin_scale, -sin_scale)
    return cos, sin, cos, sin


@triton.jit
def rotate_block(
    xs: tl.tuple,
    outs: tl.tuple,
    block: tl.tensor,
    tokens: tl.tuple,
    vector: tl.tensor,
    angles: tl.tuple,
    FORM: tl.constexpr,
) -> None:
    """`xs` and `outs` hold the members, then their strides. `vector` numbers each of `tokens`' within its head."""
    SIZE: tl.constexpr = (1 if FORM.with_partners else 2) * FORM.pairs // FORM.vectors
    channel = vector[:, None, None] * SIZE + tl.arange(0, SIZE)[None, None, :]
    channels = channel, channel + FORM.pairs if FORM.with_partners else (channel + FORM.pairs) % (2 * FORM.pairs)
    loaded: tl.tuple = ()
    for member in tl.static_range(len(FORM.tiles)):
        source = _pointers(xs[0][member], xs[1][member], tokens, block * FORM.tiles[member].block_heads, channels)
        loaded += (_load(source, tokens[2][:, None, None], block, member, FORM),)
    tl.debug_barrier()  # Without it, the assembler puts off some loads until the first ones have been rotated.
    factors = _factors(angles, tokens, channel, FORM)
    for member in tl.static_range(len(FORM.tiles)):
        target = _pointers(outs[0][member], outs[1][member], tokens, block * FORM.tiles[member].block_heads, channels)
        _store(target, loaded[member], factors, FORM)
