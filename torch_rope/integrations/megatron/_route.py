"""What the replacements of Megatron-Core's functions share."""

import inspect
from collections.abc import Callable, Container
from typing import Any

import torch

from shared_specs._backends import warn_once


class Route:
    """Takes the arguments of one of the installed release's functions. Once `backend` is None it passes them on."""

    def __init__(self, name: str, original: Callable[..., Any], backend: str) -> None:
        parameters = inspect.signature(original).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.backend: str | None = backend
        self._name, self._original, self._names = name, original, [each.name for each in named]
        self._defaults = {each.name: each.default for each in named if each.default is not each.empty}
        self._required = [name for name in self._names if name not in self._defaults]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        malformed = len(given) != len(args) + len(kwargs) or not all(name in given for name in self._required)
        if self.backend is None or malformed:
            return self._original(*args, **kwargs)
        return self._run(given, self.backend)

    def _run(self, given: dict[str, Any], backend: str) -> Any:
        raise NotImplementedError

    def _unknown(self, given: dict[str, Any], known: Container[str]) -> str | None:
        unknown = [name for name in given if name not in known]
        return f"it does not know the argument {unknown[0]!r}" if unknown else None

    def _leave(self, given: dict[str, Any], reason: str) -> Any:
        warn(f"rope-kernels is leaving a call to Megatron's own {self._name}: {reason}")
        return self._original(**given)


def warn(message: str) -> None:
    if not torch.compiler.is_compiling():  # Dynamo cannot follow a warning.
        warn_once(message)
