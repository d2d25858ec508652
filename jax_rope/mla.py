"""Multi-head latent attention's queries, keys and values."""

from jax_rope._project import project_q
from jax_rope._split import split_kv

__all__ = ["project_q", "split_kv"]
