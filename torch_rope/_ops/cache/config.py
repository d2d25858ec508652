"""The block sizes of the write and the shift."""

from shared_specs import _members
from shared_specs._members import Members
from shared_specs._ops.qk_norm import MAX_WIDTH
from shared_specs._rotation import Rotation
from torch_rope._device.tiling import Tuning
from torch_rope._ops.heads import config as heads_config
from torch_rope._runtime.op import Tensors

# While every block has a processor to itself, the least work for each thread is the fastest.
FEW_TOKENS = Tuning(block_bytes=2048, warps=2, max_kept=MAX_WIDTH)
MOST_BYTES_OF_FEW = 2**20
SHIFT = Tuning()


def for_write(members: Members, xs: Tensors, rotation: Rotation) -> Tuning:
    across_heads = _members.across_heads(members)
    if not across_heads and sum(x.nbytes for x in xs) <= MOST_BYTES_OF_FEW:
        return FEW_TOKENS
    return heads_config.forward(across_heads, rotation.tables > 0)
