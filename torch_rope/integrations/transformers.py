"""Runs a transformers model's rotary functions on the kernel."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from shared_specs._patch import Patch
from shared_specs._values import choice
from torch_rope import _dispatch
from torch_rope.integrations import _probe, _rebinding

__all__ = ["patch"]

# A name only nominates a function. Probing decides.
_ROTARY = re.compile(r"apply\w*_(rot|rope)|rotate_queries")


def patch(model: torch.nn.Module, *, backend: str = "auto") -> Patch:
    """Replaces each rotary function that `model` calls, if probing shows that the kernel computes the same.

    The model keeps its own cos and sin. Other models, of the same class too, are not touched.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    choice("backend", backend, _dispatch.BACKENDS)
    modules = list(model.modules())
    rewrites = [_rewrite(_rebinding.original_class(module), backend) for module in modules]
    for module, rewrite in zip(modules, rewrites, strict=True):
        _rebinding.install(module, rewrite.methods)

    def undo() -> None:
        for module in modules:
            _rebinding.uninstall(module)

    patched = {name for rewrite in rewrites for name in rewrite.replaced}
    skipped = {name: reason for rewrite in rewrites for name, reason in rewrite.skipped.items()}
    return Patch(sorted(patched), skipped, undo)


@functools.lru_cache(maxsize=1024)
def _rewrite(cls: type, backend: str) -> _rebinding.Rewrite:
    return _rebinding.Rewrite(cls, _ROTARY, functools.partial(_replacement, backend=backend))


@functools.lru_cache(maxsize=1024)
def _replacement(function: Callable[..., Any], backend: str) -> Callable[..., Any] | str:
    found = _probe.identify(function)
    return found if isinstance(found, str) else found.replacing(function, backend)
