"""Keeping pickles of public functions and classes independent of where those are defined."""

import sys
from types import ModuleType


def publish(module: ModuleType, *former_names: str) -> None:
    """A pickle names a function by its module. New ones get the public name, and the first release's still open."""
    package = module.__name__.split(".")[0]
    for name in module.__all__:
        if getattr(value := getattr(module, name), "__module__", "").startswith(f"{package}._"):
            value.__module__ = module.__name__
    sys.modules.update({f"{package}.{name}": module for name in former_names})
