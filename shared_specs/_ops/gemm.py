"""When a product of ours can take an epilogue, and when that beats the vendor's product followed by a pass of ours."""

from typing import Any

from shared_specs._backends import Obstacle
from shared_specs._checks import dtype_name
from shared_specs._rotation import Rotation

ROWS, COLUMNS = 128, 256  # of a tile
_GAIN_DEPTH = 128  # The epilogue saves about the time that so many more columns of x would add to the product.


def obstacle(x: Any, rotation: Rotation) -> Obstacle | None:
    if dtype_name(x) not in ("bfloat16", "float16"):
        return Obstacle("the fused projection takes only bfloat16 and float16", expected=True)
    if 0 < rotation.pairs < 8 or rotation.pairs.bit_count() > 1:
        return Obstacle("the fused projection needs a rotary_dim that is a power of two from 16 on", expected=True)
    if x.shape[-1] % 64 or not x.shape[-1]:
        return Obstacle("the fused projection needs an input width that is a positive multiple of 64", expected=True)
    return None


def repays(tokens: int, depth: int, columns: int, processors: int, keeps: bool) -> bool:
    """Each processor takes whole tiles, so some idle in the last round. That must cost less than the epilogue saves.

    It always saves 1/32, which is what powers of two waste on 132 processors. One that `keeps` q and k saves no more.
    """
    tiles = -(-tokens // ROWS) * -(-columns // COLUMNS)
    wasted = -(-tiles // processors) * processors * ROWS * COLUMNS - tokens * columns
    one_in = 32 if keeps else min(32, -(-depth // _GAIN_DEPTH))
    return tiles >= 2 * processors and wasted * one_in <= tokens * columns
