"""Drop-ins. Importing them needs flax, and does not load MaxText."""

import sys

from jax_rope.integrations import maxtext

__all__ = ["maxtext"]

# cloudpickle stores a patched module with the name that this had in the first release.
sys.modules[f"{__name__}._maxtext_modules"] = maxtext._modules
