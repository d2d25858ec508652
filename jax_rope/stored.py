"""Reading what earlier releases stored. An exported program holds no name of ours, and needs nothing here."""

import sys
from types import ModuleType


def keep_maxtext_name(modules: ModuleType) -> None:
    """cloudpickle stored a patched MaxText module of format version 1 with this name for the code that rotates."""
    sys.modules["jax_rope.integrations._maxtext_modules"] = modules
