"""Multi-head latent attention's queries, keys and values."""

from torch_rope._ops.mla_kv.op import split_kv
from torch_rope._ops.projection.op import project_q

__all__ = ["project_q", "split_kv"]
