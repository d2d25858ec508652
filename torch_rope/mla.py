"""Multi-head latent attention's queries, keys and values."""

from torch_rope._ops.mla_kv.api import split_kv
from torch_rope._ops.projection.api import project_q

__all__ = ["project_q", "split_kv"]
