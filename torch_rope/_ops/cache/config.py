"""The block sizes of the write and the shift."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from shared_specs._ops.qk_norm import MAX_WIDTH
from shared_specs._rotation import Rotation
from torch_rope._device.tiling import Form, Tile, Tuning, choose_form, power_above
from torch_rope._ops.qk_norm import config as norm_config
from torch_rope._runtime.sources import Sources

# While every block has a processor to itself, the least work for each thread is the fastest.
FEW_TOKENS = Tuning(block_bytes=2048, warps=2, max_kept=MAX_WIDTH)
MOST_BYTES_OF_FEW = 2**20
SHIFT = Tuning()


def for_write(
    xs: Sequence[torch.Tensor], layout: str, sources: Sources, rotation: Rotation, across_heads: bool
) -> Form:
    """Of q, k and v. The last has blocks of about the others' size, and does not rotate."""
    is_few = not across_heads and sum(x.numel() * x.itemsize for x in xs) <= MOST_BYTES_OF_FEW
    tuning = FEW_TOKENS if is_few else norm_config.forward(across_heads, rotation.tables > 0)
    form, v = choose_form(xs[:2], layout, sources, rotation, tuning), xs[2]
    heads, block_kept = v.shape[layout.index("h")], power_above(v.shape[-1])
    rows = tuning.block_bytes * form.warps // (form.block_tokens * block_kept * v.itemsize)
    block_heads = max(1, min(rows, power_above(heads)))
    blocks = form.blocks - (-heads // block_heads)
    tile = Tile(heads, 0, 0, v.shape[-1], block_heads, block_kept, form.blocks, blocks, rotates=False)
    return replace(form, tiles=(*form.tiles, tile), blocks=blocks)
