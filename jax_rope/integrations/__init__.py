"""Drop-ins. Importing them needs flax, and does not load MaxText."""

from jax_rope import stored
from jax_rope.integrations import maxtext

__all__ = ["maxtext"]

stored.keep_maxtext_name(maxtext._modules)
