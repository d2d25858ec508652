"""Runs a transformers model's rotary functions on the kernel."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from shared_specs._patch import Patch
from shared_specs._values import choice
from torch_rope._runtime import backends
from torch_rope.integrations.transformers import _norm_fusion, _probe, _rebinding
from torch_rope.integrations.transformers._recipe import Recipe

__all__ = ["patch"]

# A name only nominates a function. Probing decides.
_ROTARY = re.compile(r"apply\w*_(rot|rope)|rotate_queries")


def patch(model: torch.nn.Module, *, backend: str = "auto") -> Patch:
    """Replaces each rotary function that `model` calls, if probing shows that the kernel computes the same.

    An RMS norm of each head that only feeds such a function runs in the same kernel.
    The model keeps its own cos and sin. Other models, of the same class too, are not touched.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    choice("backend", backend, backends.BACKENDS)
    modules = dict(model.named_modules())

    def undo() -> None:
        for module in modules.values():
            _rebinding.uninstall(module)

    undo()
    # Nothing is remembered between calls, because others may have changed the model's code since.
    recipes: dict[Callable[..., Any], Recipe] = {}

    @functools.cache
    def replace(function: Callable[..., Any]) -> Callable[..., Any] | str:
        found = _probe.identify(function)
        if isinstance(found, str):
            return found
        recipes[function] = found
        return found.replacing(function, backend)

    edit = functools.partial(_norm_fusion.edit, model=model, recipes=recipes, backend=backend)
    classes = {type(each) for each in modules.values()}
    rewrites = {cls: _rebinding.Rewrite(cls, _ROTARY, replace, edit) for cls in classes}
    patched: set[str] = set()
    skipped: dict[str, str] = {}
    for name, module in modules.items():
        rewrite = rewrites[type(module)]
        skipped |= rewrite.skipped
        if rewrite.subclass is None or _rebinding.install(module, rewrite.subclass):
            patched |= rewrite.replaced
        else:
            skipped[name or "model"] = "its forward has been replaced on the instance"
    return Patch(sorted(patched), skipped, undo)
