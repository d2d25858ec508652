"""What the replacements of Megatron-Core's functions share."""

import inspect
import re
from collections.abc import Callable, Container
from types import ModuleType
from typing import Any

import torch

from shared_specs._backends import warn_once
from torch_rope.integrations._stock import Stock

# Older releases mark some functions as experimental, and the routes wrap functions that call one another.
DECORATORS = ("megatron.core.utils", "torch._dynamo.", "torch_rope.integrations.megatron.")


class Route:
    """Takes the arguments of one of the installed release's functions. Once `backend` is None it passes them on."""

    def __init__(self, name: str, original: Callable[..., Any], backend: str) -> None:
        parameters = inspect.signature(original).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.backend: str | None = backend
        self.skipped = Stock()  # what the original would run
        self._name, self._original, self._names = name, original, [each.name for each in named]
        self._defaults = {each.name: each.default for each in named if each.default is not each.empty}
        self._required = [name for name in self._names if name not in self._defaults]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        malformed = len(given) != len(args) + len(kwargs) or not all(name in given for name in self._required)
        if self.backend is None or malformed:
            return self._original(*args, **kwargs)
        reason = self.skipped.replaced()
        return self._leave(given, reason) if reason else self._run(given, self.backend)

    def _run(self, given: dict[str, Any], backend: str) -> Any:
        raise NotImplementedError

    def _unknown(self, given: dict[str, Any], known: Container[str]) -> str | None:
        unknown = [name for name in given if name not in known]
        return f"it does not know the argument {unknown[0]!r}" if unknown else None

    def _leave(self, given: dict[str, Any], reason: str) -> Any:
        warn(f"rope-kernels is leaving a call to Megatron's own {self._name}: {reason}")
        return self._original(**given)


def parts(module: ModuleType, pattern: str) -> Stock:
    """A module's Python functions and autograd functions whose names match, whichever of them this release has."""
    found = {name: value for name, value in vars(module).items() if callable(value) and not name.endswith("_kernel")}
    stock = Stock(*DECORATORS)
    for name in filter(re.compile(pattern, re.IGNORECASE).search, found):
        stock.watch(module, name)
        if isinstance(found[name], type):
            stock.watch(found[name], "apply", "forward", "backward")
    return stock


def warn(message: str) -> None:
    if not torch.compiler.is_compiling():  # Dynamo cannot follow a warning.
        warn_once(message)
