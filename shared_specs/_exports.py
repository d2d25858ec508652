"""Keeping pickles of public functions and classes independent of where those are defined."""

from types import ModuleType


def publish(*modules: ModuleType) -> None:
    """A pickle names a function by its module, so each gets that of the public module that exports it."""
    for module in modules:
        package = module.__name__.split(".")[0]
        for name in module.__all__:
            value = getattr(module, name)
            if getattr(value, "__module__", "").startswith(f"{package}._"):
                value.__module__ = module.__name__
