"""Drop-ins. Importing them needs flax, and does not load MaxText."""

from jax_rope.integrations import maxtext

__all__ = ["maxtext"]
