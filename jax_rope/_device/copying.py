"""Moving channels unchanged."""

import math
from typing import Any

from jax_rope._device.indexing import Block, Piece, merged
from jax_rope._device.intrinsics import tile_type
from jax_rope._device.jobs import Job
from jax_rope._device.tiling import Tiling, runs
from jax_rope._runtime.slices import Heads, alignment


def moved(block: Block, source: Any, target: Any, firsts: tuple[int, int], count: int, interpret: bool) -> list[Piece]:
    """`firsts` holds the first channel in the source and in the target."""
    widest = math.gcd(16 // source.dtype.itemsize, alignment(source), alignment(target), *firsts)
    tiles = [(tile_type(interpret).spread(block.tiling, size, widest), done) for done, size in runs(count)]
    return [Piece(tile, firsts[1] + done, block.loader(source)(tile, firsts[0] + done)) for tile, done in tiles]


def job(x: Heads, tiling: Tiling, interpret: bool) -> Job:
    def copy(number: Any, x: Any, out: Any) -> None:
        block = Block(number, tiling)
        block.store(out, moved(block, x, out, (0, 0), x.shape[-1], interpret))

    return Job(copy, tiling.blocks, (merged(x, tiling),), [((*tiling.shape, x.shape[-1]), x.dtype)])
