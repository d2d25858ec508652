"""Drop-ins. Importing them loads neither library."""

from torch_rope.integrations import megatron, transformers

__all__ = ["megatron", "transformers"]
